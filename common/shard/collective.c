#include "shard/collective.h"

#include "base/text.h"
#include "shard/contribute.h"
#include "shard/gather.h"
#include "shard/sum.h"

#include <stdio.h>
#include <string.h>

/* A broadcast's one input is its result, uncopied. */
static bool pass_on(open_round *r, range *next)
{
    update *u = &next->update;
    size_t size = dtype_size(r->sums.dtype);
    u->plain = slice_ref(next->only->values);
    u->plain.data += (u->at - next->only->at) * size;
    u->plain.len = u->len * size;
    return true;
}

static gkv_status sink_nowhere(open_round *r, range *next, fault *err)
{
    (void)r, (void)next, (void)err;
    return GKV_OK;
}

const part_kind *collective_part_kind(collective_kind kind)
{
    static const part_kind kinds[] = {
        [COLLECTIVE_ALLREDUCE] = {"allreduce", FRAME_PUSH, false, take_values, close_ranges,
                                  sum_reduce, sink_into_slot},
        [COLLECTIVE_BROADCAST] = {"broadcast", FRAME_PUSH, true, take_values, close_ranges, pass_on,
                                  sink_nowhere},
        [COLLECTIVE_BARRIER] = {"barrier", FRAME_PUSH, false, take_values, close_ranges, sum_reduce,
                                sink_into_slot},
        [COLLECTIVE_GATHER] = {"gather", FRAME_PUSH, false, gather_take, gather_close,
                               .closes_by_pages = true},
        [COLLECTIVE_REDUCE_SCATTER] = {"reduce_scatter", FRAME_PUSH, false, take_values,
                                       close_ranges, sum_reduce, sink_into_slot},
        [COLLECTIVE_TRANSFER] = {"transfer", FRAME_PUSH, true, take_values, close_ranges, pass_on,
                                 sink_nowhere},
    };
    return &kinds[kind];
}

static void describe_call(const collective *c, const key_spec *spec, char *out, size_t out_bytes)
{
    const part_kind *kind = collective_part_kind(c->kind);
    char tensor[OPTION_VALUE_BYTES], options[SPEC_TEXT_BYTES];
    spec_format_tensor(spec, tensor, sizeof tensor);
    spec_format_options(spec, options);
    snprintf(out, out_bytes, "%s of %s", kind->call, tensor);
    if (kind->has_root)
        text_append(out, out_bytes, " from rank %u", c->root);
    else if (c->kind != COLLECTIVE_GATHER)
        text_append(out, out_bytes, " with %s", options);
}

static bool same_call(const part *p, const collective *c, const key_spec *spec)
{
    const collective *d = &p->data->collective;
    const key_spec *s = &p->data->spec;
    return c->kind == d->kind && c->root == d->root && c->pair[0] == d->pair[0] &&
           c->pair[1] == d->pair[1] && c->first == p->data->first && c->len == p->data->len &&
           spec->dtype == s->dtype && spec->len == s->len && spec->reduce == s->reduce &&
           spec->pull_codec == s->pull_codec && spec->pull_threshold == s->pull_threshold &&
           spec->pull_ratio == s->pull_ratio;
}

static shape squeeze(shape s)
{
    shape out = {0};
    for (uint32_t i = 0; i < s.ndim; i++)
        if (s.dims[i] != 1)
            out.dims[out.ndim++] = s.dims[i];
    return out;
}

/* Of as many elements. A flat tensor goes with any shape. */
static bool shapes_clash(shape a, shape b)
{
    if (a.ndim < 2 || b.ndim < 2)
        return false;
    a = squeeze(a);
    b = squeeze(b);
    return a.ndim > 1 && b.ndim > 1 &&
           (a.ndim != b.ndim || memcmp(a.dims, b.dims, sizeof a.dims) != 0);
}

static gkv_status refuse_call(const message *m, const part *p, const collective *c,
                              const key_spec *spec, fault *err)
{
    char theirs[256], ours[256];
    describe_call(c, spec, theirs, sizeof theirs);
    describe_call(&p->data->collective, &p->data->spec, ours, sizeof ours);
    return fault_set(err, GKV_E_MISMATCH, "'%s': rank %u calls %s, but rank %u called %s", p->name,
                     m->from->rank, theirs, p->declared_rank, ours);
}

static part *create(message *m, definition *d, fault *err)
{
    const collective *c = &d->collective;
    d->info.name = c->name;
    d->info.first = c->first;
    d->info.len = c->len;
    part *p = part_new(m->job, d->id, c->name, false);
    if (!p) {
        (void)fault_no_memory(err);
        return NULL;
    }
    if (part_define(p, (change){CHANGE_CREATE, .definition = d}, err) != GKV_OK) {
        part_remove(p, NULL);
        fault_prefix(err, "collective '%s'", c->name);
        return NULL;
    }
    part_note(p, (change){CHANGE_COMMIT});
    return p;
}

gkv_status handle_open(message *m, fault *err)
{
    definition d = {m->frame->key, m->frame->flags & FLAG_HOME};
    const collective *c = &d.collective;
    TRY(get_collective(&m->body, &d.collective, &d.info.spec, err));
    part *p = map_get(&m->job->parts, d.id);
    if ((p && part_is_key(p)) || c->root >= m->from->run->size ||
        (c->kind >= COLLECTIVE_GATHER && m->from->version < 2) ||
        (c->kind == COLLECTIVE_REDUCE_SCATTER && d.info.spec.len % m->from->run->size != 0))
        return fault_protocol(err, "collective '%s' does not fit the run", c->name);
    bool shapes_matter = p && p->round && !(m->frame->flags & FLAG_RELAYED);
    if (p && (!same_call(p, c, &d.info.spec) ||
              (shapes_matter && shapes_clash(p->data->spec.shape, d.info.spec.shape)))) {
        if (p->round)
            return refuse_call(m, p, c, &d.info.spec, err);
        part_remove(p, NULL); /* it was kept for a residual that no longer fits */
        p = NULL;
    }
    if (!p && !(p = create(m, &d, err)))
        return err->status;
    if (!p->round)
        p->declared_rank = m->from->rank;
    return round_open(p, err);
}

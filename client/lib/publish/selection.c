#include "client/lib/publish/selection.h"

#include "base/hash.h"
#include "schema/spec.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct chosen {
    gkv_fetched_tensor info;
    const manifest_tensor *of;
    uint64_t start[GKV_MAX_DIMS], extent[GKV_MAX_DIMS];
} chosen;

/* ---- Wishes ---- */

gkv_status wishes_init(wishes *w, const gkv_slice *slices, size_t count, uint32_t flags, fault *err)
{
    if (flags & ~(uint32_t)GKV_ONLY_LISTED)
        return fault_set(err, GKV_E_INVALID, "gkv_follow does not know the flags %#x", flags);
    if (count > 0 && !slices)
        return fault_set(err, GKV_E_INVALID, "the slices are NULL");
    w->only_listed = flags & GKV_ONLY_LISTED;
    w->slices = calloc(count + 1, sizeof *w->slices);
    if (!w->slices)
        return fault_no_memory(err);
    for (const gkv_slice *given = slices; w->count < count; given++) {
        TRY(check_name("tensor", given->name, GKV_MAX_KEY_BYTES, err));
        uint64_t id = hash_text(given->name, 0);
        if (map_get(&w->by_name, id))
            return fault_set(err, GKV_E_INVALID, "tensor '%s' has two slices", given->name);
        if (given->dim < -1 || (given->dim >= 0 && given->start > given->stop))
            return fault_set(err, GKV_E_INVALID,
                             "the slice of tensor '%s' needs a dimension from 0, and must not stop "
                             "before it starts",
                             given->name);
        gkv_slice *kept = &w->slices[w->count++];
        *kept = *given;
        kept->name = strdup(given->name);
        if (!kept->name || !map_put(&w->by_name, id, kept))
            return fault_no_memory(err);
    }
    return GKV_OK;
}

void wishes_fini(wishes *w)
{
    for (size_t i = 0; i < w->count; i++)
        free((char *)w->slices[i].name);
    free(w->slices);
    map_fini(&w->by_name);
}

/* ---- Choosing ---- */

static gkv_status cut(chosen *c, const gkv_named_tensor *t, const gkv_slice *wish, fault *err)
{
    if ((uint32_t)wish->dim >= t->ndim)
        return fault_set(err, GKV_E_MISMATCH, "tensor '%s' has no dimension %d to slice", t->name,
                         wish->dim);
    if (wish->stop > t->shape[wish->dim])
        return fault_set(err, GKV_E_MISMATCH,
                         "tensor '%s' has %" PRIu64 " indices in dimension %d, but its slice stops "
                         "at %" PRIu64,
                         t->name, t->shape[wish->dim], wish->dim, wish->stop);
    if (gkv_element_bits(t->dtype) < 8)
        return fault_set(err, GKV_E_MISMATCH, "tensor '%s' is of %s, which cannot be sliced",
                         t->name, t->dtype);
    c->start[wish->dim] = wish->start;
    c->extent[wish->dim] = wish->stop - wish->start;
    return GKV_OK;
}

/* The same for tensors that are tied and sliced alike. */
static uint64_t tie_of(const chosen *c)
{
    uint64_t runs = 0;
    for (const tensor_box *box = c->of->boxes; box < c->of->boxes + c->of->box_count; box++)
        runs += box->run.bytes ? box->run.id : 0;
    size_t bytes = c->info.ndim * sizeof(uint64_t);
    return hash_bytes(c->extent, bytes, hash_bytes(c->start, bytes, runs));
}

static gkv_status choose(selection *s, const manifest_tensor *from, const gkv_slice *wish,
                         map *ties, fault *err)
{
    const gkv_named_tensor *t = &from->boxes->of;
    chosen *c = &s->chosen[s->count];
    *c = (chosen){{t->name, t->dtype, t->ndim, c->extent, .same_as = s->count}, from};
    memcpy(c->extent, t->shape, t->ndim * sizeof *t->shape);
    if (wish && wish->dim >= 0)
        TRY(cut(c, t, wish, err));
    c->info.bytes = count_elements(c->extent, t->ndim) * gkv_element_bits(t->dtype) / 8;
    s->tensors[s->count++] = &c->info;
    if (c->info.bytes == 0)
        return GKV_OK;
    const chosen *twin = map_get(ties, tie_of(c));
    if (twin)
        c->info.same_as = twin->info.same_as;
    return twin || map_put(ties, tie_of(c), c) ? GKV_OK : fault_no_memory(err);
}

static gkv_status choose_all(selection *s, const wishes *w, bool *granted, map *ties, fault *err)
{
    const manifest *m = &s->manifest;
    for (const manifest_tensor *t = m->tensors; t < m->tensors + m->tensor_count; t++) {
        const gkv_slice *wish = map_get(&w->by_name, hash_text(t->boxes->of.name, 0));
        if (wish)
            granted[wish - w->slices] = true;
        if (wish || !w->only_listed)
            TRY(choose(s, t, wish, ties, err));
    }
    for (size_t i = 0; i < w->count; i++)
        if (!granted[i])
            return fault_set(err, GKV_E_MISMATCH, "it has no tensor '%s'", w->slices[i].name);
    return GKV_OK;
}

gkv_status selection_make(selection *s, const wishes *w, fault *err)
{
    s->chosen = calloc(s->manifest.tensor_count + 1, sizeof *s->chosen);
    s->tensors = calloc(s->manifest.tensor_count + 1, sizeof(gkv_fetched_tensor *));
    bool *granted = calloc(w->count + 1, sizeof *granted);
    map ties = {0};
    gkv_status status = s->chosen && s->tensors && granted ? choose_all(s, w, granted, &ties, err)
                                                           : fault_no_memory(err);
    map_fini(&ties);
    free(granted);
    return status;
}

void selection_fini(selection *s)
{
    manifest_fini(&s->manifest);
    free(s->chosen);
    free(s->tensors);
    *s = (selection){0};
}

/* ---- What a slice and a box have in common ---- */

/* Equal stretches of bytes, with a step in each of the outer dimensions on either side. */
typedef struct overlap {
    uint64_t box_at, out_at, stretch_bytes;
    uint32_t outer_dims;
    uint64_t count[GKV_MAX_DIMS], box_step[GKV_MAX_DIMS], out_step[GKV_MAX_DIMS];
} overlap;

/* False if they have nothing. */
static bool find_overlap(const chosen *c, const tensor_box *box, overlap *o)
{
    const gkv_named_tensor *t = &box->of;
    if (gkv_element_bits(t->dtype) < 8) {
        *o = (overlap){.stretch_bytes = box->run.bytes};
        return box->run.bytes > 0;
    }
    *o = (overlap){.stretch_bytes = box->run.width, .outer_dims = t->ndim};
    uint64_t box_step = box->run.width, out_step = box->run.width;
    for (uint32_t d = t->ndim; d-- > 0;) {
        uint64_t first = max_u64(c->start[d], t->start[d]);
        uint64_t end = min_u64(c->start[d] + c->extent[d], t->start[d] + t->extent[d]);
        if (first >= end)
            return false;
        o->count[d] = end - first;
        o->box_step[d] = box_step;
        o->out_step[d] = out_step;
        o->box_at += (first - t->start[d]) * box_step;
        o->out_at += (first - c->start[d]) * out_step;
        if (o->outer_dims == d + 1 && o->stretch_bytes == box_step && box_step == out_step) {
            o->stretch_bytes *= o->count[d];
            o->outer_dims = d;
        }
        box_step *= t->extent[d];
        out_step *= c->extent[d];
    }
    return true;
}

static gkv_status want_overlap(const overlap *o, const tensor_box *box, download *d, fault *err)
{
    uint64_t end = o->box_at + o->stretch_bytes;
    for (uint32_t dim = 0; dim < o->outer_dims; dim++)
        end += (o->count[dim] - 1) * o->box_step[dim];
    return download_want(d, box, o->box_at / FULL_PAGE_BYTES, ceil_div(end, FULL_PAGE_BYTES), err);
}

gkv_status selection_want_pages(const selection *s, download *d, fault *err)
{
    overlap o;
    for (const chosen *c = s->chosen; c < s->chosen + s->count; c++)
        for (const tensor_box *box = c->of->boxes; box < c->of->boxes + c->of->box_count; box++)
            if (find_overlap(c, box, &o))
                TRY(want_overlap(&o, box, d, err));
    return GKV_OK;
}

typedef struct run_reader {
    const page_cache *from;
    const page_run *run;
    uint64_t index;
    const held_page *page; /* of that index, or NULL */
} run_reader;

static void read_run(run_reader *r, uint64_t at, uint64_t bytes, uint8_t *out)
{
    while (bytes > 0) {
        if (!r->page || r->index != at / FULL_PAGE_BYTES) {
            r->index = at / FULL_PAGE_BYTES;
            r->page = map_get(&r->from->pages, run_page_id(r->run, r->index));
        }
        uint64_t within = at % FULL_PAGE_BYTES, len = min_u64(bytes, FULL_PAGE_BYTES - within);
        memcpy(out, r->page->values + within, len);
        out += len;
        at += len;
        bytes -= len;
    }
}

static void copy_overlap(const overlap *o, run_reader *r, uint8_t *out)
{
    uint64_t stretches = count_elements(o->count, o->outer_dims);
    for (uint64_t n = 0; n < stretches; n++) {
        uint64_t box_at = o->box_at, out_at = o->out_at, rest = n;
        for (uint32_t d = o->outer_dims; d-- > 0; rest /= o->count[d]) {
            box_at += rest % o->count[d] * o->box_step[d];
            out_at += rest % o->count[d] * o->out_step[d];
        }
        read_run(r, box_at, o->stretch_bytes, out + out_at);
    }
}

void selection_copy(const selection *s, size_t index, const page_cache *from, void *out)
{
    const chosen *c = &s->chosen[index];
    overlap o;
    for (const tensor_box *box = c->of->boxes; box < c->of->boxes + c->of->box_count; box++)
        if (find_overlap(c, box, &o))
            copy_overlap(&o, &(run_reader){from, &box->run}, out);
}

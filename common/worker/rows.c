#include "worker/rows.h"

#include "wire/rows.h"

#include <inttypes.h>
#include <string.h>

#define TOIL_ELEMS (64 * KIB)

typedef struct row_plan {
    size_t count;
    uint64_t *ids;
    uint32_t *first;  /* per id: its first position among the caller's */
    uint32_t *starts; /* per shard: where its ids begin */
    id_groups groups; /* which leads from there to the others */
    slice values;     /* per id, of a push or set */
} row_plan;

gkv_status rows_check_fit(const op *o, fault *err)
{
    const key_spec *spec = &o->key->spec;
    const gkv_tensor *t = o->kind == GKV_PULL ? &o->args.out : &o->args.in;
    if (!op_has_rows(o))
        return fault_set(err, GKV_E_MISMATCH, "it is a table, so %s needs the ids of rows",
                         op_verb(o));
    if (!spec->dim)
        return fault_set(err, GKV_E_MISMATCH, "it is a dense tensor, and not a table");
    if (!(row_arrays(spec) >> o->args.array & 1))
        return fault_set(err, GKV_E_DATA, "it has no array %u", o->args.array);
    if (o->args.array && o->args.kind == GKV_DELETE_ROWS)
        return fault_set(err, GKV_E_INVALID, "a delete takes whole rows, and no array");
    uint64_t len = o->args.id_count * (uint64_t)spec->dim;
    if (!t->dtype || (t->dtype == GKV_DTYPE_F32 && t->len == len))
        return GKV_OK;
    return fault_set(err, GKV_E_MISMATCH,
                     "%zu rows of dim %" PRId64 " are %" PRIu64
                     " elements of f32, but %s was given %" PRIu64 " of %s",
                     o->args.id_count, spec->dim, len, op_verb(o), t->len, dtypes[t->dtype].name);
}

/* ---- Plans ---- */

/* A plan of millions of ids takes seconds, in which the worker must not seem dead. */
static void toil(worker *w, size_t elems)
{
    if ((w->toiled_elems += elems) < TOIL_ELEMS)
        return;
    w->toiled_elems = 0;
    if (w->config.toiling)
        w->config.toiling(w->config.arg);
}

void rows_drop_plan(op *o)
{
    if (!o->plan)
        return;
    id_groups_fini(&o->plan->groups);
    slice_drop(&o->plan->values);
    pool_release(o->plan);
    o->plan = NULL;
}

static bool sort_ids(op *o, const uint64_t *ids, size_t count)
{
    worker *w = worker_of(o);
    uint32_t shards = layout_shards(&w->layout);
    id_groups groups;
    if (!id_groups_init(&groups, w->tools.pool, count))
        return false;
    while (!id_groups_add(&groups, ids, TOIL_ELEMS))
        toil(w, TOIL_ELEMS);
    row_plan *plan = pool_alloc(w->tools.pool, sizeof *plan + groups.count * sizeof *ids +
                                                   (groups.count + shards + 2) * sizeof(uint32_t));
    if (!plan) {
        id_groups_fini(&groups);
        return false;
    }
    *plan = (row_plan){groups.count, (uint64_t *)(plan + 1), .groups = groups};
    plan->first = (uint32_t *)(plan->ids + plan->count);
    plan->starts = plan->first + plan->count;
    for (size_t i = 0; i < plan->count; i++) {
        plan->starts[place_row(&w->layout, ids[groups.first[i]]) + 2]++;
        toil(w, 1);
    }
    for (uint32_t i = 2; i < shards + 2; i++)
        plan->starts[i] += plan->starts[i - 1];
    for (size_t i = 0; i < plan->count; i++) {
        uint64_t id = ids[groups.first[i]];
        uint32_t at = plan->starts[place_row(&w->layout, id) + 1]++;
        plan->ids[at] = id;
        plan->first[at] = groups.first[i];
        toil(w, 1);
    }
    o->plan = plan;
    return true;
}

/* The rows of a repeated id are reduced for a push. For a set, the last one wins. */
static bool merge_values(op *o, const float *const *rows)
{
    const scratch *tools = &worker_of(o)->tools;
    const key_spec *spec = &o->key->spec;
    row_plan *plan = o->plan;
    size_t dim = (size_t)spec->dim;
    if (!slice_new(tools->pool, plan->count * dim * sizeof(float), &plan->values))
        return false;
    float *out = (float *)plan->values.data;
    for (size_t i = 0; i < plan->count; i++, out += dim) {
        reduce_input in[16];
        size_t count = 0;
        uint32_t at = plan->first[i];
        do {
            count = op_pushes(o) ? count : 0;
            in[count++] = (reduce_input){rows[at], GKV_DTYPE_F32, 1};
            at = plan->groups.next[at];
            toil(worker_of(o), dim);
            if (count == COUNT_OF(in) || (at == 0 && count > 1)) {
                tools->kernels->reduce(spec->reduce, GKV_DTYPE_F32, out, in, count, dim);
                in[0].data = out;
                count = 1;
            }
        } while (at);
        if (in[0].data != out)
            memcpy(out, in[0].data, dim * sizeof *out);
    }
    return true;
}

/* Of the operation, and of the pushes that count as it. */
static gkv_status plan_values(op *o, fault *err)
{
    size_t count = 0, dim = (size_t)o->key->spec.dim;
    for (const op *each = o; each; each = each->next_merged)
        count += each->args.id_count;
    if (count > GKV_MAX_IDS)
        return fault_set(err, GKV_E_INVALID,
                         "key '%s': one batch pushes %zu ids, where the limit is %d", o->args.key,
                         count, GKV_MAX_IDS);
    buffer *memory =
        pool_take(worker_of(o)->tools.pool, count * (sizeof(uint64_t) + sizeof(float *)));
    if (!memory)
        return fault_no_memory(err);
    uint64_t *ids = (uint64_t *)memory->data;
    const float **rows = (const float **)(ids + count);
    size_t at = 0;
    for (const op *each = o; each; each = each->next_merged) {
        for (size_t i = 0; i < each->args.id_count; i++, at++) {
            ids[at] = each->args.ids[i];
            rows[at] = (const float *)each->args.in.data + i * dim;
            toil(worker_of(o), 1);
        }
    }
    bool ok = sort_ids(o, ids, count) && merge_values(o, rows);
    buffer_unref(memory);
    return ok ? GKV_OK : fault_no_memory(err);
}

/* A push that has been planned needs nothing of the caller's. */
static gkv_status merge(op *o, fault *err)
{
    o->step.header.dtype = GKV_DTYPE_F32;
    TRY(plan_values(o, err));
    for (const op *each = o->next_merged; each; each = each->next_merged) {
        o->args.flags |= each->args.flags & GKV_SKIP;
        if (each->args.in.dtype && !o->source.owner)
            o->source = slice_ref(o->plan->values);
    }
    return GKV_OK;
}

static slice values_of(const op *o)
{
    return o->plan->values;
}

/* ---- Starting ---- */

static bool place(op *o)
{
    if (!op_place(o))
        return false;
    const uint32_t *starts = o->plan->starts;
    size_t kept = 0;
    for (size_t i = 0; i < o->step.piece_count; i++) {
        piece p = o->step.pieces[i];
        uint32_t shard = p.span.shard, len = starts[shard + 1] - starts[shard];
        p.span = (span){shard, starts[shard], len};
        /* Every shard hears of a write, to keep count. For no rows, the home tells the version. */
        if (len > 0 || o->kind != GKV_PULL || (i == 0 && o->plan->count == 0))
            o->step.pieces[kept++] = p;
    }
    o->step.piece_count = kept;
    return true;
}

void rows_ask(op *o, frame header, void (*then)(op *o))
{
    const key *k = o->key;
    fault unused;
    rows_drop_plan(o);
    if (o->args.in.dtype ? plan_values(o, &unused) != GKV_OK
                         : !sort_ids(o, o->args.ids, o->args.id_count)) {
        op_fail_no_memory(o);
        return;
    }
    if (!place(o))
        return;
    header.key = o->id;
    header.array = o->args.array;
    header.birth = k->birth;
    header.priority = op_priority(o);
    op_send_values(o, &header);
    op_wait(o, then);
}

/* ---- Frames ---- */

static size_t frame_rows(const piece *p, const worker_link *c, size_t dim)
{
    size_t most = dim ? rows_per_frame(&p->op->key->spec) : PAGE_ELEMS;
    size_t paced = pacer_frame_bytes(c->pacer, 1) / (sizeof(uint64_t) + dim * sizeof(float));
    return min_u64(p->span.len - p->sent, c->traits.unpaced ? most : min_u64(most, paced + 1));
}

static bool next_frame(piece *p, const worker_link *c, frame *f, slice *payload)
{
    op *o = p->op;
    const key_spec *spec = &o->key->spec;
    scratch *tools = &c->worker->tools;
    if (!piece_next_header(p, f))
        return true;
    size_t dim = o->plan->values.owner ? (size_t)spec->dim : 0;
    size_t at = p->span.first + p->sent, count = frame_rows(p, c, dim);
    size_t id_bytes = count * sizeof(uint64_t);
    p->sent += count;
    f->flags |= p->sent == p->span.len ? FLAG_LAST : 0;
    f->dtype = GKV_DTYPE_F32;
    f->id_count = count;
    f->len_elems = (uint32_t)(count * dim);
    if (count == 0)
        return true;

    slice values = {0};
    if (dim > 0) {
        values =
            slice_of(o->plan->values.owner, at * dim * sizeof(float), f->len_elems * sizeof(float));
        rows_encode(tools, f, &values, dim, op_pushes(o) ? spec->codec : CODEC_NONE,
                    spec->zstd && !c->traits.plain);
    }
    if (slice_new(tools->pool, id_bytes + values.len, payload)) {
        memcpy(payload->data, o->plan->ids + at, id_bytes);
        if (values.data)
            memcpy(payload->data + id_bytes, values.data, values.len);
    } else {
        op_fail_no_memory(o);
    }
    slice_drop(&values);
    return f->flags & FLAG_LAST;
}

static gkv_status take(op *o, piece *p, const frame *f, slice payload, fault *err)
{
    const row_plan *plan = o->plan;
    size_t dim = (size_t)o->key->spec.dim, count = f->len_elems / dim;
    bool sparse = rows_come_sparse(o);
    reader positions = reader_of(payload.data, sparse ? count * sizeof(uint32_t) : 0);
    if (o->kind != GKV_PULL || positions.len > payload.len ||
        (!sparse && f->offset != p->received * dim))
        return fault_protocol(err, "rows that do not fit '%s'", o->args.key);
    slice values, rest = {payload.owner, payload.data + positions.len, payload.len - positions.len};
    TRY(rows_decode(&worker_of(o)->tools, f, rest, dim, &values, err));
    size_t row_bytes = dim * sizeof(float), i = 0;
    for (; i < count; i++) {
        uint64_t position = sparse ? get_u32(&positions) : p->received;
        if (position >= p->sent)
            break;
        uint32_t at = plan->first[p->span.first + position];
        do
            memcpy((float *)o->args.out.data + at * dim, values.data + i * row_bytes, row_bytes);
        while ((at = plan->groups.next[at]));
        p->received++;
    }
    slice_drop(&values);
    return i == count ? GKV_OK : fault_protocol(err, "rows that do not fit '%s'", o->args.key);
}

const cargo rows_cargo = {FRAME_PUSH_ROWS, merge, values_of, place, next_frame, NULL, take};

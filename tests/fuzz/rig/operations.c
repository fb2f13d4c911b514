/* Steps that become the operations of gradkv.h, with their tensors. */
#include "base/hash.h"
#include "tests/fuzz/rig/orders.h"

/* Whole numbers from 1 to 4, which every dtype and most codecs carry exactly. */
static gkv_tensor make_input(client *c, gkv_dtype dtype, uint64_t len, const step *s)
{
    size_t size = dtype_size(dtype), bytes = len * size;
    uint8_t *data = lend(c, bytes);
    for (size_t i = 0; i < min_u64(len, 64); i++) {
        float single = (float)((i + s->value + c->place.rank) % 4 + 1);
        double wide = single;
        if (dtype == GKV_DTYPE_F64)
            memcpy(data + i * size, &wide, size);
        else if (dtypes[dtype].is_float)
            kernels_scalar()->convert(dtype, data + i * size, GKV_DTYPE_F32, &single, 1);
        else
            data[i * size] = (uint8_t)single;
    }
    if (s->flags & OP_NAN && len > 0)
        memset(data + bytes - size, 0xff, size);
    return gkv_tensor_of(dtype, data, len);
}

static bool stream_zeros(void *arg, uint64_t offset_bytes, void *data, size_t len_bytes)
{
    REQUIRE(offset_bytes + len_bytes <= *(const uint64_t *)arg);
    memset(data, 0, len_bytes);
    return true;
}

static bool stream_away(void *arg, uint64_t offset_bytes, void *data, size_t len_bytes)
{
    REQUIRE(offset_bytes + len_bytes <= *(const uint64_t *)arg);
    *((uint64_t *)arg + 1) += hash_bytes(data, len_bytes, offset_bytes);
    return true;
}

static void use_stream(client *c, gkv_op *o)
{
    gkv_tensor *t = o->kind == GKV_PULL ? &o->out : &o->in;
    uint64_t *size_and_digest = lend(c, 2 * sizeof(uint64_t));
    size_and_digest[0] = t->len * dtype_size(t->dtype);
    t->data = NULL;
    o->stream = o->kind == GKV_PULL ? stream_away : stream_zeros;
    o->stream_arg = size_and_digest;
}

#define KINDS(...) kinds((const gkv_op_kind[]){__VA_ARGS__, 0})

static uint32_t kinds(const gkv_op_kind *kind)
{
    return *kind ? 1U << *kind | kinds(kind + 1) : 0;
}

static void add_blocks(client *c, gkv_op *o, gkv_dtype dtype, uint64_t len, const step *s)
{
    uint64_t ranks = max_u64(c->place.size, 1), block = len / ranks;
    bool scatters = o->kind == GKV_REDUCE_SCATTER;
    uint64_t out_len = scatters ? block : block * ranks;
    o->in = make_input(c, dtype, scatters ? block * ranks : block, s);
    o->out = gkv_tensor_of(dtype, lend(c, out_len * dtype_size(dtype)), out_len);
}

static void add_tensors(client *c, gkv_op *o, const sample *like, const step *s)
{
    uint32_t kind = 1U << o->kind;
    gkv_dtype dtype = o->array ? dtypes[like->dtype].accumulator : like->dtype;
    uint64_t len = like->len * (s->flags & OP_LONG && like->len < KIB ? 128 : 1);
    if (kind & KINDS(GKV_PUSH_ROWS, GKV_PULL_ROWS, GKV_SET_ROWS, GKV_DELETE_ROWS)) {
        o->id_count = len > KIB ? 1 : s->value % 32;
        uint64_t *ids = lend(c, o->id_count * sizeof *ids);
        for (size_t i = 0; i < o->id_count; i++)
            ids[i] = (i + c->place.rank) % 13 + (s->value >> 8);
        o->ids = ids;
        len *= o->id_count;
    }
    if (o->flags & GKV_RANGE) {
        o->first = s->value % (len + 1);
        len = (len - o->first) / 2;
    }
    if (kind & KINDS(GKV_REDUCE_SCATTER, GKV_ALLGATHER)) {
        add_blocks(c, o, dtype, len, s);
        return;
    }
    bool sends = kind & KINDS(GKV_INIT, GKV_PUSH, GKV_PUSHPULL, GKV_SET, GKV_ALLREDUCE,
                              GKV_PUSH_ROWS, GKV_SET_ROWS) ||
                 (o->kind == GKV_BROADCAST && (uint32_t)o->root == c->place.rank);
    if (sends && !(s->flags & OP_NO_INPUT))
        o->in = make_input(c, dtype, len, s);
    if (kind & KINDS(GKV_INIT, GKV_PULL, GKV_PUSHPULL, GKV_ALLREDUCE, GKV_BROADCAST, GKV_PULL_ROWS))
        o->out = s->flags & OP_IN_PLACE && o->in.dtype
                     ? o->in
                     : gkv_tensor_of(dtype, lend(c, len * dtype_size(dtype)), len);
    if (s->flags & OP_STREAM)
        use_stream(c, o);
}

static gkv_op make_op(client *c, const step *s)
{
    static const char *const changes[] = {"lr=0.25", "lr=2 eps=1", "momentum=0.5", "beta1=0",
                                          "max_rows=2"};
    const sample *key = &samples[s->with % SAMPLE_COUNT],
                 *other = &samples[s->value % SAMPLE_COUNT];
    gkv_op o = {
        .kind = (s->what + GKV_DELETE_ROWS - 1U) % GKV_DELETE_ROWS + 1,
        .flags = (uint8_t)s->flags,
        .key = key->name,
        .weight = (double)(s->value % 5),
        .newer_than = s->value,
        .priority = (int32_t)(s->value >> 32) % 3,
        .root = (int32_t)(s->value % CLIENTS),
        .array = s->flags & OP_ARRAY ? s->value % (GKV_ARRAY_LAST_PUSH + 1) : 0,
        .max_grad_norm = s->flags & OP_CLIPPED ? 0.5 : 0,
    };
    if (s->flags & OP_BLOCKS && 1U << o.kind & KINDS(GKV_ALLREDUCE, GKV_BROADCAST))
        o.kind = o.kind == GKV_ALLREDUCE ? GKV_REDUCE_SCATTER : GKV_ALLGATHER;
    if (o.kind == GKV_CONFIGURE)
        o.options = changes[s->value % COUNT_OF(changes)];
    else if (1U << o.kind &
             KINDS(GKV_INIT, GKV_SET, GKV_ALLREDUCE, GKV_REDUCE_SCATTER, GKV_INIT_TABLE))
        o.options = (s->flags & OP_OTHER_OPTIONS ? other : key)->options;
    add_tensors(c, &o, s->flags & OP_OTHER_TENSOR ? other : key, s);
    return o;
}

void client_operate(client *c, const step *s)
{
    rig *r = c->rig;
    if (!c->seated)
        return;
    c->batch[c->batch_count++] = make_op(c, s);
    if (s->flags & OP_BATCHED && c->batch_count < COUNT_OF(c->batch))
        return;
    order *o = order_new(c);
    for (loan *l; (l = LIST_POP(&c->tensors, loan, link));)
        list_append(&o->loans, &l->link);
    if (r->outcome_count < COUNT_OF(r->outcomes))
        o->outcome = &r->outcomes[r->outcome_count++];
    fault err;
    gkv_status status =
        request_init(&o->core, c->batch, c->batch_count, sizeof(gkv_op), NULL, &err);
    c->batch_count = 0;
    order_submit(o, status, &err);
}

#include "worker/ring.h"

#include "base/hash.h"
#include "worker/collective.h"
#include "worker/tensor.h"

#include <stdlib.h>

typedef struct ring {
    op *whole;
    uint32_t step;
    gkv_dtype dtype; /* at accumulator width */
    uint8_t *values;
    buffer *widened; /* that holds them, if the output is narrower */
    request transfer;
    key_spec specs[2];
} ring;

static void take_step(ring *r);

static void finish(ring *r, const fault *why)
{
    op *o = r->whole;
    const worker *w = worker_of(o);
    const gkv_tensor *out = &o->args.out;
    if (why) {
        op_note_failure(o, why);
    } else if (out->len > 0) {
        if (o->spec->reduce == REDUCE_MEAN)
            w->tools.kernels->divide(r->dtype, r->values, w->size, out->len);
        if (r->widened)
            w->tools.kernels->convert(out->dtype, out->data, r->dtype, r->values, out->len);
    }
    buffer_unref(r->widened);
    request_fini(&r->transfer);
    free(r);
    op_finish(o);
}

static void step_reported(request *transfer)
{
    (void)transfer;
}

static void step_released(request *transfer)
{
    ring *r = CONTAINER_OF(transfer, ring, transfer);
    if (transfer->error.status != GKV_OK)
        finish(r, &transfer->error);
    else if (++r->step == 2 * (transfer->worker->size - 1))
        finish(r, NULL);
    else
        take_step(r);
}

static bool place_at_receiver(op *o)
{
    worker_of(o)->spans[0] = (span){.shard = o->pair[1], .len = o->spec->len};
    return op_place_on(o, 1);
}

static const cargo step_cargo = {
    FRAME_PUSH,         NULL,       tensor_values, place_at_receiver, collective_next_frame,
    tensor_destination, tensor_take};

/* Describes the present step's transfer from `sender`, for either of its two ranks. */
static void describe(ring *r, size_t index, uint32_t sender)
{
    const op *whole = r->whole;
    const worker *w = worker_of(whole);
    uint32_t n = w->size, receiver = (sender + 1) % n;
    uint64_t segment = (sender + 2 * n - r->step) % n, len = whole->args.out.len;
    uint64_t first = len * segment / n, count = len * (segment + 1) / n - first;
    gkv_tensor values = gkv_tensor_of(r->dtype, r->values + first * dtype_size(r->dtype), count);
    bool sums = r->step < n - 1, sends = sender == w->rank;
    bool adds = whole->spec->reduce == REDUCE_MEAN || !sums;

    op *o = &r->transfer.ops[index];
    o->kind = sums ? GKV_ALLREDUCE : GKV_BROADCAST;
    o->id = hash_u64((uint64_t)r->step << 32 | sender, whole->id);
    o->cargo = &step_cargo;
    o->pair[0] = sender;
    o->pair[1] = receiver;
    o->spec = &r->specs[index];
    *o->spec = (key_spec){.dtype = r->dtype,
                          .len = count,
                          .zstd = whole->spec->zstd,
                          .reduce = adds ? REDUCE_SUM : whole->spec->reduce,
                          .priority = whole->spec->priority};
    o->args.key = whole->args.key;
    o->args.root = (int32_t)sender;
    o->args.priority = whole->args.priority;
    o->args.in = sends || sums ? values : GKV_NO_TENSOR;
    o->args.out = sends ? GKV_NO_TENSOR : values;
}

static void take_step(ring *r)
{
    worker *w = worker_of(r->whole);
    fault why;
    request_fini(&r->transfer);
    if (request_init_blank(&r->transfer, GKV_ALLREDUCE, 2, &why) != GKV_OK) {
        finish(r, &why);
        worker_fail(w, &why, 0);
        return;
    }
    r->transfer.reported = step_reported;
    r->transfer.released = step_released;
    describe(r, 0, w->rank);
    describe(r, 1, (w->rank + w->size - 1) % w->size);
    worker_submit(w, &r->transfer, w->now_us);
}

static gkv_status check_supported(const op *o, fault *err)
{
    const char *what = NULL;
    if (o->spec->codec != CODEC_NONE || o->spec->pull_codec != CODEC_NONE)
        what = "codecs";
    else if (o->args.weight != 1 || !o->args.in.dtype)
        what = "weights";
    else if (!o->args.out.dtype)
        what = "a reduce to some of the ranks";
    if (!what)
        return GKV_OK;
    fault_format(err, GKV_E_UNSUPPORTED, "algorithm=ring cannot do %s: use algorithm=direct", what);
    return op_explain(o, err);
}

void ring_start(op *o)
{
    const scratch *tools = &worker_of(o)->tools;
    const gkv_tensor *in = &o->args.in;
    fault why;
    if (check_supported(o, &why) != GKV_OK) {
        op_fail(o, &why);
        return;
    }
    gkv_dtype wide = dtypes[in->dtype].accumulator;
    bool needs_room = wide != in->dtype || in->len == 0;
    ring *r = calloc(1, sizeof *r);
    if (r && needs_room)
        r->widened = pool_take(tools->pool, in->len * dtype_size(wide));
    if (!r || (needs_room && !r->widened)) {
        free(r);
        op_fail_no_memory(o);
        return;
    }
    r->whole = o;
    r->dtype = wide;
    r->values = r->widened ? r->widened->data : o->args.out.data;
    if (in->len > 0 && r->values != in->data)
        tools->kernels->convert(wide, r->values, in->dtype, in->data, in->len);
    o->state = OP_DELEGATED;
    take_step(r);
}

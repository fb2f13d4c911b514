#include "slot/dense.h"

static void fill(array *target, uint64_t at, double value)
{
    size_t len = page_end(at, target->len) - page_start(at);
    void *page = array_at(target, page_start(at));
    if (value == 0)
        memset(page, 0, len * dtype_size(target->dtype));
    for (size_t i = 0; value != 0 && i < len; i++)
        dtype_store(target->dtype, page, i, value);
}

/* The range's elements in a array, ready to be written, or NULL. Only values are there from the
 * start: the other arrays get their pages when they are first updated. */
static void *writable(scratch *tools, stored *p, gkv_array id, const update *u)
{
    array *target = &p->arrays[id];
    if (array_page(target, u->at)) {
        bool ours = u->continues_page || array_unshare(target, tools->pool, u->at);
        return ours ? array_at(target, u->at) : NULL;
    }
    if (!array_provide(target, tools->pool, u->at))
        return NULL;
    uint64_t start = page_start(u->at);
    if (id == GKV_ARRAY_MASTER)
        tools->kernels->convert(target->dtype, array_at(target, start), p->spec.dtype,
                                array_at(&p->arrays[GKV_ARRAY_VALUE], start),
                                page_end(start, p->len) - start);
    else if (id >= GKV_ARRAY_STATE_0)
        fill(target, start,
             optimizer_initial_state(p->spec.optimizer, p->hyper, (int)id - GKV_ARRAY_STATE_0));
    else
        fill(target, start, 0);
    return array_at(target, u->at);
}

/* Encodes f32 values, and leaves in `decoded` what a receiver will get. If the codec cannot carry
 * them, the update stays unpacked and `decoded` is untouched. */
static bool pack(scratch *tools, stored *p, update *u, void *values, float *residual,
                 float *decoded)
{
    codec_params codec = spec_pull_codec(&p->spec);
    u->packed_as = (frame){.dtype = GKV_DTYPE_F32, .len_elems = (uint32_t)u->len};
    u->packed = (slice){.data = values, .len = u->len * sizeof(float)};
    bool ok = payload_encode(tools, &u->packed_as, &u->packed, &codec, residual);
    if (u->packed_as.codec == CODEC_NONE)
        u->packed = (slice){0};
    else
        codec_decode(tools->kernels, codec.id, u->packed.data, u->packed.len, decoded, u->len);
    return ok;
}

/* Makes values at accumulator width the range's new value. */
static bool publish(scratch *tools, stored *p, update *u, slice wide)
{
    gkv_dtype dtype = p->spec.dtype, accumulator = stored_accumulator(p);
    array *value = &p->arrays[GKV_ARRAY_VALUE];
    bool whole_page = u->at == page_start(u->at) && u->at + u->len == page_end(u->at, p->len);
    if (dtype == accumulator && wide.owner && (!stored_is_key(p) || whole_page)) {
        u->plain = slice_ref(wide);
        return !stored_is_key(p) || array_put(value, tools->pool, u->at, wide.owner);
    }
    if (!stored_is_key(p) ? !slice_new(tools->pool, u->len * dtype_size(dtype), &u->plain)
                          : !writable(tools, p, GKV_ARRAY_VALUE, u))
        return false;
    if (stored_is_key(p))
        u->plain = array_slice(value, u->at, u->len);
    tools->kernels->convert(dtype, u->plain.data, accumulator, wide.data, u->len);
    return true;
}

static bool replace(scratch *tools, stored *p, update *u)
{
    if (p->spec.pull_codec != CODEC_NONE) {
        float *residual = NULL, *sum = (float *)u->gradient.data;
        if (codec_feeds_back(p->spec.pull_codec) &&
            !(residual = writable(tools, p, GKV_ARRAY_RESIDUAL, u)))
            return false;
        if (!pack(tools, p, u, sum, residual, sum))
            return false;
    }
    return publish(tools, p, u, u->gradient);
}

/* The value follows the master through the codec. What it lags by is the next change's start, and
 * so the error feeds back without a residual of its own. */
static bool follow_by_change(scratch *tools, stored *p, update *u, float *master, float *temp)
{
    const kernels *k = tools->kernels;
    void *value = writable(tools, p, GKV_ARRAY_VALUE, u);
    if (!value)
        return false;
    reduce_input difference[] = {{master, GKV_DTYPE_F32, 1}, {value, p->spec.dtype, -1}};
    k->reduce(REDUCE_SUM, GKV_DTYPE_F32, temp, difference, 2, u->len);
    if (!pack(tools, p, u, temp, NULL, temp))
        return false;
    if (u->packed.data) {
        u->packed_as.flags = FLAG_DELTA;
        apply_change(k, p->spec.dtype, value, temp, u->len);
    } else {
        k->convert(p->spec.dtype, value, GKV_DTYPE_F32, master, u->len);
    }
    u->plain = array_slice(&p->arrays[GKV_ARRAY_VALUE], u->at, u->len);
    return true;
}

static bool follow_master(scratch *tools, stored *p, update *u, float *master)
{
    slice exact = {.data = (uint8_t *)master}, temp;
    if (p->spec.pull_codec == CODEC_NONE || p->spec.consistency == CONSISTENCY_ASYNC)
        return publish(tools, p, u, exact);
    if (!slice_new(tools->pool, u->len * sizeof(float), &temp))
        return false;
    bool ok = spec_pulls_deltas(&p->spec)
                  ? follow_by_change(tools, p, u, master, (float *)temp.data)
                  : pack(tools, p, u, master, NULL, (float *)temp.data) &&
                        publish(tools, p, u, u->packed.data ? temp : exact);
    slice_drop(&temp);
    return ok;
}

static bool optimize(scratch *tools, stored *p, update *u)
{
    bool has_master = stored_has_master(p);
    optimizer_step step = {
        .id = p->spec.optimizer,
        .hyper = p->hyper,
        .step = u->step,
        .new_states = u->new_states,
        .dtype = stored_accumulator(p),
        .limit = dtypes[p->spec.dtype].max_finite,
        .weights = writable(tools, p, has_master ? GKV_ARRAY_MASTER : GKV_ARRAY_VALUE, u),
        .gradient = u->gradient.data,
        .len = u->len,
    };
    bool ok = step.weights != NULL;
    unsigned states = optimizer_states(step.id, step.hyper);
    for (int i = 0; ok && i < OPTIMIZER_MAX_STATES; i++)
        if (states >> i & 1)
            ok = (step.states[i] = writable(tools, p, GKV_ARRAY_STATE_0 + i, u)) != NULL;
    if (!ok)
        return false;
    u->overflowed = !optimizer_apply(tools->kernels, &step);
    if (has_master)
        return follow_master(tools, p, u, step.weights);
    u->plain = array_slice(&p->arrays[GKV_ARRAY_VALUE], u->at, u->len);
    return true;
}

bool dense_update(scratch *tools, stored *p, update *u)
{
    if (u->len == 0)
        return true;
    p->exact = false;
    return p->spec.optimizer == OPTIMIZER_NONE ? replace(tools, p, u) : optimize(tools, p, u);
}

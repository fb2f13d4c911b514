#include "shard/update.h"

static workshop *shop_of(const part *p)
{
    return &p->job->shard->shop;
}

static void fill(plane *target, uint64_t at, double value)
{
    size_t len = page_end(at, target->len) - page_start(at);
    void *page = plane_at(target, page_start(at));
    if (value == 0)
        memset(page, 0, len * dtype_size(target->dtype));
    for (size_t i = 0; value != 0 && i < len; i++)
        dtype_store(target->dtype, page, i, value);
}

/* The range's elements in a plane, ready to be written, or NULL. Only values are there from the
 * start: the other planes get their pages when they are first updated. */
static void *writable(part *p, plane_id id, const update *u)
{
    workshop *shop = shop_of(p);
    plane *target = &p->planes[id];
    if (plane_page(target, u->at)) {
        bool ours = u->continues_page || plane_unshare(target, shop->pool, u->at);
        return ours ? plane_at(target, u->at) : NULL;
    }
    if (!plane_provide(target, shop->pool, u->at))
        return NULL;
    uint64_t start = page_start(u->at);
    if (id == PLANE_MASTER)
        shop->kernels->convert(target->dtype, plane_at(target, start), p->spec.dtype,
                               plane_at(&p->planes[PLANE_VALUE], start),
                               page_end(start, p->len) - start);
    else if (id >= PLANE_STATE)
        fill(target, start,
             optimizer_initial_state(p->spec.optimizer, p->hyper, (int)id - PLANE_STATE));
    else
        fill(target, start, 0);
    return plane_at(target, u->at);
}

/* Encodes f32 values, and leaves in `decoded` what a receiver will get. If the codec cannot carry
 * them, the update stays unpacked and `decoded` is untouched. */
static bool pack(part *p, update *u, void *values, float *residual, float *decoded)
{
    codec_params codec = spec_pull_codec(&p->spec);
    u->packed_as = (frame){.dtype = GKV_DTYPE_F32, .len_elems = (uint32_t)u->len};
    u->packed = (slice){.data = values, .len = u->len * sizeof(float)};
    bool ok = payload_encode(shop_of(p), &u->packed_as, &u->packed, &codec, residual);
    if (u->packed_as.codec == CODEC_NONE)
        u->packed = (slice){0};
    else
        codec_decode(shop_of(p)->kernels, codec.id, u->packed.data, u->packed.len, decoded, u->len);
    return ok;
}

/* Makes values at accumulator width the range's new value. */
static bool publish(part *p, update *u, slice wide)
{
    workshop *shop = shop_of(p);
    gkv_dtype dtype = p->spec.dtype, accumulator = part_accumulator(p);
    plane *value = &p->planes[PLANE_VALUE];
    bool whole_page = u->at == page_start(u->at) && u->at + u->len == page_end(u->at, p->len);
    if (dtype == accumulator && wide.owner && (p->collective.kind || whole_page)) {
        u->plain = slice_ref(wide);
        return p->collective.kind || plane_put(value, shop->pool, u->at, wide.owner);
    }
    if (p->collective.kind ? !slice_new(shop->pool, u->len * dtype_size(dtype), &u->plain)
                           : !writable(p, PLANE_VALUE, u))
        return false;
    if (!p->collective.kind)
        u->plain = plane_slice(value, u->at, u->len);
    shop->kernels->convert(dtype, u->plain.data, accumulator, wide.data, u->len);
    return true;
}

static bool replace(part *p, update *u)
{
    if (p->spec.pull_codec != CODEC_NONE) {
        float *residual = NULL, *sum = (float *)u->gradient.data;
        if (codec_feeds_back(p->spec.pull_codec) && !(residual = writable(p, PLANE_RESIDUAL, u)))
            return false;
        if (!pack(p, u, sum, residual, sum))
            return false;
    }
    return publish(p, u, u->gradient);
}

/* The value follows the master through the codec. What it lags by is the next change's start, and
 * so the error feeds back without a residual of its own. */
static bool follow_by_change(part *p, update *u, float *master, float *scratch)
{
    const kernels *k = shop_of(p)->kernels;
    void *value = writable(p, PLANE_VALUE, u);
    if (!value)
        return false;
    reduce_input difference[] = {{master, GKV_DTYPE_F32, 1}, {value, p->spec.dtype, -1}};
    k->reduce(REDUCE_SUM, GKV_DTYPE_F32, scratch, difference, 2, u->len);
    if (!pack(p, u, scratch, NULL, scratch))
        return false;
    if (u->packed.data) {
        u->packed_as.flags = FLAG_DELTA;
        apply_change(k, p->spec.dtype, value, scratch, u->len);
    } else {
        k->convert(p->spec.dtype, value, GKV_DTYPE_F32, master, u->len);
    }
    u->plain = plane_slice(&p->planes[PLANE_VALUE], u->at, u->len);
    return true;
}

static bool follow_master(part *p, update *u, float *master)
{
    slice exact = {.data = (uint8_t *)master}, scratch;
    if (p->spec.pull_codec == CODEC_NONE || p->spec.consistency == CONSISTENCY_ASYNC)
        return publish(p, u, exact);
    if (!slice_new(shop_of(p)->pool, u->len * sizeof(float), &scratch))
        return false;
    bool ok = spec_pulls_deltas(&p->spec) ? follow_by_change(p, u, master, (float *)scratch.data)
                                          : pack(p, u, master, NULL, (float *)scratch.data) &&
                                                publish(p, u, u->packed.data ? scratch : exact);
    slice_drop(&scratch);
    return ok;
}

static bool optimize(part *p, update *u)
{
    bool has_master = part_has_master(p);
    optimizer_step step = {
        .id = p->spec.optimizer,
        .hyper = p->hyper,
        .step = u->step,
        .new_states = u->new_states,
        .dtype = part_accumulator(p),
        .limit = dtypes[p->spec.dtype].max_finite,
        .weights = writable(p, has_master ? PLANE_MASTER : PLANE_VALUE, u),
        .gradient = u->gradient.data,
        .len = u->len,
    };
    bool ok = step.weights != NULL;
    unsigned states = optimizer_states(step.id, step.hyper);
    for (int i = 0; ok && i < OPTIMIZER_MAX_STATES; i++)
        if (states >> i & 1)
            ok = (step.states[i] = writable(p, PLANE_STATE + i, u)) != NULL;
    if (!ok)
        return false;
    u->overflowed = !optimizer_apply(shop_of(p)->kernels, &step);
    if (has_master)
        return follow_master(p, u, step.weights);
    u->plain = plane_slice(&p->planes[PLANE_VALUE], u->at, u->len);
    return true;
}

bool update_apply(part *p, update *u)
{
    if (u->len == 0)
        return true;
    p->exact = false;
    job_release_written(p->job);
    return p->spec.optimizer == OPTIMIZER_NONE ? replace(p, u) : optimize(p, u);
}

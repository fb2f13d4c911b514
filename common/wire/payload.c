#include "wire/payload.h"

bool scratch_init(scratch *tools, const kernels *k)
{
    *tools = (scratch){k, pool_new(), lossless_new()};
    return tools->pool && tools->lossless;
}

void scratch_fini(scratch *tools)
{
    lossless_free(tools->lossless);
    pool_free(tools->pool);
}

static void replace(slice *payload, slice with)
{
    slice_drop(payload);
    *payload = with;
}

bool payload_encode(scratch *tools, frame *f, slice *payload, const codec_params *codec,
                    float *residual)
{
    if (codec->id == CODEC_NONE || f->len_elems == 0)
        return true;
    slice wide = {0}, encoded = {0};
    bool narrow = f->dtype != GKV_DTYPE_F32;
    bool ok = slice_new(tools->pool, codec_encoded_bytes(codec, f->len_elems), &encoded) &&
              (!narrow || slice_new(tools->pool, f->len_elems * sizeof(float), &wide));
    if (ok && narrow)
        tools->kernels->convert(GKV_DTYPE_F32, wide.data, f->dtype, payload->data, f->len_elems);
    const float *values = (const float *)(narrow ? wide.data : payload->data);
    if (ok && codec_encode(tools->kernels, codec, values, residual, f->len_elems, encoded.data)) {
        f->dtype = GKV_DTYPE_F32;
        f->codec = (uint8_t)codec->id;
        replace(payload, slice_ref(encoded));
    }
    slice_drop(&wide);
    slice_drop(&encoded);
    return ok;
}

void payload_compress(scratch *tools, frame *f, slice *payload)
{
    slice packed;
    if (payload->len == 0 || !slice_new(tools->pool, payload->len, &packed))
        return;
    size_t width = f->codec == CODEC_NONE ? dtype_size(f->dtype) : codec_is_cast(f->codec) ? 2 : 1;
    packed.len =
        lossless_compress(tools->lossless, payload->data, payload->len, width, packed.data);
    if (packed.len == 0) {
        slice_drop(&packed);
        return;
    }
    f->flags |= FLAG_ZSTD;
    replace(payload, packed);
}

static bool make_room(scratch *tools, void *room, size_t len, slice *out)
{
    *out = (slice){.data = room, .len = len};
    return room || slice_new(tools->pool, len, out);
}

static gkv_status expand(scratch *tools, const frame *f, slice *values, void *room, fault *err)
{
    /* The header bounds the output: no codec is larger than top-k with every element. */
    codec_params largest = {f->codec, 1, 1};
    bool plain = f->codec == CODEC_NONE;
    size_t bound =
        plain ? f->len_elems * dtype_size(f->dtype) : codec_encoded_bytes(&largest, f->len_elems);
    slice out;
    if (!lossless_reserve(tools->lossless, bound) ||
        !make_room(tools, plain ? room : NULL, bound, &out))
        return fault_no_memory(err);
    out.len = lossless_expand(tools->lossless, values->data, values->len, out.data, bound);
    replace(values, out);
    if (out.len == 0 || (plain && out.len != bound))
        return fault_protocol(err, "corrupt zstd data in a frame");
    return GKV_OK;
}

static gkv_status decode(scratch *tools, const frame *f, slice *values, void *room, fault *err)
{
    slice out;
    if (!make_room(tools, room, f->len_elems * sizeof(float), &out))
        return fault_no_memory(err);
    bool ok = codec_decode(tools->kernels, f->codec, values->data, values->len, (float *)out.data,
                           f->len_elems);
    replace(values, out);
    return ok ? GKV_OK : fault_protocol(err, "corrupt %s data in a frame", codec_name(f->codec));
}

gkv_status payload_decode(scratch *tools, const frame *f, slice payload, void *room, slice *values,
                          fault *err)
{
    gkv_status status = GKV_OK;
    *values = slice_ref(payload);
    if (f->flags & FLAG_ZSTD)
        status = expand(tools, f, values, room, err);
    if (status == GKV_OK && f->codec != CODEC_NONE)
        status = decode(tools, f, values, room, err);
    if (status != GKV_OK)
        slice_drop(values);
    return status;
}

void apply_change(const kernels *k, gkv_dtype dtype, void *values, float *change, size_t len)
{
    if (dtype == GKV_DTYPE_F32) {
        reduce_input in[] = {{values, dtype, 1}, {change, GKV_DTYPE_F32, 1}};
        k->reduce(REDUCE_SUM, GKV_DTYPE_F32, values, in, 2, len);
        return;
    }
    reduce_input in[] = {{change, GKV_DTYPE_F32, 1}, {values, dtype, 1}};
    k->reduce(REDUCE_SUM, GKV_DTYPE_F32, change, in, 2, len);
    k->convert(dtype, values, GKV_DTYPE_F32, change, len);
}

#include "codec/codec.h"

#include "codec/chunk.h"

#include <float.h>

/* A codec either stores each element as a dtype, or has functions that work a chunk at a time. */
static const struct {
    const char *name;
    double limit;
    gkv_dtype dtype;
    const chunk_codec *chunks[ISA_COUNT];
} codecs[CODEC_COUNT] = {
    [CODEC_NONE] = {"none", FLT_MAX, GKV_DTYPE_F32},
    [CODEC_FP16] = {"fp16", F16_MAX, GKV_DTYPE_F16},
    [CODEC_BF16] = {"bf16", BF16_MAX, GKV_DTYPE_BF16},
    [CODEC_INT8] = {"int8", FEEDBACK_LIMIT, .chunks = {ISA_TABLE(codec_int8)}},
    [CODEC_2BIT] = {"2bit", FEEDBACK_LIMIT, .chunks = {ISA_TABLE(codec_2bit)}},
    [CODEC_1BIT] = {"1bit", FEEDBACK_LIMIT, .chunks = {ISA_TABLE(codec_1bit)}},
    [CODEC_TOPK] = {"topk", FEEDBACK_LIMIT, .chunks = {ISA_TABLE(codec_topk)}},
    [CODEC_INT4] = {"int4", FEEDBACK_LIMIT, .chunks = {ISA_TABLE(codec_int4)}},
};

const char *codec_name(int id)
{
    return id >= 0 && id < CODEC_COUNT ? codecs[id].name : NULL;
}

bool codec_is_cast(codec_id id)
{
    return id != CODEC_NONE && codecs[id].dtype != GKV_DTYPE_NONE;
}

double codec_limit(codec_id id)
{
    return codecs[id].limit;
}

size_t codec_encoded_bytes(const codec_params *params, size_t len)
{
    const chunk_codec *codec = codecs[params->id].chunks[ISA_SCALAR];
    if (!codec)
        return len * dtype_size(codecs[params->id].dtype);
    size_t whole = len / CODEC_CHUNK_ELEMS, rest = len % CODEC_CHUNK_ELEMS;
    return whole * codec->encoded_bytes(params, CODEC_CHUNK_ELEMS) +
           (rest > 0 ? codec->encoded_bytes(params, rest) : 0);
}

bool codec_encode(const kernels *k, const codec_params *params, const float *in, float *residual,
                  size_t len, uint8_t *out)
{
    static feedback_loop *const feedback[ISA_COUNT] = {ISA_TABLE(feedback)};
    if (!k->within(GKV_DTYPE_F32, in, codec_limit(params->id), len))
        return false;
    const chunk_codec *codec = codecs[params->id].chunks[k->isa];
    if (!codec) {
        k->convert(codecs[params->id].dtype, out, GKV_DTYPE_F32, in, len);
        return true;
    }
    _Alignas(64) float scratch[CODEC_CHUNK_ELEMS];
    for (size_t at = 0; at < len; at += CODEC_CHUNK_ELEMS) {
        size_t n = min_u64(CODEC_CHUNK_ELEMS, len - at);
        float *values = residual ? residual + at : memset(scratch, 0, n * sizeof *scratch);
        feedback[k->isa](values, in + at, n);
        codec->encode(params, values, n, out);
        out += codec->encoded_bytes(params, n);
    }
    return true;
}

bool codec_decode(const kernels *k, codec_id id, const uint8_t *in, size_t in_bytes, float *out,
                  size_t len)
{
    if (!codec_name((int)id))
        return false;
    const chunk_codec *codec = codecs[id].chunks[k->isa];
    if (!codec) {
        if (in_bytes != len * dtype_size(codecs[id].dtype))
            return false;
        k->convert(GKV_DTYPE_F32, out, codecs[id].dtype, in, len);
        return true;
    }
    reader r = {in, in_bytes};
    for (size_t at = 0; at < len; at += CODEC_CHUNK_ELEMS)
        if (!codec->decode(&r, out + at, min_u64(CODEC_CHUNK_ELEMS, len - at)))
            return false;
    return r.len == 0;
}

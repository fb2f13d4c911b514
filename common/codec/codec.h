/* Lossy codecs for f32 values.
 *
 * A codec treats each chunk of CODEC_CHUNK_ELEMS elements on its own, so what an element decodes to
 * does not depend on how the chunks are grouped into frames. Encoded bytes need no alignment, carry
 * all that decoding needs, and are the same on every instruction set. */
#pragma once

#include "math/kernels.h"

#define CODEC_CHUNK_ELEMS 4096

/* These numbers go on the wire. */
typedef enum codec_id {
    CODEC_NONE,
    CODEC_FP16,
    CODEC_BF16,
    CODEC_INT8,
    CODEC_2BIT,
    CODEC_1BIT,
    CODEC_TOPK,
    CODEC_INT4,
    CODEC_COUNT,
} codec_id;

typedef struct codec_params {
    codec_id id;
    float threshold; /* 2bit; above 0 */
    float ratio;     /* topk: the share of each chunk that is sent, at least one element */
} codec_params;

const char *codec_name(int id); /* "none", "fp16", ...; NULL past the last */

/* A cast rounds each element to a narrower float. The other codecs need error feedback. */
bool codec_is_cast(codec_id id);

/* The largest magnitude that it can carry. */
double codec_limit(codec_id id);

/* The size of `len` elements once encoded. */
size_t codec_encoded_bytes(const codec_params *params, size_t len);

/* Encodes in + residual, and leaves in `residual` what the encoding lost. `residual` may be NULL,
 * and a cast ignores it. If an element of `in` is not finite or is beyond codec_limit(), returns
 * false with the residual unchanged. The residual always stays finite. */
bool codec_encode(const kernels *k, const codec_params *params, const float *in, float *residual,
                  size_t len, uint8_t *out);

/* False if the bytes, which may come from anyone, are not an encoding of exactly `len` elements. */
bool codec_decode(const kernels *k, codec_id id, const uint8_t *in, size_t in_bytes, float *out,
                  size_t len);

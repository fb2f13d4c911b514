/* Tensor values to a frame's payload and back, through a codec and zstd. */
#pragma once

#include "base/buffer.h"
#include "codec/codec.h"
#include "codec/lossless.h"
#include "wire/frame.h"

/* The tools of one thread's data path. */
typedef struct scratch {
    const kernels *kernels;
    pool *pool;
    lossless *lossless;
} scratch;

bool scratch_init(scratch *tools, const kernels *k); /* false when out of memory */
void scratch_fini(scratch *tools);

/* Both of these replace `*payload`, which holds the values that `f` describes, and mark `f`. */

/* Values that the codec cannot carry, such as a NaN, make the whole frame go as it is, with the
 * residual untouched: so overflow is never silent. False when out of memory. */
bool payload_encode(scratch *tools, frame *f, slice *payload, const codec_params *codec,
                    float *residual);

/* Leaves a payload that would not shrink. */
void payload_compress(scratch *tools, frame *f, slice *payload);

/* Gives a reference to the frame's values, as `f->dtype`. If they have to be worked out and `room`
 * is not NULL, they are put there. */
gkv_status payload_decode(scratch *tools, const frame *f, slice payload, void *room, slice *values,
                          fault *err);

/* values += change, for f32, f16 or bf16. Shards and workers must round alike, so both call this.
 * Uses up `change`. */
void apply_change(const kernels *k, gkv_dtype dtype, void *values, float *change, size_t len);

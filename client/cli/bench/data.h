/* The values that a benchmark sends, and the check of what comes back.
 *
 * A value is a function of the seed, the rank and the element's index, so that any rank can tell
 * what a sum must be, and a misplaced chunk or a stale result shows. */
#pragma once

#include "codec/codec.h"

typedef struct dataset {
    uint64_t seed;
    int ranks;
    codec_params push_codec, pull_codec; /* only for f32 */
} dataset;

static inline bool data_is_lossy(const dataset *d)
{
    return d->push_codec.id != CODEC_NONE || d->pull_codec.id != CODEC_NONE;
}

/* In all of these, `first` is the index in the dataset of the tensor's first element. */
void data_fill(const dataset *d, int rank, uint64_t first, gkv_tensor out);

/* Overwrites a tensor with what is never a right answer. */
void data_poison(gkv_tensor out);

/* Counts the elements that are not the sum over all ranks. Under a codec, the sum is the one that
 * the codecs make of it in a key's first round, when their residuals are still zero. */
uint64_t data_check_sum(const dataset *d, uint64_t first, gkv_tensor result);

/* Counts the elements that are not the given rank's. */
uint64_t data_check_copy(const dataset *d, int rank, uint64_t first, gkv_tensor result);

/* Counts the elements that are not finite, as poison is not. */
uint64_t data_check_finite(gkv_tensor result);

/* Comparing the values of two tensors. */
#pragma once

#include "client/cli/formats/tensor_file.h"

/* With none, elements of one dtype must have the same bits. Otherwise they may differ by
 * absolute + relative |b|, and NaN equals NaN. */
typedef struct tolerance {
    double absolute, relative;
} tolerance;

static inline bool tolerance_is_none(tolerance allowed)
{
    return allowed.absolute == 0 && allowed.relative == 0;
}

/* The last two are infinite if a pair differs that is not finite. */
typedef struct difference {
    uint64_t count;  /* of elements beyond the tolerance */
    double largest;  /* |a - b| */
    double relative; /* the norm of a - b over that of b */
} difference;

/* Both are loaded and have one length. Advances `bar` by the bytes of `a`. */
gkv_status compare(const tensor_file *file_a, const tensor *a, const tensor_file *file_b,
                   const tensor *b, tolerance allowed, progress *bar, difference *out, fault *err);

/* The loops of the data path, compiled once per instruction set and chosen at run time.
 *
 * Every set gives the same bits as the scalar one (a NaN may be another NaN), however an array is
 * cut into calls. Pointers need only be aligned for their element type, and `len` counts elements.
 */
#pragma once

#include "math/dtype.h"

typedef enum reduce_op {
    REDUCE_SUM,
    REDUCE_MEAN,
    REDUCE_MIN,
    REDUCE_MAX,
    /* Only for collectives. */
    REDUCE_PRODUCT,
    REDUCE_AND, /* these three by bits, and not of floats */
    REDUCE_OR,
    REDUCE_XOR,
} reduce_op;

typedef struct reduce_input {
    const void *data;
    gkv_dtype dtype; /* the accumulator's, or one that accumulates in it */
    double weight;   /* multiplies a float under sum and mean; otherwise ignored */
} reduce_input;

typedef struct kernels {
    const char *name; /* "avx512", "avx2", "neon", "scalar" */
    int isa;          /* picks the optimizers' and codecs' loops of the same set */

    /* out = ((in[0] op in[1]) op in[2]) ..., in one pass over memory, for any count from 1 up. A
     * mean is a sum here. Integers wrap, a sum of bools is their `or` and a product their `and`,
     * and min and max keep a NaN. `out`, of type `accumulator`, may be in[0].data if that has the
     * same type. */
    void (*reduce)(reduce_op op, gkv_dtype accumulator, void *out, const reduce_input *in,
                   size_t count, size_t len);

    /* data /= divisor, in f32 or f64. */
    void (*divide)(gkv_dtype dtype, void *data, double divisor, size_t len);

    /* A copy between equal types; otherwise between f32 and f16 or bf16, rounding to nearest even.
     */
    void (*convert)(gkv_dtype to, void *out, gkv_dtype from, const void *in, size_t len);

    /* Whether every element of a float type is finite and at most `limit` in magnitude. */
    bool (*within)(gkv_dtype dtype, const void *data, double limit, size_t len);
} kernels;

const kernels *kernels_scalar(void);
const kernels *kernels_best(void);

/* The sets that this CPU can run, from scalar to best, then NULL. */
const kernels *kernels_available(size_t index);

/* Reduction. Inputs are folded two at a time, over tiles small enough that the partial result stays
 * in the first-level cache. */
#include "base/util.h"
#include "math/loops.h"
#include "math/vector.h"

#define TILE_BYTES 1024

/* out = a op b. Without b, which happens only under a weighted sum, out = a. */
typedef void fold_fn(reduce_op op, void *out, const reduce_input *a, const reduce_input *b,
                     size_t len);

static bool is_sum(reduce_op op)
{
    return op == REDUCE_SUM || op == REDUCE_MEAN;
}

/* Where y replaces x as the minimum or maximum. A NaN in x loses no comparison. */
#define BEATS(op, y, x) ((op) == REDUCE_MIN ? WHERE((y) < (x)) : WHERE((y) > (x)))
#define IS_NAN(v) (~WHERE((v) <= INFINITY))

INLINE void sum_f32(float *out, gkv_dtype a_type, const void *a, float a_weight, gkv_dtype b_type,
                    const void *b, float b_weight, size_t len)
{
    FOR_VECTORS(at, n, len, {
        vf32 x = v_load_as(a_type, a, at, n), y = v_load_as(b_type, b, at, n);
        v_store(out, at, n, x * a_weight + y * b_weight);
    });
}

static void fold_f32(reduce_op op, void *out, const reduce_input *a, const reduce_input *b,
                     size_t len)
{
    const gkv_dtype f32 = GKV_DTYPE_F32;
    const reduce_input p = *a;
    const float p_weight = (float)p.weight;
    if (!b) {
        FOR_VECTORS(at, n, len, v_store(out, at, n, v_load_as(p.dtype, p.data, at, n) * p_weight));
        return;
    }
    const reduce_input q = *b;
    if (op == REDUCE_PRODUCT) {
        FOR_VECTORS(at, n, len,
                    v_store(out, at, n,
                            v_load_as(p.dtype, p.data, at, n) * v_load_as(q.dtype, q.data, at, n)));
    } else if (!is_sum(op)) {
        FOR_VECTORS(at, n, len, {
            vf32 x = v_load_as(p.dtype, p.data, at, n), y = v_load_as(q.dtype, q.data, at, n);
            vi32 take = BEATS(op, y, x) | IS_NAN(y);
            v_store(out, at, n, V_SELECT(vf32, take, y, x));
        });
    } else if (p.dtype == f32 && q.dtype == f32 && p.weight == 1 && q.weight == 1) {
        sum_f32(out, f32, p.data, 1, f32, q.data, 1, len);
    } else {
        sum_f32(out, p.dtype, p.data, p_weight, q.dtype, q.data, (float)q.weight, len);
    }
}

static void fold_f64(reduce_op op, void *out, const reduce_input *a, const reduce_input *b,
                     size_t len)
{
    const reduce_input p = *a, q = b ? *b : *a;
    FOR_STEPS(at, n, len, LANES_OF(double), {
        vf64 x, y;
        V_READ(x, double, p.data, at, n);
        V_READ(y, double, q.data, at, n);
        if (is_sum(op)) {
            x = b ? x * p.weight + y * q.weight : x * p.weight;
        } else if (op == REDUCE_PRODUCT) {
            x *= y;
        } else {
            vi64 take = (vi64)(BEATS(op, y, x) | IS_NAN(y));
            x = V_SELECT(vf64, take, y, x);
        }
        V_WRITE(x, double, out, at, n);
    });
}

/* Sums and products go through the unsigned type, where they may wrap. */
#define DEFINE_INTEGER_FOLD(name, type, unsigned_type)                                             \
    static void name(reduce_op op, void *out, const reduce_input *a, const reduce_input *b,        \
                     size_t len)                                                                   \
    {                                                                                              \
        typedef type vector FULL_VECTOR;                                                           \
        typedef unsigned_type wrapping FULL_VECTOR;                                                \
        const void *p = a->data, *q = b->data;                                                     \
        FOR_STEPS(at, n, len, LANES_OF(type), {                                                    \
            vector x, y;                                                                           \
            V_READ(x, type, p, at, n);                                                             \
            V_READ(y, type, q, at, n);                                                             \
            if (is_sum(op)) {                                                                      \
                x = (vector)((wrapping)x + (wrapping)y);                                           \
            } else if (op == REDUCE_PRODUCT) {                                                     \
                x = (vector)((wrapping)x * (wrapping)y);                                           \
            } else if (op >= REDUCE_AND) {                                                         \
                x = op == REDUCE_AND ? x & y : op == REDUCE_OR ? x | y : x ^ y;                    \
            } else {                                                                               \
                vector take = (vector)BEATS(op, y, x);                                             \
                x = V_SELECT(vector, take, y, x);                                                  \
            }                                                                                      \
            V_WRITE(x, type, out, at, n);                                                          \
        });                                                                                        \
    }

DEFINE_INTEGER_FOLD(fold_i8, int8_t, uint8_t)
DEFINE_INTEGER_FOLD(fold_u8, uint8_t, uint8_t)
DEFINE_INTEGER_FOLD(fold_i32, int32_t, uint32_t)
DEFINE_INTEGER_FOLD(fold_i64, int64_t, uint64_t)

static void fold_bool(reduce_op op, void *out, const reduce_input *a, const reduce_input *b,
                      size_t len)
{
    fold_u8(is_sum(op) ? REDUCE_MAX : op, out, a, b, len);
}

static fold_fn *const folds[DTYPE_COUNT] = {
    [GKV_DTYPE_F32] = fold_f32,   [GKV_DTYPE_F64] = fold_f64, [GKV_DTYPE_I8] = fold_i8,
    [GKV_DTYPE_U8] = fold_u8,     [GKV_DTYPE_I32] = fold_i32, [GKV_DTYPE_I64] = fold_i64,
    [GKV_DTYPE_BOOL] = fold_bool,
};

static reduce_input from_element(reduce_input in, size_t first)
{
    in.data = (const char *)in.data + first * dtype_size(in.dtype);
    return in;
}

static void fold_tiles(reduce_op op, gkv_dtype accumulator, char *out, const reduce_input *in,
                       size_t count, size_t len)
{
    const size_t size = dtype_size(accumulator), tile_len = TILE_BYTES / size;
    for (size_t first = 0; first < len; first += tile_len) {
        char *tile = out + first * size;
        reduce_input so_far = from_element(in[0], first);
        for (size_t i = 1; i < count; i++) {
            reduce_input next = from_element(in[i], first);
            folds[accumulator](op, tile, &so_far, &next, min_u64(tile_len, len - first));
            so_far = (reduce_input){tile, accumulator, 1};
        }
    }
}

void ISA_NAME(reduce)(reduce_op op, gkv_dtype accumulator, void *out, const reduce_input *in,
                      size_t count, size_t len)
{
    if (count > 2)
        fold_tiles(op, accumulator, out, in, count, len);
    else if (count == 2)
        folds[accumulator](op, out, &in[0], &in[1], len);
    else if (is_sum(op) && dtypes[accumulator].is_float && in->weight != 1)
        folds[accumulator](op, out, in, NULL, len);
    else
        ISA_NAME(convert)(accumulator, out, in->dtype, in->data, len);
}

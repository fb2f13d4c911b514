/* The kernels that work on one array: divide, convert and within. */
#include "math/loops.h"

#include "math/vector.h"

void ISA_NAME(divide)(gkv_dtype dtype, void *data, double divisor, size_t len)
{
    if (dtype == GKV_DTYPE_F64) {
        FOR_STEPS(at, n, len, LANES_OF(double), {
            vf64 v;
            V_READ(v, double, data, at, n);
            v /= divisor;
            V_WRITE(v, double, data, at, n);
        });
        return;
    }
    const float by = (float)divisor;
    FOR_VECTORS(at, n, len, v_store(data, at, n, v_load(data, at, n) / by));
}

/* bf16_narrow() in every lane. */
INLINE vu16 v_narrow_bf16(vf32 v)
{
    vu32 bits = BITS_AS(vu32, v);
    vi32 is_nan = WHERE(v_magnitude(v) > F32_INFINITY);
    vu32 rounded = bits + 0x7fff + (bits >> 16 & 1);
    return v_narrow_u16(V_SELECT(vu32, is_nan, bits | 0x400000, rounded) >> 16);
}

INLINE void narrow(gkv_dtype to, void *out, const float *in, size_t len)
{
    FOR_VECTORS(at, n, len, {
        vf32 v = v_load(in, at, n);
        vu16 half = to == GKV_DTYPE_F16 ? v_narrow_f16(v) : v_narrow_bf16(v);
        V_WRITE(half, uint16_t, out, at, n);
    });
}

INLINE void widen(float *out, gkv_dtype from, const void *in, size_t len)
{
    FOR_VECTORS(at, n, len, v_store(out, at, n, v_load_as(from, in, at, n)));
}

void ISA_NAME(convert)(gkv_dtype to, void *out, gkv_dtype from, const void *in, size_t len)
{
    if (to == from) {
        if (out != in && len > 0)
            memmove(out, in, len * dtype_size(to));
    } else if (to == GKV_DTYPE_F16) {
        narrow(GKV_DTYPE_F16, out, in, len);
    } else if (to == GKV_DTYPE_BF16) {
        narrow(GKV_DTYPE_BF16, out, in, len);
    } else if (from == GKV_DTYPE_F16) {
        widen(out, GKV_DTYPE_F16, in, len);
    } else {
        widen(out, GKV_DTYPE_BF16, in, len);
    }
}

INLINE bool within_f32(gkv_dtype dtype, const void *data, double limit, size_t len)
{
    vi32 peak = {0};
    FOR_VECTORS(at, n, len, peak = v_max(peak, v_magnitude(v_load_as(dtype, data, at, n))));
    return v_max_across(peak) <= BITS_AS(int32_t, f32_at_most(limit));
}

static bool within_f64(const double *data, double limit, size_t len)
{
    const double bound = limit < DBL_MAX ? limit : DBL_MAX;
    vi64 beyond = {0};
    FOR_STEPS(at, n, len, LANES_OF(double), {
        vi64 bits;
        V_READ(bits, double, data, at, n);
        beyond |= WHERE((bits & INT64_MAX) > BITS_AS(int64_t, bound));
    });
    int64_t lanes[LANES_OF(double)], any = 0;
    memcpy(lanes, &beyond, sizeof lanes);
    for (size_t i = 0; i < LANES_OF(double); i++)
        any |= lanes[i];
    return !any;
}

bool ISA_NAME(within)(gkv_dtype dtype, const void *data, double limit, size_t len)
{
    switch (dtype) {
    case GKV_DTYPE_F32:
        return within_f32(GKV_DTYPE_F32, data, limit, len);
    case GKV_DTYPE_F16:
        return within_f32(GKV_DTYPE_F16, data, limit, len);
    case GKV_DTYPE_BF16:
        return within_f32(GKV_DTYPE_BF16, data, limit, len);
    case GKV_DTYPE_F64:
        return within_f64(data, limit, len);
    default:
        return true;
    }
}

#include "math/dtype.h"

#include "math/half.h"

#include <float.h>
#include <math.h>
#include <string.h>

const dtype_info dtypes[DTYPE_COUNT] = {
    [GKV_DTYPE_NONE] = {"none", 0, false, GKV_DTYPE_NONE},
    [GKV_DTYPE_F32] = {"f32", 4, true, GKV_DTYPE_F32, FLT_MAX},
    [GKV_DTYPE_F64] = {"f64", 8, true, GKV_DTYPE_F64, DBL_MAX},
    [GKV_DTYPE_F16] = {"f16", 2, true, GKV_DTYPE_F32, F16_MAX},
    [GKV_DTYPE_BF16] = {"bf16", 2, true, GKV_DTYPE_F32, BF16_MAX},
    [GKV_DTYPE_I8] = {"i8", 1, false, GKV_DTYPE_I8},
    [GKV_DTYPE_U8] = {"u8", 1, false, GKV_DTYPE_U8},
    [GKV_DTYPE_I32] = {"i32", 4, false, GKV_DTYPE_I32},
    [GKV_DTYPE_I64] = {"i64", 8, false, GKV_DTYPE_I64},
    [GKV_DTYPE_BOOL] = {"bool", 1, false, GKV_DTYPE_BOOL},
};

/* By memcpy, so that elements may lie unaligned in a file or a frame. */
#define LOAD(type) (*(type *)memcpy(&(type){0}, at, sizeof(type)))
#define STORE(type, value) memcpy(at, &(type){(type)(value)}, sizeof(type))

double dtype_load(gkv_dtype dtype, const void *data, size_t index)
{
    const uint8_t *at = (const uint8_t *)data + index * dtype_size(dtype);
    switch (dtype) {
    case GKV_DTYPE_F32:
        return LOAD(float);
    case GKV_DTYPE_F64:
        return LOAD(double);
    case GKV_DTYPE_F16:
        return f16_widen(LOAD(uint16_t));
    case GKV_DTYPE_BF16:
        return bf16_widen(LOAD(uint16_t));
    case GKV_DTYPE_I8:
        return LOAD(int8_t);
    case GKV_DTYPE_U8:
        return *at;
    case GKV_DTYPE_I32:
        return LOAD(int32_t);
    case GKV_DTYPE_I64:
        return (double)LOAD(int64_t);
    case GKV_DTYPE_BOOL:
        return *at != 0;
    default:
        return 0;
    }
}

static int64_t saturate(double value)
{
    if (fabs(value) < 0x1p63)
        return (int64_t)value;
    if (isnan(value))
        return 0;
    return value > 0 ? INT64_MAX : INT64_MIN;
}

void dtype_store(gkv_dtype dtype, void *data, size_t index, double value)
{
    uint8_t *at = (uint8_t *)data + index * dtype_size(dtype);
    switch (dtype) {
    case GKV_DTYPE_F32:
        STORE(float, value);
        break;
    case GKV_DTYPE_F64:
        STORE(double, value);
        break;
    case GKV_DTYPE_F16:
        STORE(uint16_t, f16_narrow((float)value));
        break;
    case GKV_DTYPE_BF16:
        STORE(uint16_t, bf16_narrow((float)value));
        break;
    case GKV_DTYPE_I8:
    case GKV_DTYPE_U8:
        *at = (uint8_t)saturate(value);
        break;
    case GKV_DTYPE_I32:
        STORE(uint32_t, saturate(value));
        break;
    case GKV_DTYPE_I64:
        STORE(int64_t, saturate(value));
        break;
    case GKV_DTYPE_BOOL:
        *at = value != 0;
        break;
    default:
        break;
    }
}

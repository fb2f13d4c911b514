#include "client/cli/formats/element.h"

#include <inttypes.h>
#include <string.h>

#define DEFINE_WIDEN(name, from, to)                                                               \
    static void name(const void *in, void *out, size_t count)                                      \
    {                                                                                              \
        for (size_t i = 0; i < count; i++)                                                         \
            ((to *)out)[i] = (to)((const from *)in)[i];                                            \
    }

DEFINE_WIDEN(widen_bool, uint8_t, bool)
DEFINE_WIDEN(widen_i16, int16_t, int32_t)
DEFINE_WIDEN(widen_u16, uint16_t, int32_t)
DEFINE_WIDEN(widen_u32, uint32_t, int64_t)

/* E5M2 is the upper byte of an f16. */
static void widen_e5m2(const void *in, void *out, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((uint16_t *)out)[i] = (uint16_t)(((const uint8_t *)in)[i] << 8);
}

/* E4M3 has a bias of 7, no infinity, and NaN where all seven bits are set. */
static void widen_e4m3(const void *in, void *out, size_t count)
{
    static const uint16_t subnormals[] = {0,      0x1800, 0x1c00, 0x1e00,
                                          0x2000, 0x2100, 0x2200, 0x2300};
    for (size_t i = 0; i < count; i++) {
        unsigned byte = ((const uint8_t *)in)[i], magnitude = byte & 0x7f;
        unsigned half = (magnitude + ((15 - 7) << 3)) << 7;
        if (magnitude < COUNT_OF(subnormals))
            half = subnormals[magnitude];
        else if (magnitude == 0x7f)
            half = 0x7e00;
        ((uint16_t *)out)[i] = (uint16_t)((byte & 0x80) << 8 | half);
    }
}

/* gradkv's own types come first. NumPy has no bf16, and saves that of ml_dtypes as two raw bytes.
 */
static const element_type types[] = {
    {"f32", "f4", "F32", 4, GKV_DTYPE_F32},
    {"f64", "f8", "F64", 8, GKV_DTYPE_F64},
    {"f16", "f2", "F16", 2, GKV_DTYPE_F16},
    {"bf16", "V2", "BF16", 2, GKV_DTYPE_BF16},
    {"i8", "i1", "I8", 1, GKV_DTYPE_I8},
    {"u8", "u1", "U8", 1, GKV_DTYPE_U8},
    {"i32", "i4", "I32", 4, GKV_DTYPE_I32},
    {"i64", "i8", "I64", 8, GKV_DTYPE_I64},
    {"bool", "b1", "BOOL", 1, GKV_DTYPE_BOOL, .widen = widen_bool},
    {"i16", "i2", "I16", 2, GKV_DTYPE_I32, .widen = widen_i16},
    {"u16", "u2", "U16", 2, GKV_DTYPE_I32, .widen = widen_u16},
    {"u32", "u4", "U32", 4, GKV_DTYPE_I64, .widen = widen_u32},
    {"u64", "u8", "U64", 8, GKV_DTYPE_I64},
    {"f8_e5m2", NULL, "F8_E5M2", 1, GKV_DTYPE_F16, .widen = widen_e5m2},
    {"f8_e4m3", NULL, "F8_E4M3", 1, GKV_DTYPE_F16, .widen = widen_e4m3},
    {"complex64", "c8", "C64", 4, GKV_DTYPE_F32, .is_complex = true},
    {"complex128", "c16", NULL, 8, GKV_DTYPE_F64, .is_complex = true},
};

const element_type *element_from_numpy(const char *code)
{
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].numpy && strcmp(types[i].numpy, code) == 0)
            return &types[i];
    return NULL;
}

const element_type *element_from_safetensors(const char *code)
{
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].safetensors && strcmp(types[i].safetensors, code) == 0)
            return &types[i];
    return NULL;
}

const element_type *element_from_dtype(gkv_dtype dtype)
{
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].dtype == dtype)
            return &types[i];
    return NULL;
}

bool element_may_not_fit(const element_type *type)
{
    return strcmp(type->name, "u64") == 0;
}

void element_swap_bytes(const element_type *type, void *data, size_t count)
{
    size_t size_bytes = type->size_bytes;
    for (size_t i = 0; i < count; i++) {
        if (size_bytes == 2)
            ((uint16_t *)data)[i] = __builtin_bswap16(((uint16_t *)data)[i]);
        else if (size_bytes == 4)
            ((uint32_t *)data)[i] = __builtin_bswap32(((uint32_t *)data)[i]);
        else if (size_bytes == 8)
            ((uint64_t *)data)[i] = __builtin_bswap64(((uint64_t *)data)[i]);
    }
}

static gkv_status check_u64(const uint64_t *values, size_t count, fault *err)
{
    for (size_t i = 0; i < count; i++)
        if (values[i] > INT64_MAX)
            return fault_set(err, GKV_E_UNSUPPORTED,
                             "the u64 value %" PRIu64 " does not fit i64, gradkv's widest integer: "
                             "to keep the bits, save the array as .view('int64')",
                             values[i]);
    return GKV_OK;
}

gkv_status element_convert(const element_type *type, bool big_endian, void *in, void *out,
                           size_t count, fault *err)
{
    if (big_endian)
        element_swap_bytes(type, in, count);
    if (element_may_not_fit(type))
        TRY(check_u64(in, count, err));
    if (type->widen)
        type->widen(in, out, count);
    else
        memcpy(out, in, count * type->size_bytes);
    return GKV_OK;
}

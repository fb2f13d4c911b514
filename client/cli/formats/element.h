/* The element types of tensor files, and how each becomes one of gradkv's without loss. */
#pragma once

#include "base/fault.h"

typedef struct element_type {
    const char *name;        /* "u16" */
    const char *numpy;       /* its .npy descr after the byte order, or NULL */
    const char *safetensors; /* or NULL */
    uint8_t size_bytes;      /* of a scalar */
    gkv_dtype dtype;         /* what a scalar becomes */
    bool is_complex;         /* two scalars, which become a last dimension of 2 */
    void (*widen)(const void *in, void *out, size_t count); /* NULL if the bits stay */
} element_type;

/* NULL if there is none. */
const element_type *element_from_numpy(const char *code);
const element_type *element_from_safetensors(const char *code);

/* How a file holds a key of `dtype`. */
const element_type *element_from_dtype(gkv_dtype dtype);

static inline size_t element_bytes(const element_type *type)
{
    return (size_t)type->size_bytes * (type->is_complex ? 2 : 1);
}

void element_swap_bytes(const element_type *type, void *data, size_t count);

/* Converts `count` scalars to `type->dtype`. Spoils `in`. Fails for a u64 that i64 cannot hold. */
gkv_status element_convert(const element_type *type, bool big_endian, void *in, void *out,
                           size_t count, fault *err);

/* Whether element_convert() can fail. */
bool element_may_not_fit(const element_type *type);

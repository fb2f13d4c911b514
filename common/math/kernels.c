#include "math/kernels.h"

#include "math/loops.h"

#define SET(name, isa)                                                                             \
    {                                                                                              \
#name, isa, reduce_##name, divide_##name, convert_##name, within_##name                    \
    }

static const kernels sets[ISA_COUNT] = {
    SET(scalar, ISA_SCALAR),
#if defined(__x86_64__)
    SET(avx2, ISA_AVX2),
    SET(avx512, ISA_AVX512),
#elif defined(__aarch64__)
    SET(neon, ISA_NEON),
#endif
};

static size_t best_isa(void)
{
#if defined(__x86_64__)
    /* Not every compiler can ask for F16C, but no CPU has FMA without it. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return ISA_SCALAR;
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return ISA_AVX2;
#endif
    return ISA_COUNT - 1;
}

const kernels *kernels_scalar(void)
{
    return &sets[ISA_SCALAR];
}

const kernels *kernels_best(void)
{
    return &sets[best_isa()];
}

const kernels *kernels_available(size_t index)
{
    return index <= best_isa() ? &sets[index] : NULL;
}

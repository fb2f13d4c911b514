/* The instruction sets that this build has loops for.
 *
 * A file that is compiled once per set exports NAME_scalar, NAME_avx2 and so on, by ISA_NAME() of
 * vector.h. ISA_DECLARE() declares them all, and ISA_TABLE() lists their addresses for an array
 * that `kernels.isa` indexes. */
#pragma once

#if defined(__x86_64__)
enum { ISA_SCALAR, ISA_AVX2, ISA_AVX512, ISA_COUNT };
#define ISA_DECLARE(type, name) extern type name##_scalar, name##_avx2, name##_avx512
#define ISA_TABLE(name) &name##_scalar, &name##_avx2, &name##_avx512
#elif defined(__aarch64__)
enum { ISA_SCALAR, ISA_NEON, ISA_COUNT };
#define ISA_DECLARE(type, name) extern type name##_scalar, name##_neon
#define ISA_TABLE(name) &name##_scalar, &name##_neon
#else
enum { ISA_SCALAR, ISA_COUNT };
#define ISA_DECLARE(type, name) extern type name##_scalar
#define ISA_TABLE(name) &name##_scalar
#endif

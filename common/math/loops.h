/* The functions behind `kernels` and optimizer_apply(), one of each per instruction set. */
#pragma once

#include "math/isa.h"
#include "math/optimizer.h"

typedef void reduce_loop(reduce_op op, gkv_dtype accumulator, void *out, const reduce_input *in,
                         size_t count, size_t len);
typedef void divide_loop(gkv_dtype dtype, void *data, double divisor, size_t len);
typedef void convert_loop(gkv_dtype to, void *out, gkv_dtype from, const void *in, size_t len);
typedef bool within_loop(gkv_dtype dtype, const void *data, double limit, size_t len);
typedef bool update_loop(const optimizer_step *step);

ISA_DECLARE(reduce_loop, reduce);
ISA_DECLARE(divide_loop, divide);
ISA_DECLARE(convert_loop, convert);
ISA_DECLARE(within_loop, within);
ISA_DECLARE(update_loop, update_f32);
update_loop update_f64;

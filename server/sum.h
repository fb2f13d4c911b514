/* What adds gradients: the choices of --sum. All give the same bits. */
#pragma once

#include "base/fault.h"
#include "math/kernels.h"

typedef enum sum_method { SUM_AUTO, SUM_SIMD, SUM_BLAS, SUM_SCALAR } sum_method;

const char *sum_method_name(int method);

/* Call it before starting any thread: SUM_BLAS changes the environment. */
gkv_status sum_choose(sum_method method, const kernels **out, fault *err);

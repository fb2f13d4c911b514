#include "server/sum.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define OPENBLAS "libopenblas.so.0"

/* Small enough for the sum to stay in cache while each input is added. */
enum { TILE_BYTES = 16384 };

static void (*saxpy)(int len, float alpha, const float *x, int x_step, float *y, int y_step);
static void (*daxpy)(int len, double alpha, const double *x, int x_step, double *y, int y_step);

const char *sum_method_name(int method)
{
    static const char *const names[] = {"auto", "simd", "blas", "scalar"};
    return NAME_AT(names, method);
}

/* With any other weight than 1, axpy's bits depend on whether its kernel fuses the multiply. */
static bool blas_is_exact(reduce_op op, gkv_dtype accumulator, const reduce_input *in, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (in[i].dtype != accumulator || in[i].weight != 1)
            return false;
    return (op == REDUCE_SUM || op == REDUCE_MEAN) &&
           (accumulator == GKV_DTYPE_F32 || accumulator == GKV_DTYPE_F64);
}

static void blas_reduce(reduce_op op, gkv_dtype accumulator, void *out, const reduce_input *in,
                        size_t count, size_t len)
{
    if (!blas_is_exact(op, accumulator, in, count)) {
        kernels_best()->reduce(op, accumulator, out, in, count, len);
        return;
    }
    size_t size = dtype_size(accumulator);
    for (size_t at = 0; at < len * size; at += TILE_BYTES) {
        size_t bytes = min_u64(TILE_BYTES, len * size - at);
        void *sum = (char *)out + at;
        if (out != in[0].data)
            memcpy(sum, (const char *)in[0].data + at, bytes);
        for (size_t i = 1; i < count; i++) {
            const void *term = (const char *)in[i].data + at;
            if (accumulator == GKV_DTYPE_F32)
                saxpy((int)(bytes / size), 1, term, 1, sum, 1);
            else
                daxpy((int)(bytes / size), 1, term, 1, sum, 1);
        }
    }
}

/* Loaded and not linked: OpenBLAS starts a pool of threads as it loads, before main() could tell it
 * not to, and the lanes are all the parallelism that we want. */
static gkv_status load_blas(const kernels **out, fault *err)
{
    static kernels table;
    setenv("OPENBLAS_NUM_THREADS", "1", 1);
    setenv("OMP_NUM_THREADS", "1", 1);
    void *library = dlopen(OPENBLAS, RTLD_NOW | RTLD_LOCAL);
    if (!library || !(saxpy = (__typeof__(saxpy))dlsym(library, "cblas_saxpy")) ||
        !(daxpy = (__typeof__(daxpy))dlsym(library, "cblas_daxpy")))
        return fault_set(err, GKV_E_SYSTEM, "--sum blas needs OpenBLAS: %s", dlerror());
    table = *kernels_best();
    table.name = "blas";
    table.reduce = blas_reduce;
    *out = &table;
    return GKV_OK;
}

gkv_status sum_choose(sum_method method, const kernels **out, fault *err)
{
    if (method == SUM_BLAS)
        return load_blas(out, err);
    if (method == SUM_SIMD && kernels_best() == kernels_scalar())
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "--sum simd: this CPU has none of AVX2, AVX-512 and NEON");
    *out = method == SUM_SCALAR ? kernels_scalar() : kernels_best();
    return GKV_OK;
}

#include "server/sum.h"
#include "tests/support/support.h"

#include <math.h>
#include <unistd.h>

TestSuite(sum_method, .timeout = 60);

Test(sum_method, blas_gives_the_scalar_bits_and_starts_no_thread)
{
    const char *count_threads = scratch_text("ls /proc/%d/task | wc -l", getpid());
    const char *threads = RUN_OK("sh", "-c", count_threads);
    const kernels *blas;
    fault err;
    cr_assert_eq(sum_choose(SUM_BLAS, &blas, &err), GKV_OK, "%s", err.message);
    cr_assert_neq(blas->reduce, kernels_best()->reduce);

    enum { LEN = 20011, INPUTS = 3 };
    unsigned seed = 1;
    for (gkv_dtype dtype = GKV_DTYPE_F32; dtype <= GKV_DTYPE_BF16; dtype++) {
        gkv_dtype accumulator = dtypes[dtype].accumulator;
        size_t bytes = LEN * dtype_size(accumulator);
        reduce_input in[INPUTS];
        for (int i = 0; i < INPUTS; i++) {
            void *data = scratch_alloc(bytes);
            for (size_t at = 0; at < LEN; at++) { /* down to denormals and signed zeros */
                double fraction = rand_r(&seed) / (double)RAND_MAX - 0.5;
                dtype_store(dtype, data, at, ldexp(fraction, 10 - (int)(at % 170)));
            }
            in[i] = (reduce_input){data, dtype, 1};
        }
        void *expected = scratch_alloc(bytes), *got = scratch_alloc(bytes);
        for (int variant = 0; variant < 8; variant++) {
            in[1].weight = variant < 4 ? 1 : 0.1;
            kernels_scalar()->reduce(variant % 4, accumulator, expected, in, INPUTS, LEN);
            blas->reduce(variant % 4, accumulator, got, in, INPUTS, LEN);
            cr_assert_arr_eq(got, expected, bytes, "%s, variant %d", dtypes[dtype].name, variant);
        }
    }
    cr_assert_str_eq(RUN_OK("sh", "-c", count_threads), threads);
}

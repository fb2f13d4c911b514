#include "tests/system/workers.h"

#include <regex.h>

gkv *must_open(const char *options)
{
    gkv *kv = NULL;
    CHECK_OK(gkv_open(&kv, options));
    return kv;
}

gkv_request *must_submit(gkv *kv, const gkv_op *op)
{
    gkv_request *request = NULL;
    CHECK_OK(gkv_submit(kv, op, 1, &request));
    return request;
}

gkv_status finish(gkv_request *request)
{
    gkv_status status = gkv_wait(request, GKV_FOREVER);
    gkv_request_free(request);
    return status;
}

static float ramp_at(size_t i, float factor)
{
    return factor * (float)(i % 251 + 1);
}

gkv_tensor ramp(size_t len, float factor)
{
    gkv_tensor tensor = GKV_F32(scratch_alloc(len * sizeof(float)), len);
    ramp_fill(tensor, factor);
    return tensor;
}

void ramp_fill(gkv_tensor tensor, float factor)
{
    float *values = tensor.data;
    for (size_t i = 0; i < tensor.len; i++)
        values[i] = ramp_at(i, factor);
}

void check_ramp(const char *file, int line, gkv_tensor tensor, float factor)
{
    const float *values = tensor.data;
    for (size_t i = 0; i < tensor.len; i++)
        if (values[i] != ramp_at(i, factor))
            check_fail(file, line, "element %zu is %g, not %g", i, values[i], ramp_at(i, factor));
}

void check_names_rank(const char *file, int line, const char *message, int rank)
{
    regex_t pattern;
    const char *text = scratch_text("ranks? ([0-9]+(, | and |, and |-| to ))*%d([^0-9]|$)", rank);
    CHECK(regcomp(&pattern, text, REG_EXTENDED | REG_NOSUB) == 0);
    int mismatch = regexec(&pattern, message, 0, NULL, 0);
    regfree(&pattern);
    if (mismatch)
        check_fail(file, line, "expected rank %d in: %s", rank, message);
}

void sum_over_three_ranks(int rank, void *options)
{
    enum { LEN = 700001 };
    float *x = scratch_alloc(LEN * sizeof *x);
    for (int i = 0; i < LEN; i++)
        x[i] = (float)(i * (rank + 1));
    gkv *kv = must_open(options);
    CHECK_OK(gkv_allreduce(kv, "x", GKV_F32(x, LEN), NULL));
    for (int i = 0; i < LEN; i++)
        CHECK(x[i] == (float)(i * 6));
    CHECK_OK(gkv_close(kv));
}

void check_servers_work(void)
{
    gkv *kv = must_open("job=witness if_exists=replace rank=0 size=1");
    gkv_tensor value = ramp(SPANS_SERVERS, 1);
    CHECK_OK(gkv_init(kv, "w", value, "optimizer=add"));
    CHECK_OK(gkv_pushpull(kv, "w", value, value));
    CHECK_RAMP(value, 2);
    CHECK_OK(gkv_close(kv));
}

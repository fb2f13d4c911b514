/* Taking measurements, and combining those of all ranks. */
#include "client/cli/bench/bench.h"
#include "client/cli/command.h"

#include <time.h>

double bench_now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

uint64_t bench_next_size(const bench *b, uint64_t bytes)
{
    uint64_t next = bytes * (uint64_t)b->settings->factor;
    return next <= b->settings->max_bytes ? next : 0;
}

dataset bench_dataset(const bench *b, gkv_dtype dtype, uint64_t seed)
{
    if (dtype != GKV_DTYPE_F32)
        return (dataset){.seed = seed, .ranks = b->size};
    return (dataset){seed, b->size, b->push_codec, b->pull_codec};
}

void bench_meter_start(const bench *b, measurement *m)
{
    m->sent_bytes -= gkv_bytes_sent(b->kv);
    m->received_bytes -= gkv_bytes_received(b->kv);
}

void bench_meter_stop(const bench *b, measurement *m)
{
    m->sent_bytes += gkv_bytes_sent(b->kv);
    m->received_bytes += gkv_bytes_received(b->kv);
}

gkv_status bench_record(bench *b, const measurement *m, fault *err)
{
    size_t steps = m->steps ? m->steps : (size_t)b->settings->iters;
    uint64_t totals[] = {m->sent_bytes, m->received_bytes, m->wrong};
    gkv_tensor times = GKV_F64(m->times_us, steps);
    TRY(library(gkv_allreduce(b->kv, "bench/times", times, "reduce=mean"), err));
    TRY(library(gkv_allreduce(b->kv, "bench/totals", GKV_I64(totals, 3), NULL), err));

    double rank_steps = (double)steps * b->size;
    report_row row = {.name = m->name,
                      .tensors = m->tensors,
                      .bytes = m->bytes,
                      .times_us = m->times_us,
                      .steps = steps,
                      .bus_factor = m->bus_factor,
                      .sent_bytes = (double)totals[0] / rank_steps,
                      .received_bytes = (double)totals[1] / rank_steps,
                      .wrong = totals[2],
                      .table_rows = m->ids * (uint64_t)b->size};
    return report_add(&b->report, &row, err);
}

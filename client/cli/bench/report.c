#include "client/cli/bench/report.h"

#include "base/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

gkv_status report_begin(report *r, json_t *context, fault *err)
{
    r->context = context;
    r->rows = json_array();
    return r->context && r->rows ? GKV_OK : fault_no_memory(err);
}

static void print_heading(const report *r, bool of_table)
{
    const char *name;
    json_t *value;
    printf("#");
    json_object_foreach(r->context, name, value)
    {
        if (json_is_string(value))
            printf(" %s=%s", name, json_string_value(value));
        else
            printf(" %s=%.15g", name, json_number_value(value));
    }
    printf("\n%-18s %10s %11s %11s %11s %10s %10s %10s %6s", "# name", "size", "p50 us", "p95 us",
           "p99 us", "algbw GB/s", "busbw GB/s", "wire", "wrong");
    if (of_table)
        printf(" %11s %9s", "max us", "M rows/s");
    putchar('\n');
}

double percentile(const double *sorted, size_t count, double percent)
{
    double position = percent / 100 * (double)(count - 1);
    size_t below = (size_t)position, above = min_u64(below + 1, count - 1);
    return sorted[below] + (sorted[above] - sorted[below]) * (position - (double)below);
}

static int compare_times(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

gkv_status report_add(report *r, const report_row *row, fault *err)
{
    r->wrong += row->wrong;
    if (r->silent)
        return GKV_OK;

    qsort(row->times_us, row->steps, sizeof(double), compare_times);
    double p50 = percentile(row->times_us, row->steps, 50), mean = 0;
    double p95 = percentile(row->times_us, row->steps, 95);
    double p99 = percentile(row->times_us, row->steps, 99);
    for (size_t i = 0; i < row->steps; i++)
        mean += row->times_us[i] / (double)row->steps;
    double algbw = p50 > 0 ? (double)row->bytes / p50 / 1e3 : 0, busbw = algbw * row->bus_factor;
    double rows_per_s = p50 > 0 ? (double)row->table_rows / p50 * 1e6 : 0;
    json_int_t sent = llround(row->sent_bytes), received = llround(row->received_bytes);

    if (!r->json) {
        if (json_array_size(r->rows) == 0)
            print_heading(r, row->table_rows > 0);
        printf("%-18s %10s %11.1f %11.1f %11.1f %10.3f %10.3f %10s %6" PRIu64, row->name,
               text_size(row->bytes).text, p50, p95, p99, algbw, busbw,
               text_size((uint64_t)(sent + received)).text, row->wrong);
        if (row->table_rows > 0)
            printf(" %11.1f %9.2f", row->times_us[row->steps - 1], rows_per_s / 1e6);
        putchar('\n');
        fflush(stdout);
    }

    json_t *object = json_pack(
        "{ss sI sI sI sf sf sf sf sf sf sf sf sI sI sI sI ss* ss*}", "name", row->name, "bytes",
        (json_int_t)row->bytes, "tensors", (json_int_t)row->tensors, "iters",
        (json_int_t)row->steps, "min_us", row->times_us[0], "p50_us", p50, "p95_us", p95, "p99_us",
        p99, "max_us", row->times_us[row->steps - 1], "mean_us", mean, "algbw_gbs", algbw,
        "busbw_gbs", busbw, "wire_bytes", sent + received, "sent_bytes", sent, "received_bytes",
        received, "wrong", (json_int_t)row->wrong, "kernel", row->kernel, "backend", row->backend);
    if (json_array_append_new(r->rows, object) != 0 || json_object_update(object, r->context) != 0)
        return fault_no_memory(err);
    if (row->table_rows > 0 &&
        json_object_set_new(object, "rows_per_s", json_real(rows_per_s)) != 0)
        return fault_no_memory(err);
    return GKV_OK;
}

void report_end(const report *r)
{
    if (r->json && !r->silent) {
        json_dumpf(r->rows, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(7));
        printf("\n");
    }
}

void report_fini(report *r)
{
    json_decref(r->context);
    json_decref(r->rows);
}

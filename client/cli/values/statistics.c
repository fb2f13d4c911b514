#include "client/cli/values/statistics.h"

#include "client/cli/output/spell.h"
#include "client/cli/output/table.h"
#include "client/cli/support/must.h"
#include "math/summary.h"

#include <inttypes.h>
#include <string.h>

#define PIECE_ELEMS 16384
#define FULL_BAR "########################################"

/* No dtype is unsigned and that wide. */
static void ids_to_f64(char *piece, size_t len)
{
    for (char *at = piece; at < piece + len * sizeof(uint64_t); at += sizeof(uint64_t)) {
        uint64_t id;
        memcpy(&id, at, sizeof id);
        memcpy(at, &(double){(double)id}, sizeof id);
    }
}

/* Adds the tensor to `sums`, or without those to the histogram of `out`. */
static gkv_status scan(const tensor_file *file, const tensor *t, summary *sums, gkv_summary *out,
                       progress *bar, fault *err)
{
    _Alignas(double) char piece[PIECE_ELEMS * sizeof(double)];
    gkv_dtype dtype = t->holds_ids ? GKV_DTYPE_F64 : t->dtype;
    for (uint64_t first = 0; first < t->len; first += PIECE_ELEMS) {
        size_t len = min_u64(PIECE_ELEMS, t->len - first);
        TRY(tensor_read(file, t, first, piece, len, err));
        if (t->holds_ids)
            ids_to_f64(piece, len);
        if (sums)
            summary_add(sums, dtype, piece, len);
        else
            summary_histogram(out->histogram, out->min, out->max, dtype, piece, len);
        progress_add(bar, len * dtype_size(t->dtype));
    }
    return GKV_OK;
}

gkv_status statistics_compute(const tensor_file *file, const tensor *t, gkv_summary *out,
                              fault *err)
{
    summary sums = {0};
    *out = (gkv_summary){0};
    progress bar = progress_start("reading twice", 2 * t->len * dtype_size(t->dtype));
    gkv_status status = scan(file, t, &sums, out, &bar, err);
    summary_finish(&sums, out);
    if (status == GKV_OK && sums.finite > 0)
        status = scan(file, t, NULL, out, &bar, err);
    progress_end(&bar);
    return status;
}

static void print_count(const char *label, uint64_t count, uint64_t len, tone if_any)
{
    if (count == 0)
        say(stdout, TONE_PLAIN, FIELD "0", label);
    else
        say(stdout, if_any, FIELD "%" PRIu64 " (%.3g%%)", label, count,
            100 * (double)count / (double)len);
}

static double bin_start(const gkv_summary *s, size_t bin)
{
    double share = (double)bin / GKV_HISTOGRAM_BINS;
    return s->min * (1 - share) + s->max * share; /* max - min may overflow */
}

static void print_histogram(const gkv_summary *s)
{
    static const char *const headings[] = {">FROM", ">TO", ">COUNT", "", NULL};
    uint64_t tallest = 1;
    for (size_t bin = 0; bin < GKV_HISTOGRAM_BINS; bin++)
        tallest = max_u64(tallest, s->histogram[bin]);
    table t = table_start(headings);
    for (size_t bin = 0; bin < GKV_HISTOGRAM_BINS; bin++) {
        table_add(&t, "%.4g", bin_start(s, bin));
        table_add(&t, "%.4g", bin_start(s, bin + 1));
        table_add(&t, "%" PRIu64, s->histogram[bin]);
        table_add(&t, "%.*s", (int)ceil_div(s->histogram[bin] * (sizeof FULL_BAR - 1), tallest),
                  FULL_BAR);
    }
    putchar('\n');
    table_finish(&t, stdout, 2);
}

void statistics_print(const gkv_summary *s, uint64_t len)
{
    bool has_finite = s->nans + s->infinities < len;
    if (has_finite) {
        printf(FIELD "%.7g\n" FIELD "%.7g\n", "min", s->min, "max", s->max);
        printf(FIELD "%.7g\n" FIELD "%.7g\n", "mean", s->mean, "norm", s->norm);
    }
    print_count("zeros", s->zeros, len, TONE_PLAIN);
    print_count("NaN", s->nans, len, TONE_BAD);
    print_count("infinite", s->infinities, len, TONE_BAD);
    if (has_finite && s->min < s->max)
        print_histogram(s);
}

void statistics_add_json(json_t *object, const gkv_summary *s)
{
    json_t *histogram = must(json_array());
    for (size_t bin = 0; bin < GKV_HISTOGRAM_BINS; bin++)
        json_array_append_new(histogram, json_of_count(s->histogram[bin]));
    json_object_set_new(object, "min", json_of_real(s->min));
    json_object_set_new(object, "max", json_of_real(s->max));
    json_object_set_new(object, "mean", json_of_real(s->mean));
    json_object_set_new(object, "norm", json_of_real(s->norm));
    json_object_set_new(object, "zeros", json_of_count(s->zeros));
    json_object_set_new(object, "nans", json_of_count(s->nans));
    json_object_set_new(object, "infinities", json_of_count(s->infinities));
    json_object_set_new(object, "histogram", histogram);
}

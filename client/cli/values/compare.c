#include "client/cli/values/compare.h"

#include "math/dtype.h"

#include <math.h>
#include <string.h>

#define PIECE_ELEMS 8192

typedef struct piece {
    gkv_dtype dtype;
    _Alignas(double) char data[PIECE_ELEMS * sizeof(double)];
} piece;

typedef struct tally {
    uint64_t count;
    double largest, gap_squares, b_squares;
} tally;

static bool same_bits(const piece *a, const piece *b, size_t first, size_t len)
{
    size_t size = dtype_size(a->dtype);
    return a->dtype == b->dtype &&
           memcmp(a->data + first * size, b->data + first * size, len * size) == 0;
}

static double gap_between(const piece *a, const piece *b, size_t index)
{
    if (a->dtype == GKV_DTYPE_I64 && b->dtype == GKV_DTYPE_I64) {
        int64_t x, y; /* as doubles, large neighbours would be equal */
        memcpy(&x, a->data + index * sizeof x, sizeof x);
        memcpy(&y, b->data + index * sizeof y, sizeof y);
        return (double)(x > y ? (uint64_t)x - (uint64_t)y : (uint64_t)y - (uint64_t)x);
    }
    double x = dtype_load(a->dtype, a->data, index), y = dtype_load(b->dtype, b->data, index);
    if (x == y || (isnan(x) && isnan(y)))
        return 0;
    return isfinite(x) && isfinite(y) ? fabs(x - y) : INFINITY;
}

static void add_piece(tally *sums, const piece *a, const piece *b, size_t len, tolerance allowed)
{
    bool by_bits = tolerance_is_none(allowed) && a->dtype == b->dtype;
    bool identical = same_bits(a, b, 0, len);
    for (size_t i = 0; i < len; i++) {
        double reference = dtype_load(b->dtype, b->data, i);
        reference = isfinite(reference) ? fabs(reference) : 0;
        sums->b_squares += reference * reference;
        if (identical || same_bits(a, b, i, 1))
            continue;
        double gap = gap_between(a, b, i);
        sums->count += by_bits || gap > allowed.absolute + allowed.relative * reference;
        sums->largest = fmax(sums->largest, gap);
        sums->gap_squares += gap * gap;
    }
}

gkv_status compare(const tensor_file *file_a, const tensor *a, const tensor_file *file_b,
                   const tensor *b, tolerance allowed, progress *bar, difference *out, fault *err)
{
    piece piece_a = {a->dtype}, piece_b = {b->dtype};
    tally sums = {0};
    for (uint64_t first = 0; first < a->len; first += PIECE_ELEMS) {
        size_t len = min_u64(PIECE_ELEMS, a->len - first);
        TRY(tensor_read(file_a, a, first, piece_a.data, len, err));
        TRY(tensor_read(file_b, b, first, piece_b.data, len, err));
        add_piece(&sums, &piece_a, &piece_b, len, allowed);
        progress_add(bar, len * dtype_size(a->dtype));
    }
    double relative = sums.gap_squares > 0 ? sqrt(sums.gap_squares / sums.b_squares) : 0;
    *out = (difference){sums.count, sums.largest, relative};
    return GKV_OK;
}

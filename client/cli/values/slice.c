#include "client/cli/values/slice.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FARTHEST (INT64_MAX / 4) /* beyond any dimension, and safe to add to one */

/* One of the comma-separated parts. */
typedef struct term {
    bool ellipsis;
    size_t colons;
    bool given[3];
    int64_t value[3]; /* start, stop and step */
} term;

static int64_t clamp(int64_t value, int64_t low, int64_t high)
{
    return value < low ? low : value > high ? high : value;
}

static bool parse_term(const char **at, term *t)
{
    *t = (term){0};
    *at += strspn(*at, " ");
    if (strncmp(*at, "...", 3) == 0) {
        *at += 3 + strspn(*at + 3, " ");
        return t->ellipsis = true;
    }
    for (;; ++*at, t->colons++) {
        char *end;
        t->value[t->colons] = clamp(strtoll(*at, &end, 10), -FARTHEST, FARTHEST);
        t->given[t->colons] = end != *at;
        *at = end + strspn(end, " ");
        if (**at != ':' || t->colons == 2)
            return t->colons > 0 || t->given[0];
    }
}

static bool parse_terms(const char *at, term terms[GKV_MAX_DIMS + 1], uint32_t *count)
{
    bool bracketed = *at == '[';
    at += bracketed;
    for (*count = 0; *count <= GKV_MAX_DIMS; at++) {
        if (!parse_term(&at, &terms[(*count)++]))
            return false;
        if (*at != ',')
            return strcmp(at, bracketed ? "]" : "") == 0;
    }
    return false;
}

static int64_t bound(const term *t, size_t which, int64_t size, int64_t step)
{
    int64_t low = step > 0 ? 0 : -1, high = low + size;
    if (!t->given[which])
        return (which == 0) == (step > 0) ? low : high;
    return clamp(t->value[which] + (t->value[which] < 0 ? size : 0), low, high);
}

static gkv_status apply(slice *s, const term *t, const shape *dims, uint32_t d, fault *err)
{
    int64_t size = (int64_t)dims->dims[d];
    uint64_t stride = 1;
    for (uint32_t inner = d + 1; inner < dims->ndim; inner++)
        stride *= dims->dims[inner];

    if (t->colons == 0 && !t->ellipsis) {
        int64_t index = t->value[0] + (t->value[0] < 0 ? size : 0);
        if (index < 0 || index >= size)
            return fault_set(err, GKV_E_INVALID,
                             "index %" PRId64 " is outside dimension %u, of size %" PRId64,
                             t->value[0], d, size);
        s->base += (uint64_t)index * stride;
        return GKV_OK;
    }
    int64_t step = t->given[2] ? t->value[2] : 1;
    if (step == 0)
        return fault_set(err, GKV_E_INVALID, "the step of a slice cannot be 0");
    int64_t start = bound(t, 0, size, step), stop = bound(t, 1, size, step);
    int64_t distance = step > 0 ? stop - start : start - stop;
    uint64_t count = distance > 0 ? ceil_div((uint64_t)distance, (uint64_t)llabs(step)) : 0;
    s->axes[s->ndim++] = (axis){start, step, count, stride};
    return GKV_OK;
}

gkv_status slice_parse(slice *out, const char *text, const shape *dims, fault *err)
{
    term terms[GKV_MAX_DIMS + 2];
    uint32_t count = 0, ellipses = 0;
    bool parsed = !text || parse_terms(text, terms, &count);
    for (uint32_t i = 0; parsed && i < count; i++)
        ellipses += terms[i].ellipsis;
    if (!parsed || ellipses > 1)
        return fault_set(err, GKV_E_INVALID, "'%s' is not a slice, such as 3 or 0:2,-5: or ...,::2",
                         text);
    if (ellipses == 0)
        terms[count++] = (term){.ellipsis = true};
    if (count - 1 > dims->ndim)
        return fault_set(err, GKV_E_INVALID, "too many indexes: %u for a %u-dimensional tensor",
                         count - 1, dims->ndim);

    *out = (slice){0};
    for (uint32_t i = 0, d = 0; i < count; i++)
        for (uint32_t n = terms[i].ellipsis ? dims->ndim - (count - 1) : 1; n > 0; n--)
            TRY(apply(out, &terms[i], dims, d++, err));
    return GKV_OK;
}

shape slice_shape(const slice *s)
{
    shape dims = {s->ndim};
    for (uint32_t d = 0; d < s->ndim; d++)
        dims.dims[d] = s->axes[d].count;
    return dims;
}

uint64_t slice_len(const slice *s)
{
    uint64_t len = 1;
    for (uint32_t d = 0; d < s->ndim; d++)
        len *= s->axes[d].count;
    return len;
}

void slice_extent(const slice *s, uint64_t *first, uint64_t *len)
{
    *first = *len = 0;
    if (slice_len(s) == 0)
        return;
    uint64_t low = s->base, high = s->base;
    for (const axis *a = s->axes; a < s->axes + s->ndim; a++) {
        low += min_u64(axis_offset(a, 0), axis_offset(a, a->count - 1));
        high += max_u64(axis_offset(a, 0), axis_offset(a, a->count - 1));
    }
    *first = low;
    *len = high - low + 1;
}

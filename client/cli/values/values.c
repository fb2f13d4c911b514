#include "client/cli/values/values.h"

#include "base/text.h"
#include "client/cli/output/terminal.h"
#include "math/dtype.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define PAGE_ELEMS 512

typedef struct printer {
    const tensor_file *file;
    const tensor *tensor;
    const slice *slice;
    values_style style;
    bool measuring; /* the first of two passes, which finds `width` and prints nothing */
    size_t width, per_line;
    uint64_t page_first; /* UINT64_MAX before the first read */
    _Alignas(double) char page[PAGE_ELEMS * sizeof(double)];
} printer;

/* The fewest digits that read back as the same f32, which holds any f16 and bf16. */
static short_text spell_f32(float value)
{
    short_text out;
    for (int digits = FLT_DIG; digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(out.text, sizeof out.text, "%.*g", digits, (double)value);
        if ((float)strtod(out.text, NULL) == value)
            break;
    }
    return out;
}

static short_text spell_float(double value, gkv_dtype dtype, values_style style)
{
    bool json = style == VALUES_JSON;
    short_text out = {""};
    if (isnan(value))
        text_copy(out.text, sizeof out.text, json ? "\"NaN\"" : "nan");
    else if (isinf(value) && json)
        snprintf(out.text, sizeof out.text, "\"%sInfinity\"", value < 0 ? "-" : "");
    else if (style >= VALUES_ALIGNED)
        snprintf(out.text, sizeof out.text, "%.*g", style == VALUES_ABRIDGED ? 4 : 6, value);
    else
        out = dtype == GKV_DTYPE_F64 ? text_real(value) : spell_f32((float)value);
    if (json && !strpbrk(out.text, ".e\""))
        text_append(out.text, sizeof out.text, ".0"); /* it stays a float, and -0 keeps its sign */
    return out;
}

static short_text spell_element(const printer *p, size_t index)
{
    gkv_dtype dtype = p->tensor->dtype;
    double value = dtype_load(dtype, p->page, index);
    if (dtypes[dtype].is_float)
        return spell_float(value, dtype, p->style);
    if (dtype == GKV_DTYPE_BOOL)
        return value != 0 ? (short_text){"true"} : (short_text){"false"};
    int64_t whole;
    if (dtype == GKV_DTYPE_I64)
        memcpy(&whole, p->page + index * sizeof whole, sizeof whole); /* more than a double holds */
    else
        whole = (int64_t)value;
    short_text out;
    if (p->tensor->holds_ids)
        snprintf(out.text, sizeof out.text, "%" PRIu64, (uint64_t)whole);
    else
        snprintf(out.text, sizeof out.text, "%" PRId64, whole);
    return out;
}

static void emit(const printer *p, const char *text, size_t width)
{
    if (!p->measuring)
        printf("%*s", (int)width, text);
}

static gkv_status print_element(printer *p, uint64_t at, fault *err)
{
    uint64_t first = at - at % PAGE_ELEMS;
    if (first != p->page_first)
        TRY(tensor_read(p->file, p->tensor, first, p->page,
                        min_u64(PAGE_ELEMS, p->tensor->len - first), err));
    p->page_first = first;
    short_text value = spell_element(p, at - first);
    if (p->measuring)
        p->width = max_u64(p->width, strlen(value.text));
    emit(p, value.text, p->width);
    return GKV_OK;
}

/* What goes before the index-th item that is shown of a list at `depth`. */
static void separate(const printer *p, uint32_t depth, uint64_t index)
{
    if (index == 0)
        return;
    uint32_t inner = p->slice->ndim - depth - 1;
    if (p->style == VALUES_JSON || (inner == 0 && index % p->per_line != 0)) {
        emit(p, ", ", 0);
        return;
    }
    emit(p, inner > 1 ? ",\n\n" : ",\n", 0);
    emit(p, "", depth + 1);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tensor has dimensions
static gkv_status print_list(printer *p, uint32_t depth, uint64_t at, fault *err)
{
    if (depth == p->slice->ndim)
        return print_element(p, at, err);
    const axis *a = &p->slice->axes[depth];
    bool abridged = p->style == VALUES_ABRIDGED && a->count > 2 * VALUES_EDGE + 1;
    emit(p, "[", 0);
    for (uint64_t i = 0, shown = 0; i < a->count; i++) {
        separate(p, depth, shown++);
        if (abridged && i == VALUES_EDGE) {
            emit(p, "...", 0);
            i = a->count - VALUES_EDGE - 1;
        } else {
            TRY(print_list(p, depth + 1, at + axis_offset(a, i), err));
        }
    }
    emit(p, "]", 0);
    return GKV_OK;
}

gkv_status values_print(const tensor_file *file, const tensor *t, const slice *s,
                        values_style style, fault *err)
{
    if (slice_len(s) == 0) {
        fputs("[]", stdout);
        return GKV_OK;
    }
    printer p = {file, t, s, style, .per_line = SIZE_MAX, .page_first = UINT64_MAX};
    if (style >= VALUES_ALIGNED) {
        p.measuring = true;
        TRY(print_list(&p, 0, s->base, err));
        p.measuring = false;
        size_t columns = terminal_size(stdout).columns, brackets = 2 * (size_t)s->ndim;
        size_t abridged_line = brackets + 2 * VALUES_EDGE * (p.width + 2) + strlen("...");
        if (style == VALUES_ALIGNED || abridged_line > columns)
            p.per_line = max_u64((columns - min_u64(brackets, columns)) / (p.width + 2), 1);
    }
    return print_list(&p, 0, s->base, err);
}

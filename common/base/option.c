#include "base/option.h"

#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SPACES " \t\r\n"

typedef struct unit {
    const char *suffix;
    double factor;
} unit;

static bool parse_scaled(const char *text, const unit *units, size_t count, uint64_t *out)
{
    char *end;
    double number = text_to_real(text, &end);
    if (end == text)
        return false;
    end += strspn(end, " ");
    for (size_t i = 0; i < count; i++) {
        double value = number * units[i].factor;
        if (strcasecmp(end, units[i].suffix) == 0 && value >= 0 && value < 0x1p63) {
            *out = (uint64_t)(value * 2 + 1) / 2;
            return true;
        }
    }
    return false;
}

bool option_parse_size(const char *text, uint64_t *bytes)
{
    static const unit units[] = {
        {"", 1},         {"B", 1},       {"K", 0x1p10},   {"KB", 0x1p10},  {"KiB", 0x1p10},
        {"M", 0x1p20},   {"MB", 0x1p20}, {"MiB", 0x1p20}, {"G", 0x1p30},   {"GB", 0x1p30},
        {"GiB", 0x1p30}, {"T", 0x1p40},  {"TB", 0x1p40},  {"TiB", 0x1p40},
    };
    return parse_scaled(text, units, COUNT_OF(units), bytes);
}

bool option_parse_time(const char *text, uint64_t *us)
{
    static const unit units[] = {{"", 1e6}, {"ms", 1e3}, {"s", 1e6}, {"m", 60e6}, {"h", 3600e6}};
    return parse_scaled(text, units, COUNT_OF(units), us);
}

static bool parse_bool(const char *text, bool *out)
{
    static const char *const words[] = {"false", "true", "off", "on", "no", "yes", "0", "1"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *out = i % 2;
            return true;
        }
    }
    return false;
}

static bool parse_int(const char *text, int64_t *out)
{
    char *end;
    errno = 0;
    *out = strtoll(text, &end, 10);
    return end != text && *end == '\0' && errno == 0;
}

static bool parse_real(const char *text, double *out)
{
    char *end;
    *out = text_to_real(text, &end);
    return end != text && *end == '\0' && isfinite(*out);
}

static bool parse_shape(const char *text, shape *out)
{
    *out = (shape){0};
    if (strcmp(text, "scalar") == 0)
        return true;
    for (char *end;; text = end + 1) {
        if (*text < '0' || *text > '9' || out->ndim == GKV_MAX_DIMS)
            return false;
        errno = 0;
        out->dims[out->ndim++] = strtoull(text, &end, 10);
        if (errno != 0 || (*end != 'x' && *end != ','))
            return errno == 0 && *end == '\0';
    }
}

static gkv_status parse_choice(const option *row, const char *text, int *out, fault *err)
{
    char all[256] = "";
    int nearest = 0;
    for (int i = 0; row->choice(i); i++) {
        if (strcasecmp(text, row->choice(i)) == 0) {
            *out = i;
            return GKV_OK;
        }
    }
    for (int i = 0; row->choice(i); i++) {
        text_append(all, sizeof all, "%s%s", i ? ", " : "", row->choice(i));
        if (text_distance(text, row->choice(i)) < text_distance(text, row->choice(nearest)))
            nearest = i;
    }
    return fault_set(err, GKV_E_INVALID, "%s=%s: did you mean '%s'? The choices are %s", row->name,
                     text, row->choice(nearest), all);
}

static gkv_status parse_text(const char *text, char **out, fault *err)
{
    char *copy = *text ? strdup(text) : NULL;
    if (*text && !copy)
        return fault_no_memory(err);
    free(*out);
    *out = copy;
    return GKV_OK;
}

static gkv_status check_range(const option *row, const char *text, double value, fault *err)
{
    if ((row->min == 0 && row->max == 0) || (value >= row->min && value <= row->max))
        return GKV_OK;
    const char *suffix = row->type == OPTION_TIME ? "s" : "";
    if (isinf(row->max))
        return fault_set(err, GKV_E_INVALID, "%s=%s: must be at least %s%s", row->name, text,
                         text_real(row->min).text, suffix);
    return fault_set(err, GKV_E_INVALID, "%s=%s: must be from %s%s to %s%s", row->name, text,
                     text_real(row->min).text, suffix, text_real(row->max).text, suffix);
}

static gkv_status parse_value(const option *row, void *target, const char *text, fault *err)
{
    void *field = (char *)target + row->offset;
    const char *expected = "";
    bool on;
    switch (row->type) {
    case OPTION_BOOL:
        if (parse_bool(text, field))
            return GKV_OK;
        expected = "true or false";
        break;
    case OPTION_SWITCH:
        if (parse_bool(text, &on)) {
            *(double *)field = on;
            return GKV_OK;
        }
        expected = "true or false";
        break;
    case OPTION_INT:
        if (parse_int(text, field))
            return check_range(row, text, (double)*(int64_t *)field, err);
        expected = "a whole number";
        break;
    case OPTION_REAL:
        if (parse_real(text, field))
            return check_range(row, text, *(double *)field, err);
        expected = "a finite number, such as 0.5 or 1e-3";
        break;
    case OPTION_SIZE:
        if (option_parse_size(text, field))
            return check_range(row, text, (double)*(uint64_t *)field, err);
        expected = "a size, such as 512M or 16G";
        break;
    case OPTION_TIME:
        if (option_parse_time(text, field))
            return check_range(row, text, (double)*(uint64_t *)field / 1e6, err);
        expected = "a time, such as 500ms, 10s or 5m";
        break;
    case OPTION_SHAPE:
        if (parse_shape(text, field))
            return GKV_OK;
        expected = "up to 16 sizes, such as 784x10, or 'scalar'";
        break;
    case OPTION_CHOICE:
        return parse_choice(row, text, field, err);
    case OPTION_TEXT:
        return parse_text(text, field, err);
    }
    return fault_set(err, GKV_E_INVALID, "%s=%s: expected %s", row->name, text, expected);
}

gkv_status option_set_defaults(option_set *set, fault *err)
{
    for (size_t i = 0; i < set->count; i++)
        if (set->rows[i].fallback)
            TRY(parse_value(&set->rows[i], set->target, set->rows[i].fallback, err));
    return GKV_OK;
}

void option_set_fini(option_set *set)
{
    for (size_t i = 0; i < set->count; i++) {
        if (set->rows[i].type == OPTION_TEXT) {
            char **field = (char **)((char *)set->target + set->rows[i].offset);
            free(*field);
            *field = NULL;
        }
    }
}

static bool same_name(const char *name, const char *spelling)
{
    for (; *name; name++, spelling++)
        if (*name != (*spelling == '-' ? '_' : *spelling))
            return false;
    return *spelling == '\0';
}

bool option_given(const option_set *set, const char *name)
{
    for (size_t i = 0; i < set->count; i++)
        if (same_name(set->rows[i].name, name))
            return set->given >> i & 1;
    return false;
}

static const char *nearest_name(const option_set *sets, size_t set_count, const char *name)
{
    const char *nearest = sets[0].rows[0].name;
    for (const option_set *set = sets; set < sets + set_count; set++)
        for (size_t i = 0; i < set->count; i++)
            if (text_distance(name, set->rows[i].name) < text_distance(name, nearest))
                nearest = set->rows[i].name;
    return nearest;
}

gkv_status option_refuse_name(const char *name, const char *nearest, fault *err)
{
    if (text_distance(name, nearest) > strlen(name) * 2 / 3)
        return fault_set(err, GKV_E_INVALID, "unknown option '%s'", name);
    return fault_set(err, GKV_E_INVALID, "unknown option '%s': did you mean '%s'?", name, nearest);
}

gkv_status option_assign(option_set *sets, size_t set_count, const char *name, const char *value,
                         fault *err)
{
    for (option_set *set = sets; set < sets + set_count; set++) {
        for (size_t i = 0; i < set->count; i++) {
            if (same_name(set->rows[i].name, name)) {
                set->given |= (uint64_t)1 << i;
                return parse_value(&set->rows[i], set->target, value, err);
            }
        }
    }
    return option_refuse_name(name, nearest_name(sets, set_count, name), err);
}

/* Strips the quotes of the value at `at`, in place. Returns what follows it, or NULL if a quote is
 * left open. */
static char *unquote(char *at)
{
    char *out = at;
    char quote = *at == '"' || *at == '\'' ? *at++ : '\0';
    while (*at && (quote ? *at != quote : !strchr(SPACES, *at))) {
        if (quote == '"' && *at == '\\' && at[1])
            at++;
        *out++ = *at++;
    }
    if (quote && !*at)
        return NULL;
    at += *at != '\0';
    *out = '\0';
    return at;
}

static gkv_status parse_pairs(option_set *sets, size_t set_count, char *at, fault *err)
{
    while (at += strspn(at, SPACES), *at) {
        char *name = at, *equals = at + strcspn(at, "=" SPACES);
        bool has_value = *equals == '=';
        *equals = '\0';
        if (!has_value)
            return fault_set(err, GKV_E_INVALID, "option '%s' has no value: write name=value",
                             name);
        at = unquote(equals + 1);
        if (!at)
            return fault_set(err, GKV_E_INVALID, "option '%s' lacks its closing quote", name);
        TRY(option_assign(sets, set_count, name, equals + 1, err));
    }
    return GKV_OK;
}

gkv_status option_parse(option_set *sets, size_t set_count, const char *text, fault *err)
{
    if (!text || !*text)
        return GKV_OK;
    char *copy = strdup(text);
    if (!copy)
        return fault_no_memory(err);
    gkv_status status = parse_pairs(sets, set_count, copy, err);
    free(copy);
    return status;
}

gkv_status option_read_environment(option_set *set, const char *prefix, fault *err)
{
    for (size_t i = 0; i < set->count; i++) {
        char variable[96];
        snprintf(variable, sizeof variable, "%s%s", prefix, set->rows[i].name);
        for (char *c = variable; *c; c++)
            if (*c >= 'a' && *c <= 'z')
                *c = (char)(*c - 'a' + 'A');
        const char *value = getenv(variable);
        if (set->given >> i & 1 || !value || !*value)
            continue;
        if (option_assign(set, 1, set->rows[i].name, value, err) != GKV_OK)
            return fault_prefix(err, "%s", variable);
    }
    return GKV_OK;
}

void option_format(const option *row, const void *target, char *out, size_t out_bytes)
{
    const void *field = (const char *)target + row->offset;
    const shape *dims = field;
    *out = '\0';
    switch (row->type) {
    case OPTION_BOOL:
        text_copy(out, out_bytes, *(const bool *)field ? "true" : "false");
        break;
    case OPTION_SWITCH:
        text_copy(out, out_bytes, *(const double *)field != 0 ? "true" : "false");
        break;
    case OPTION_INT:
    case OPTION_SIZE:
        text_append(out, out_bytes, "%" PRId64, *(const int64_t *)field);
        break;
    case OPTION_REAL:
        text_copy(out, out_bytes, text_real(*(const double *)field).text);
        break;
    case OPTION_TIME:
        text_append(out, out_bytes, "%ss", text_real((double)*(const uint64_t *)field / 1e6).text);
        break;
    case OPTION_CHOICE:
        text_copy(out, out_bytes, row->choice(*(const int *)field));
        break;
    case OPTION_TEXT:
        text_copy(out, out_bytes, *(char *const *)field ? *(char *const *)field : "");
        break;
    case OPTION_SHAPE:
        text_copy(out, out_bytes, dims->ndim ? "" : "scalar");
        for (uint32_t i = 0; i < dims->ndim; i++)
            text_append(out, out_bytes, "%s%" PRIu64, i ? "x" : "", dims->dims[i]);
        break;
    }
}

static size_t field_bytes(const option *row)
{
    return row->type == OPTION_BOOL     ? sizeof(bool)
           : row->type == OPTION_CHOICE ? sizeof(int)
           : row->type == OPTION_SHAPE  ? sizeof(shape)
                                        : sizeof(uint64_t);
}

void option_copy(const option *row, void *to, const void *from)
{
    memcpy((char *)to + row->offset, (const char *)from + row->offset, field_bytes(row));
}

bool option_equal(const option *row, const void *a, const void *b)
{
    const void *left = (const char *)a + row->offset, *right = (const char *)b + row->offset;
    if (row->type != OPTION_SHAPE)
        return memcmp(left, right, field_bytes(row)) == 0;
    const shape *x = left, *y = right;
    return x->ndim == y->ndim && memcmp(x->dims, y->dims, x->ndim * sizeof *x->dims) == 0;
}

const char *auto_or_off_name(int id)
{
    static const char *const names[] = {"auto", "off"};
    return NAME_AT(names, id);
}

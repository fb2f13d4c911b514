#include "client/cli/output/spell.h"

#include "client/cli/support/must.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

long_text spell_shape(const shape *dims)
{
    long_text out;
    option_format(&(option){.type = OPTION_SHAPE}, dims, out.text, sizeof out.text);
    return out;
}

long_text spell_type(gkv_dtype dtype, const shape *dims)
{
    long_text out = {""};
    text_append(out.text, sizeof out.text, "%s[", gkv_dtype_name(dtype));
    for (uint32_t d = 0; d < dims->ndim; d++)
        text_append(out.text, sizeof out.text, "%s%" PRIu64, d ? "," : "", dims->dims[d]);
    text_append(out.text, sizeof out.text, "]");
    return out;
}

long_text spell_count(uint64_t count, const char *noun)
{
    long_text out;
    snprintf(out.text, sizeof out.text, "%" PRIu64 " %s%s", count, noun, count == 1 ? "" : "s");
    return out;
}

short_text spell_seconds(double seconds)
{
    short_text out;
    unsigned whole = (unsigned)fmin(seconds, UINT32_MAX);
    if (whole < 120)
        return text_duration((uint64_t)(seconds * 1e6));
    if (whole < 7200)
        snprintf(out.text, sizeof out.text, "%u min %u s", whole / 60, whole % 60);
    else
        snprintf(out.text, sizeof out.text, "%u h %u min", whole / 3600, whole / 60 % 60);
    return out;
}

json_t *json_of_text(const char *text)
{
    if (text_is_utf8(text))
        return must(json_string(text));
    size_t bytes = 4 * strlen(text) + 1;
    char *escaped = must(malloc(bytes));
    text_escape(escaped, bytes, text);
    json_t *value = must(json_string(escaped));
    free(escaped);
    return value;
}

json_t *json_of_text_or_null(const char *text)
{
    return *text ? json_of_text(text) : json_null();
}

json_t *json_of_count(uint64_t count)
{
    return must(json_integer((json_int_t)count));
}

json_t *json_of_real(double value)
{
    return isfinite(value) ? must(json_real(value)) : json_null();
}

json_t *json_of_shape(const shape *dims)
{
    json_t *list = must(json_array());
    for (uint32_t d = 0; d < dims->ndim; d++)
        json_array_append_new(list, json_of_count(dims->dims[d]));
    return list;
}

json_t *json_of_tensor(const char *name, const char *dtype, const shape *dims, uint64_t bytes,
                       const uint64_t *version)
{
    return must(json_pack("{s:o, s:o, s:o, s:o, s:o}", "name", json_of_text(name), "dtype",
                          json_of_text(dtype), "shape", json_of_shape(dims), "bytes",
                          json_of_count(bytes), "version",
                          version ? json_of_count(*version) : json_null()));
}

json_t *json_of_transfer(const char *job, const char *path, size_t keys, uint64_t bytes)
{
    return must(json_pack("{s:o, s:o, s:o, s:o}", "job", json_of_text(job), "file",
                          json_of_text(path), "keys", json_of_count(keys), "bytes",
                          json_of_count(bytes)));
}

static void print(json_t *value, size_t layout)
{
    json_dumpf(value, stdout, layout | JSON_ENSURE_ASCII);
    putchar('\n');
    json_decref(value);
}

void json_print(json_t *value)
{
    print(value, JSON_INDENT(2));
}

void json_print_line(json_t *value)
{
    print(value, JSON_COMPACT);
}

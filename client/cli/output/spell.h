/* How the commands spell things, in text and in JSON. */
#pragma once

#include "base/option.h"
#include "base/text.h"

#include <jansson.h>

typedef struct long_text {
    char text[OPTION_VALUE_BYTES];
} long_text;

long_text spell_shape(const shape *dims);                 /* "784x10", "scalar" */
long_text spell_type(gkv_dtype dtype, const shape *dims); /* "f32[784,10]" */
long_text spell_count(uint64_t count, const char *noun);  /* "1 key", "2 keys" */
short_text spell_seconds(double seconds);                 /* "250 ms", "12 min 5 s" */

/* These never return NULL. */
json_t *json_of_text(const char *text); /* escaped if it is not UTF-8, as a path may not be */
json_t *json_of_text_or_null(const char *text); /* null for "" */
json_t *json_of_count(uint64_t count);
json_t *json_of_real(double value); /* null unless it is finite */
json_t *json_of_shape(const shape *dims);

/* What describes a tensor in `ls`, `stat` and `get`. `version` is NULL for a tensor in a file. */
json_t *json_of_tensor(const char *name, const char *dtype, const shape *dims, uint64_t bytes,
                       const uint64_t *version);

/* What `export`, `import` and `put` did. */
json_t *json_of_transfer(const char *job, const char *path, size_t keys, uint64_t bytes);

/* Prints a value, in ASCII, and releases it. */
void json_print(json_t *value);
void json_print_line(json_t *value);

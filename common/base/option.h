/* `name=value` options, parsed into a struct by a table that also holds their defaults and help. */
#pragma once

#include "base/fault.h"

typedef struct shape {
    uint32_t ndim;
    uint64_t dims[GKV_MAX_DIMS];
} shape;

typedef enum option_type {
    OPTION_BOOL,   /* bool: true/false, on/off, yes/no, 1/0 */
    OPTION_SWITCH, /* the same as a double, 0 or 1 */
    OPTION_INT,    /* int64_t */
    OPTION_REAL,   /* double, finite */
    OPTION_SIZE,   /* uint64_t bytes: K, M, G and T are binary */
    OPTION_TIME,   /* uint64_t microseconds: ms, s, m or h; a bare number is seconds */
    OPTION_CHOICE, /* int: an index of `choice` */
    OPTION_TEXT,   /* char *, owned; NULL when unset or empty */
    OPTION_SHAPE,  /* shape: 784x10, or "scalar" */
} option_type;

typedef struct option {
    const char *name;
    option_type type;
    size_t offset;
    const char *fallback; /* NULL leaves the field as it is */
    const char *help;
    double min, max; /* of a number, in bytes or seconds; no bounds when both are 0 */
    const char *(*choice)(int index); /* NULL past the last */
} option;

/* A table bound to the struct that it fills. */
typedef struct option_set {
    const option *rows; /* at most 64 */
    size_t count;
    void *target;
    uint64_t given; /* bit i: row i was set explicitly */
} option_set;

gkv_status option_set_defaults(option_set *set, fault *err);
void option_set_fini(option_set *set); /* frees the texts */

bool option_given(const option_set *set, const char *name);

/* Sets one option, in whichever of the sets has it. In a name, '-' is the same as '_'. An unknown
 * name or choice gets the nearest valid one suggested. */
gkv_status option_assign(option_set *sets, size_t set_count, const char *name, const char *value,
                         fault *err);

/* The error for an unknown name. It suggests `nearest` only if that resembles it. */
gkv_status option_refuse_name(const char *name, const char *nearest, fault *err);

/* Sets each `name=value` of a text, quoted as gkv_open() describes. NULL is an empty text. */
gkv_status option_parse(option_set *sets, size_t set_count, const char *text, fault *err);

/* Sets the options that are not yet given from variables such as GRADKV_NAME. Empty ones are unset.
 */
gkv_status option_read_environment(option_set *set, const char *prefix, fault *err);

/* Spells a row's value so that it parses back the same. Texts are not quoted. */
void option_format(const option *row, const void *target, char *out, size_t out_bytes);

/* Copy and compare one row's value between two targets. Not for texts. */
void option_copy(const option *row, void *to, const void *from);
bool option_equal(const option *row, const void *a, const void *b);

#define OPTION_VALUE_BYTES 352 /* enough for any value but a text */

/* The parsers of sizes and times alone, for command lines. */
bool option_parse_size(const char *text, uint64_t *bytes);
bool option_parse_time(const char *text, uint64_t *us);

/* The choice of a feature that is used wherever it can be. */
typedef enum auto_or_off { CHOICE_AUTO, CHOICE_OFF } auto_or_off;
const char *auto_or_off_name(int id);

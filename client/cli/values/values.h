/* Printing a tensor's values as nested lists. */
#pragma once

#include "client/cli/formats/tensor_file.h"
#include "client/cli/values/slice.h"

#define VALUES_EDGE 3 /* an abridged dimension shows this many at each end */

typedef enum values_style {
    VALUES_JSON,     /* one line; "NaN", "Infinity" and "-Infinity" are strings */
    VALUES_PLAIN,    /* a line for each innermost list */
    VALUES_ALIGNED,  /* the same in columns, wrapped to the terminal, with fewer digits */
    VALUES_ABRIDGED, /* the same, with "..." for the middle of long dimensions */
} values_style;

/* Prints to standard output, with no line break at the end. */
gkv_status values_print(const tensor_file *file, const tensor *t, const slice *s,
                        values_style style, fault *err);

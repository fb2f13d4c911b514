/* The statistics that `stat` shows. */
#pragma once

#include "client/cli/formats/tensor_file.h"

#include <jansson.h>

#define FIELD "  %-11s" /* starts a line with its label */

/* Reads a loaded tensor, twice. */
gkv_status statistics_compute(const tensor_file *file, const tensor *t, gkv_summary *out,
                              fault *err);

void statistics_print(const gkv_summary *s, uint64_t len);
void statistics_add_json(json_t *object, const gkv_summary *s);

/* The files beside a model's weights, such as its configuration and its tokenizer's. */
#pragma once

#include <stdbool.h>

#define MODEL_MAX_FILES 256
#define MODEL_MAX_FILE_BYTES (256 << 20)

/* Whether `publish` takes a file of that name along. */
bool model_file_travels(const char *name);

/* Whether `follow` writes a published file of that name: one directly in the folder, not hidden,
 * that no loader would take for weights. */
bool model_file_is_allowed(const char *name);

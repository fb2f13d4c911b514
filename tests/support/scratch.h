/* Memory, text and files that last until the test ends. */
#pragma once

#include "base/util.h"

void *scratch_alloc(size_t bytes);  /* zeroed */
void *scratch_shared(size_t bytes); /* zeroed, and shared with children forked afterwards */
char *scratch_text(const char *format, ...) PRINTF_LIKE(1, 2);
char *scratch_repeat(const char *text, size_t times);

/* The test's own temporary directory, which its ranks share, and a path in it. */
const char *scratch_dir(void);
const char *scratch_path(const char *name);

/* Writes a file of mode 0600 in that directory, and returns its path. */
const char *scratch_write(const char *name, const char *text);

/* Reads any file and appends a NUL. `len_bytes` may be NULL. */
char *scratch_read(const char *path, size_t *len_bytes);

/* For the runner, which holds all tests' directories, so that even a crash leaves none behind. */
const char *scratch_root(void);
void scratch_root_create(void);
void scratch_root_remove(void);

/* Names of files. */
#pragma once

#include <stdbool.h>

/* The caller frees these two. */
char *path_in(const char *folder, const char *name);
char *path_folder(const char *path);

bool path_ends_with(const char *path, const char *ending); /* in any case */

/* These follow links. */
bool path_is_folder(const char *path);
bool path_is_file(const char *path);

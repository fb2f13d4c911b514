/* Names of files and folders. */
#pragma once

#include "base/fault.h"

/* The caller frees these two. */
char *path_in(const char *folder, const char *name);
char *path_folder(const char *path);

bool path_ends_with(const char *path, const char *ending); /* in any case */

/* These follow links. */
bool path_is_folder(const char *path);
bool path_is_file(const char *path);

gkv_status path_make_folders(const char *path, fault *err); /* like mkdir -p */

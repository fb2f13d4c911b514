/* A part of an open file, as a source for libzip. Through it libzip reads any number of members
 * from one descriptor, and writes an archive into a draft and not into a file of its own naming. */
#pragma once

#include "client/cli/formats/disk.h"
#include "client/cli/output/progress.h"

#include <zip.h>

/* Reads `len` bytes from `start` on, advancing `bar`, which may be NULL, or writes from there on.
 */
zip_source_t *zip_window_new(place start, uint64_t len, progress *bar);

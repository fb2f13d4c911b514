/* Fortran order to C order, from file to file, for arrays larger than memory. */
#pragma once

#include "base/option.h"
#include "client/cli/formats/disk.h"
#include "client/cli/output/progress.h"

#define TRANSPOSE_TILE_ELEMS (512 * KIB)

/* `dims` has no 0. Holds up to four times `tile_elems` elements in memory. */
gkv_status transpose(place from, place to, const shape *dims, size_t element_bytes,
                     uint64_t tile_elems, progress *bar, fault *err);

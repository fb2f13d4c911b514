/* Turning a version that has been fetched into a model's folder. */
#pragma once

#include "client/cli/publish/mirror.h"

#define NOTE_FILE ".note" /* in the folder of a version */

/* Of a note as text. Linux starts no program with a variable of 128 KiB. */
#define MOST_NOTE_BYTES 65536

typedef struct installed {
    size_t tensors, files;
    uint64_t bytes;
} installed;

/* Fails if the folder has weights of its user's, which loaders would take for the version's. */
gkv_status install_check(const mirror *m, fault *err);

/* Writes the version, and switches the mirror to it. After a failure the last one still shows. */
gkv_status install_version(mirror *m, gkv_follower *follower, const gkv_fetched *version,
                           installed *out, fault *err);

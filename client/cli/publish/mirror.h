/* A folder whose files all change in one step, beside others that belong to its user:
 *
 *     DIR/config.json            -> .gradkv-follow/current/config.json
 *     DIR/model.safetensors      -> .gradkv-follow/current/model.safetensors
 *     DIR/.gradkv-follow/current -> v12.5f3a9c
 *     DIR/.gradkv-follow/v12.5f3a9c/...
 *
 * Renaming `current` is that step. A link to a file that the version lacks leads nowhere, so links
 * are made before it and removed after it. Nothing else outside .gradkv-follow is ever touched. */
#pragma once

#include "base/fault.h"

typedef struct mirror {
    char *path;        /* absolute */
    char *current;     /* the link to the folder of the version that shows */
    char *staged;      /* the folder of the one that is being written, or NULL */
    int fd, hidden_fd; /* of DIR and of DIR/.gradkv-follow */
    int lock_fd;
} mirror;

/* Makes the folder if need be, and keeps other processes from it. Needs mirror_fini() either way.
 */
gkv_status mirror_init(mirror *m, const char *path, fault *err);
void mirror_fini(mirror *m);

/* Whether the folder has something of that name that the mirror has not put there. */
bool mirror_has_foreign(const mirror *m, const char *name);

/* Makes `staged`, empty. Only now does the version before the current one go, as a reader may have
 * been on its way into it. */
gkv_status mirror_begin(mirror *m, uint64_t version, fault *err);

/* Gives `staged` the current version's files of the names that `wanted` takes. */
gkv_status mirror_carry_over(mirror *m, bool (*wanted)(const char *name), fault *err);

/* Shows the files of `staged`, but for hidden ones and those whose name the user has taken. */
gkv_status mirror_switch(mirror *m, fault *err);

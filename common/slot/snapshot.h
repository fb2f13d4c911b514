/* A slot as it was at one instant.
 *
 * Taking one copies no values. It refers to the parts' pages, and the next round copies those that
 * are still referred to. Another thread may read it, but only the slot's may free it. */
#pragma once

#include "slot/slot.h"

#include <stdatomic.h>

typedef struct snapshot {
    seat seat;
    history history;
    uint64_t last_run;
    list parts;

    /* Of one that is being written: so many parts are on the disk, and so many have been let go. */
    _Atomic size_t written;
    size_t released;

    /* Of one that has been read back, or whose parts have been found in the files and left there.
     */
    map by_id;
    pool *pool; /* where its parts come from, until they are installed */
} snapshot;

/* These give NULL when out of memory. */
snapshot *snapshot_new(void);
snapshot *snapshot_take(const slot *s);
void snapshot_free(snapshot *c);

/* The memory that it may come to keep alive; and for one that is filed, what loading it takes. */
uint64_t snapshot_shared_bytes(const snapshot *c);
uint64_t snapshot_bytes_to_load(const snapshot *c);

/* Lets go of the parts that have been written, so that updates need not copy them. */
void snapshot_release_written(snapshot *c);

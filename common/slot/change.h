/* Changes: the only way in which what a slot stores can differ from one moment to the next.
 *
 * A change says all that it needs, so a second slot that is given the same ones in the same order
 * ends with the same bytes. */
#pragma once

#include "slot/dense.h"
#include "slot/history.h"
#include "slot/table.h"

typedef enum change_kind {
    CHANGE_HISTORY, /* of the job, and of no key */

    CHANGE_CREATE,  /* a part with no value, which is not ready */
    CHANGE_COMMIT,  /* it becomes ready */
    CHANGE_INSTALL, /* a ready part, from a checkpoint */
    CHANGE_DELETE,
    CHANGE_ADOPT, /* it takes other options */
    CHANGE_CONFIGURE,
    CHANGE_BOUND, /* a table is declared with another max_rows */

    CHANGE_SET,    /* one whole array */
    CHANGE_UPDATE, /* a range, by a reduced gradient */
    CHANGE_UPDATE_ROWS,
    CHANGE_SET_ROWS,
    CHANGE_DELETE_ROWS,
    CHANGE_EVICT, /* some of the rows that are beyond max_rows, or have expired */

    CHANGE_COUNT, /* adds to its version and steps */
    CHANGE_TAG,
    CHANGE_TEAR, /* a write will not be finished */
    CHANGE_MEND, /* it is whole again, at this version and these steps */

    CHANGE_KIND_COUNT,
} change_kind;

typedef struct change {
    change_kind kind;
    uint64_t key;
    union {
        const history *history;
        const definition *definition;
        stored *installed; /* the slot takes it, unless the change fails */
        const key_spec *spec;
        const hyper_change *hyper;
        struct {
            gkv_array which;
            array *values; /* the slot takes its pages */
            uint64_t batch;
        } set;
        update *update;
        row_batch *rows;
        int64_t max_rows;
        eviction eviction;
        tear tear;
        struct {
            uint64_t version, steps;
        } counts;
        uint64_t batch;
    };
} change;

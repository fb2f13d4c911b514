/* Putting one seat's snapshot together, from files that any number of lanes have written. */
#pragma once

#include "slot/snapshot.h"
#include "store/blocks.h"
#include "wire/hello.h"

/* A block that has some of a part: these elements of the key, or these of the seat's rows. */
typedef struct extent {
    uint64_t first;
    uint32_t len, file;
    block_place place;
} extent;

/* A part that is being put together. */
typedef struct draft {
    list link;
    stored *part;
    uint64_t filled[ARRAY_COUNT];         /* elements that have been read */
    uint32_t earlier_rows[ROW_SET_COUNT]; /* that came from files before the present one */
    uint64_t described;                   /* by all lanes' files: elements, or of a table parts */
    struct draft *namesake;               /* a key and the remnant of its forerunner */

    /* For a view. A table's extents are those of its stored rows, and stand for its value. */
    writer extents[ARRAY_COUNT];
    gkv_dtype dtype;
    uint32_t row_width;
    size_t last_hit; /* the extent where the last search for rows ended */
} draft;

typedef enum assembly_mode {
    ASSEMBLE_CONTENTS,
    ASSEMBLE_FILED, /* checks the contents, and leaves them in the files */
    ASSEMBLE_INDEX, /* and notes where they are */
} assembly_mode;

typedef struct assembly {
    assembly_mode mode;
    uint32_t file;            /* the writer's lane, of the one that is being read */
    FILE *streams[MAX_LANES]; /* for an index: those that it refers to */
    bool refers;              /* to the present one */
    snapshot *result;
    list drafts;
    map by_id;
} assembly;

/* Takes `from`, if that is not NULL, for the result's pool. */
gkv_status assembly_init(assembly *a, assembly_mode mode, const seat *at, pool *from, fault *err);
void assembly_fini(assembly *a); /* also after a failure; frees the result unless it is taken */

/* Takes in what one file says of a part. Gives its draft, or NULL if the seat has none of it. */
gkv_status assembly_describe(assembly *a, definition *d, draft **out, fault *err);

/* Whether some of these elements of the whole key are the draft's; and takes those that are. */
bool draft_overlaps(const draft *d, uint64_t first, uint64_t len);
bool draft_fill(assembly *a, draft *d, gkv_array which, uint64_t first, size_t len,
                const uint8_t *values);

/* Notes that a block has so much of it. False when out of memory. */
bool draft_note(assembly *a, draft *d, gkv_array which, uint64_t first, size_t len,
                block_place place);

/* Adds a row, which is the newest of its file so far. */
gkv_status draft_add_row(const assembly *a, draft *d, row_set set, uint64_t id, const void *values,
                         fault *err);

/* Completes the result, without the keys that were half made or half deleted when the lanes of
 * `writers` wrote their files. Fails if a part lacks some of its values. */
gkv_status assembly_finish(assembly *a, const seat *writers, fault *err);

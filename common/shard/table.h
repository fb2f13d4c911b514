/* A table's rows on one shard.
 *
 * Its part has no elements, and gives it what every key has: a name, a version, rounds and waiters.
 * The frames of an operation are held until the last has come, and then take effect at one instant.
 */
#pragma once

#include "shard/round.h"
#include "slot/rowmap.h"

typedef struct table {
    part *part;
    size_t dim;
    uint32_t state_at[OPTIMIZER_MAX_STATES]; /* within a row, after its weights; 0 if unused */
    rowmap stored;
    rowmap candidates; /* under admit_after: ids, each with how often it has been pushed */
    uint64_t reserved_bytes;
    uint64_t counted_rows; /* in the job's statistics */
} table;

/* table.c */
table *table_new(part *p); /* NULL when out of memory */
void table_free(table *t); /* accepts NULL */

/* Makes a table's maps. A stored row has its weights, and then each state of its optimizer. */
void table_init_rows(const key_spec *spec, rowmap *stored, rowmap *candidates);

/* Takes over the rows of a checkpoint, for a table that has none. */
gkv_status table_install(table *t, rowmap *stored, rowmap *candidates, fault *err);

/* One of the rows' arrays, as stored or else as it would begin. A rowwise state is repeated. */
void table_read(const table *t, gkv_array which, const uint64_t *ids, size_t count, float *out);

/* A change begins by making room, which is all that the memory limit can refuse, and ends by
 * settling. In between only malloc() can fail, which leaves the part torn. */
gkv_status table_make_room(table *t, uint64_t rows, uint64_t candidates, fault *err);
gkv_status table_settle(table *t, bool succeeded, fault *err); /* evicts what is beyond max_rows */

/* Makes room for writing these ids. An id that is there twice counts twice. */
gkv_status table_make_room_for(table *t, const uint64_t *ids, size_t count, bool pushed,
                               fault *err);

/* Gives the row to write. A new one has its initial optimizer state, and weights that are unset. */
float *table_write(table *t, uint64_t id, bool *is_new);

/* Sets one of a row's arrays. A state is set only in a row that is stored. */
bool table_set(table *t, gkv_array which, uint64_t id, const float *values);

/* Counts a push of the id, and says whether it may have a row. */
bool table_admit(table *t, uint64_t id, bool *admitted);

bool table_remove(table *t, uint64_t id);
void table_initial_row(const table *t, uint64_t id, float *out);

/* parcel.c */
typedef struct row_frame {
    struct row_frame *next;
    const uint64_t *ids;
    size_t count;
    slice payload, values;
    uint64_t reserved_bytes;
} row_frame;

gkv_status row_frames_add(row_frames *all, const part *p, message *m, fault *err);
void row_frames_drop(row_frames *all, job *j);

/* Copies all their ids, and returns where the next would go. */
uint64_t *row_frames_copy_ids(const row_frames *all, uint64_t *out);

/* table_update.c: applies the finished shares among these as one update, and drops their rows. */
gkv_status table_update(part *p, contribution *contributions, size_t count, uint64_t step,
                        bool *overflowed, fault *err);

/* table_access.c */
gkv_status handle_rows(message *m, fault *err); /* a pull, set or delete */
gkv_status handle_scan(message *m, fault *err);
void table_answer_pull(const waiter *w, frame header);

/* Shows the weights of the rows that begin at these elements, as if the cells were one array. */
void table_visit(const table *t, uint64_t at, uint64_t len,
                 void (*visit)(void *arg, const void *values, size_t len), void *arg);

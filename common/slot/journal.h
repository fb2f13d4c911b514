/* Which of a table's rows have changed since a version.
 *
 * A table has one only once somebody has asked, and loses it when memory is short. It is no part of
 * what is stored: without it, every row counts as changed. */
#pragma once

#include "base/budget.h"
#include "slot/rowmap.h"
#include "slot/stamps.h"

/* What all the journals of a slot take. For its budget they are a cache. */
typedef struct journal_memory {
    budget *budget;
    uint64_t bytes;
} journal_memory;

typedef struct journal {
    uint64_t id;        /* that no other journal in its place has had */
    uint64_t origin;    /* the version at which it began. A stamp is a version less this. */
    uint64_t forgotten; /* the version of the last removal that it has let go of, or 0 */
    uint64_t events;    /* counts the writes and removals */
    stamps written;     /* by the table's cell: of the last write */
    rowmap removed_ids;
    stamps removed; /* by their cell: of the last removal */
    journal_memory *memory;
    uint64_t bytes;
} journal;

/* For a table that has so many cells. NULL if there is no room. */
journal *journal_new(journal_memory *memory, uint64_t id, uint64_t version, uint32_t cells);
void journal_free(journal *j); /* accepts NULL */

/* Each notes what that version brings. If it fails, the journal is of no more use. The table's
 * count of `rows` limits how many removals are kept. */
bool journal_write(journal *j, uint32_t cell, uint64_t version);
bool journal_remove(journal *j, uint64_t id, uint64_t version, uint64_t rows);

/* What came after that version has a stamp above this. */
static inline uint64_t journal_stamp_of(const journal *j, uint64_t version)
{
    return version - min_u64(version, j->origin);
}

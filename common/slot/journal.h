/* Which of a table's rows have changed since a version.
 *
 * A table has one only once somebody has asked, and loses it when memory is short. It is no part of
 * what is stored: without it, every row counts as changed. */
#pragma once

#include "slot/rowmap.h"

typedef struct journal {
    uint64_t origin;  /* the version at which it began. A stamp is a version less this. */
    uint64_t floor;   /* it knows all that has happened since this version */
    uint32_t *stamps; /* by cell: of the last write */
    size_t capacity;
    rowmap removed; /* ids, each with the stamp of its last removal */
} journal;

journal *journal_new(uint64_t version, uint32_t cells); /* NULL when out of memory */
void journal_free(journal *j);                          /* accepts NULL */

/* With room for so many cells. 0 for NULL. */
uint64_t journal_bytes(const journal *j, uint64_t cells);

/* Each notes what that version brings. If it fails, the journal is of no more use. The table's
 * count of `rows` limits how many removals are kept. */
bool journal_write(journal *j, uint32_t cell, uint64_t version);
bool journal_remove(journal *j, uint64_t id, uint64_t version, uint64_t rows);

/* These are for versions from `floor` on. */
static inline bool journal_written_since(const journal *j, uint32_t cell, uint64_t version)
{
    return cell < j->capacity && j->origin + j->stamps[cell] > version;
}

/* The cell is one of `removed`, or NO_CELL. */
bool journal_removed_since(const journal *j, uint32_t cell, uint64_t version);

#include "slot/journal.h"

#include <stdlib.h>

/* A reader that has missed more removals gets the whole table, which then costs about as much. */
enum { LEAST_REMOVALS = 4096, ROWS_PER_REMOVAL = 4 };

/* Makes room for so many of the table's cells, and for `more` removed ids. */
static bool make_room(journal *j, uint64_t cells, uint64_t more)
{
    uint64_t removals = j->removed_ids.rows.count + more;
    uint64_t bytes = sizeof *j + stamps_bytes(&j->written, cells) +
                     rowmap_bytes(&j->removed_ids, more) + stamps_bytes(&j->removed, removals);
    if (bytes > j->bytes) {
        if (!budget_cache(j->memory->budget, bytes - j->bytes))
            return false;
        j->memory->bytes += bytes - j->bytes;
        j->bytes = bytes;
    }
    return stamps_reserve(&j->written, cells) && stamps_reserve(&j->removed, removals);
}

journal *journal_new(journal_memory *memory, uint64_t id, uint64_t version, uint32_t cells)
{
    journal *j = malloc(sizeof *j);
    if (!j)
        return NULL;
    *j = (journal){id, version, .memory = memory};
    rowmap_init(&j->removed_ids, 0, true);
    if (make_room(j, cells, 0))
        return j;
    journal_free(j);
    return NULL;
}

void journal_free(journal *j)
{
    if (!j)
        return;
    budget_uncache(j->memory->budget, j->bytes);
    j->memory->bytes -= j->bytes;
    stamps_fini(&j->written);
    stamps_fini(&j->removed);
    rowmap_fini(&j->removed_ids);
    free(j);
}

static bool note(journal *j, stamps *s, uint32_t cell, uint64_t version)
{
    j->events++;
    stamps_set(s, cell, (uint32_t)(version - j->origin));
    return version - j->origin <= UINT32_MAX;
}

bool journal_write(journal *j, uint32_t cell, uint64_t version)
{
    return (cell < j->written.capacity || make_room(j, cell + 1ULL, 0)) &&
           note(j, &j->written, cell, version);
}

/* The new id takes the cell of the one that it displaces, so no cell is ever free. */
static bool add_removed_id(journal *j, uint64_t id, uint64_t rows)
{
    rowmap *m = &j->removed_ids;
    if (m->rows.count >= max_u64(LEAST_REMOVALS, rows / ROWS_PER_REMOVAL)) {
        j->forgotten = j->origin + stamps_get(&j->removed, m->rows.oldest);
        rowmap_remove(m, m->rows.oldest); /* which is never lent, so this cannot fail */
    } else if (!make_room(j, 0, 1)) {
        return false;
    }
    return rowmap_add(m, id) != NULL;
}

bool journal_remove(journal *j, uint64_t id, uint64_t version, uint64_t rows)
{
    rowmap *m = &j->removed_ids;
    uint32_t cell = rowmap_find(m, id);
    bool ok = cell == NO_CELL ? add_removed_id(j, id, rows) : rowmap_update(m, cell) != NULL;
    return ok && note(j, &j->removed, m->rows.newest, version);
}

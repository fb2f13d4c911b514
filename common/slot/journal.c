#include "slot/journal.h"

#include <stdlib.h>
#include <string.h>

/* A reader that has missed more removals gets the whole table, which then costs about as much. */
enum { LEAST_REMOVALS = 4096, ROWS_PER_REMOVAL = 4 };

static size_t capacity_for(uint64_t cells)
{
    return cells + cells / 8 + 1;
}

journal *journal_new(uint64_t version, uint32_t cells)
{
    journal *j = malloc(sizeof *j);
    uint32_t *stamps = calloc(capacity_for(cells), sizeof *stamps);
    if (!j || !stamps) {
        free(j);
        free(stamps);
        return NULL;
    }
    *j = (journal){version, version, stamps, capacity_for(cells)};
    rowmap_init(&j->removed, 1, true);
    return j;
}

void journal_free(journal *j)
{
    if (!j)
        return;
    rowmap_fini(&j->removed);
    free(j->stamps);
    free(j);
}

uint64_t journal_bytes(const journal *j, uint64_t cells)
{
    return j ? capacity_for(cells) * sizeof *j->stamps + rowmap_bytes(&j->removed, 0) : 0;
}

bool journal_write(journal *j, uint32_t cell, uint64_t version)
{
    if (cell >= j->capacity) {
        size_t capacity = capacity_for(cell);
        uint32_t *stamps = realloc(j->stamps, capacity * sizeof *stamps);
        if (!stamps)
            return false;
        memset(stamps + j->capacity, 0, (capacity - j->capacity) * sizeof *stamps);
        j->stamps = stamps;
        j->capacity = capacity;
    }
    j->stamps[cell] = (uint32_t)(version - j->origin);
    return version - j->origin <= UINT32_MAX;
}

static uint64_t removed_in(const journal *j, uint32_t cell)
{
    uint32_t stamp;
    memcpy(&stamp, row_values(row_at(&j->removed.rows, cell)), sizeof stamp);
    return j->origin + stamp;
}

bool journal_remove(journal *j, uint64_t id, uint64_t version, uint64_t rows)
{
    rowmap *m = &j->removed;
    if (m->rows.count >= max_u64(LEAST_REMOVALS, rows / ROWS_PER_REMOVAL)) {
        j->floor = max_u64(j->floor, removed_in(j, m->rows.oldest));
        rowmap_remove(m, m->rows.oldest); /* which is never lent, so this cannot fail */
    }
    uint32_t cell = rowmap_find(m, id), stamp = (uint32_t)(version - j->origin);
    row *r = cell == NO_CELL ? rowmap_add(m, id) : rowmap_update(m, cell);
    if (r)
        memcpy(row_values(r), &stamp, sizeof stamp);
    return r && version - j->origin <= UINT32_MAX;
}

bool journal_removed_since(const journal *j, uint32_t cell, uint64_t version)
{
    return cell != NO_CELL && removed_in(j, cell) > version;
}

#include "shard/row_changes.h"

#include "shard/rows.h"
#include "wire/rows.h"

/* Of one page: the cells that it passes over, and those of them that it looks into. */
enum { PAGE_CELLS = 1 << 24, PAGE_LOOKS = 1 << 15 };

static journal_mark mark_of(const part *p)
{
    const journal *j = p->data->table->journal;
    return j ? (journal_mark){p->serial, p->data->version, j->id, j->forgotten, j->events}
             : (journal_mark){p->serial, p->data->version};
}

/* A written row may have been removed since, and a removed one written again. */
static bool still_holds(const table *t, bool removals, uint32_t cell)
{
    const rowmap *rows = &t->sets[ROWS_STORED];
    if (!removals)
        return !cell_is_free(&rows->rows, cell);
    return rowmap_find(rows, row_at(&t->journal->removed_ids.rows, cell)->id) == NO_CELL;
}

static void put_page(writer *body, const table *t, const frame *f)
{
    const journal *j = t->journal;
    bool removals = f->array == CHANGES_REMOVED;
    const row_slabs *s = removals ? &j->removed_ids.rows : &t->sets[ROWS_STORED].rows;
    size_t row_bytes = f->flags & FLAG_WANT && !removals ? t->dim * sizeof(float) : 0;
    uint64_t most = scan_page_rows(f, row_bytes), bound = journal_stamp_of(j, f->version);
    uint32_t cell = (uint32_t)min_u64(f->offset, s->cells), count = 0;
    uint32_t end = (uint32_t)min_u64((uint64_t)cell + PAGE_CELLS, s->cells);

    writer cells = {0};
    for (int looks = 0; looks < PAGE_LOOKS && count < most; looks++, cell++) {
        cell = stamps_find_above(removals ? &j->removed : &j->written, bound, cell, end);
        if (cell == end)
            break;
        if (still_holds(t, removals, cell)) {
            put_u32(&cells, cell);
            count++;
        }
    }
    put_scan_page(body, &(scan_page){s->count, s->cells, cell, count});
    for (reader r = reader_of(cells.data, cells.len); r.len > 0;)
        put_u64(body, row_at(s, get_u32(&r))->id);
    for (reader r = reader_of(cells.data, cells.len); r.len > 0;)
        put_bytes(body, row_values(row_at(s, get_u32(&r))), row_bytes);
    body->failed |= cells.failed;
    writer_fini(&cells);
}

gkv_status handle_changes(message *m, fault *err)
{
    const frame *f = m->frame;
    if (f->array > CHANGES_REMOVED)
        return fault_protocol(err, "changes of kind %u", f->array);
    part *p = rows_find_table(m, err);
    if (!p)
        return err->status;
    if (!p->data->filed.arrays)
        rows_keep_journal(p);
    writer body = {0};
    journal_mark mark = mark_of(p);
    put_journal_mark(&body, &mark);
    if (mark.journal)
        put_page(&body, p->data->table, f);
    peer_reply(m->from, f, &body);
    return GKV_OK;
}

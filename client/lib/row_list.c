#include "client/lib/row_list.h"

#include <stdlib.h>

void row_list_clear(row_list *l)
{
    writer_fini(&l->ids);
    writer_fini(&l->rows);
    *l = (row_list){l->row_bytes};
}

bool row_list_add(row_list *l, const void *ids, const void *rows, size_t count)
{
    put_bytes(&l->ids, ids, count * sizeof(uint64_t));
    put_bytes(&l->rows, rows, count * l->row_bytes);
    return !l->ids.failed && !l->rows.failed;
}

typedef struct placed_id {
    uint64_t id;
    size_t position;
} placed_id;

static int by_id(const void *left, const void *right)
{
    const placed_id *a = left, *b = right;
    if (a->id != b->id)
        return a->id < b->id ? -1 : 1;
    return a->position < b->position ? -1 : 1;
}

bool row_list_sort(row_list *l)
{
    size_t count = row_list_count(l);
    if (count == 0)
        return true;
    placed_id *order = malloc(count * sizeof *order);
    writer rows = {l->row_bytes ? malloc(l->rows.len) : NULL, 0, l->rows.len, .on_heap = true};
    if (!order || (l->row_bytes && !rows.data)) {
        free(order);
        writer_fini(&rows);
        return false;
    }
    for (size_t i = 0; i < count; i++)
        order[i] = (placed_id){row_list_ids(l)[i], i};
    qsort(order, count, sizeof *order, by_id);
    l->ids.len = 0;
    for (size_t i = 0; i < count; i++) {
        if (i + 1 < count && order[i + 1].id == order[i].id)
            continue;
        put_u64(&l->ids, order[i].id);
        if (l->row_bytes)
            put_bytes(&rows, l->rows.data + order[i].position * l->row_bytes, l->row_bytes);
    }
    free(order);
    writer_fini(&l->rows);
    l->rows = rows;
    return true;
}

void row_list_subtract(row_list *l, const row_list *other)
{
    uint64_t *ids = row_list_ids(l);
    const uint64_t *unwanted = row_list_ids(other);
    size_t kept = 0, at = 0, end = row_list_count(other);
    for (size_t i = 0; i < row_list_count(l); i++) {
        while (at < end && unwanted[at] < ids[i])
            at++;
        if (at == end || unwanted[at] != ids[i])
            ids[kept++] = ids[i];
    }
    l->ids.len = kept * sizeof *ids;
}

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
    size_t count = row_list_count(l), row_bytes = l->row_bytes, kept = 0;
    if (count == 0)
        return true;
    placed_id *order = malloc(count * sizeof *order);
    uint8_t *rows = row_bytes ? malloc(count * row_bytes) : NULL;
    if (!order || (row_bytes && !rows)) {
        free(order);
        free(rows);
        return false;
    }
    for (size_t i = 0; i < count; i++)
        order[i] = (placed_id){row_list_ids(l)[i], i};
    qsort(order, count, sizeof *order, by_id);
    for (size_t i = 0; i < count; i++) {
        if (i + 1 < count && order[i + 1].id == order[i].id)
            continue;
        if (rows)
            memcpy(rows + kept * row_bytes, l->rows.data + order[i].position * row_bytes,
                   row_bytes);
        row_list_ids(l)[kept++] = order[i].id;
    }
    free(order);
    writer_fini(&l->rows);
    l->ids.len = kept * sizeof(uint64_t);
    l->rows = (writer){rows, kept * row_bytes, count * row_bytes, .on_heap = true};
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

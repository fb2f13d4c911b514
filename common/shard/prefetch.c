#include "shard/prefetch.h"

#include "shard/round.h"

#include <assert.h>

static void prefetch_page(const array *a)
{
    if (a->pages)
        prefetch_start(a->pages[0], CACHE_LINE_BYTES + a->len * dtype_size(a->dtype));
}

void parts_prefetch(const job *j, const uint64_t *ids, size_t count)
{
    void *found[PREFETCH_GROUP];
    assert(count <= PREFETCH_GROUP);
    map_prefetch(&j->slot.by_id, ids, count);
    count = map_get_group(&j->parts, ids, count, found);
    for (size_t i = 0; i < count; i++)
        prefetch(found[i], offsetof(part, link));

    const part *parts[PREFETCH_GROUP];
    size_t defined = 0;
    for (size_t i = 0; i < count; i++) {
        const part *p = parts[defined] = found[i];
        assert(p);
        defined += p->data != NULL;
        prefetch(p->data, offsetof(stored, spec.shape));
        pool_prefetch(p->round, sizeof(open_round) + 2 * sizeof(contribution));
    }
    for (const part **p = parts; p < parts + defined; p++) {
        prefetch(&(*p)->data->collective, sizeof(collective));
        prefetch((*p)->data->arrays[GKV_ARRAY_VALUE].pages, 1);
        if ((*p)->round)
            pool_prefetch((*p)->round->sums.pages, 1);
    }
    for (const part **p = parts; p < parts + defined; p++) {
        prefetch_page(&(*p)->data->arrays[GKV_ARRAY_VALUE]);
        if ((*p)->round)
            prefetch_page(&(*p)->round->sums);
    }
}

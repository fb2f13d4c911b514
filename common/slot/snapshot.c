#include "slot/snapshot.h"

#include <stdlib.h>

snapshot *snapshot_new(void)
{
    snapshot *c = calloc(1, sizeof *c);
    if (c)
        list_init(&c->parts);
    return c;
}

snapshot *snapshot_take(const slot *s)
{
    snapshot *c = snapshot_new();
    if (!c)
        return NULL;
    c->seat = s->seat;
    c->history = s->history;
    LIST_EACH (stored, p, &s->parts, link) {
        if (!p->ready || !stored_lasts(p))
            continue;
        stored *share = stored_share(s->tools->pool, p);
        if (!share) {
            snapshot_free(c);
            return NULL;
        }
        list_append(&c->parts, &share->link);
    }
    return c;
}

void snapshot_free(snapshot *c)
{
    if (!c)
        return;
    LIST_EACH (stored, p, &c->parts, link)
        stored_free(p);
    map_fini(&c->by_id);
    pool_free(c->pool);
    free(c);
}

uint64_t snapshot_shared_bytes(const snapshot *c)
{
    uint64_t bytes = 0;
    LIST_EACH (stored, p, &c->parts, link)
        bytes += stored_shared_bytes(p);
    return bytes;
}

uint64_t snapshot_bytes_to_load(const snapshot *c)
{
    uint64_t bytes = 0;
    LIST_EACH (stored, p, &c->parts, link)
        bytes += stored_bytes_to_load(p);
    return bytes;
}

/* The writer has already stepped past a part that it counts, and never looks back. */
void snapshot_release_written(snapshot *c)
{
    for (; c->released < c->written; c->released++)
        stored_free(LIST_HEAD_OF(&c->parts, stored, link));
}

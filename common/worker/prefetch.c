#include "worker/prefetch.h"

#include "worker/key.h"
#include "worker/send.h"

#include <assert.h>

static void prefetch_key(const key *k)
{
    prefetch(k, offsetof(key, spec.shape));
}

void answers_prefetch(const worker *w, const uint64_t *ids, size_t count)
{
    void *keys[PREFETCH_GROUP];
    assert(count <= PREFETCH_GROUP);
    count = map_get_group(&w->keys, ids, count, keys);
    for (size_t i = 0; i < count; i++)
        prefetch_key(keys[i]);
    for (size_t i = 0; i < count; i++)
        prefetch(key_head(keys[i]), sizeof(op));
    for (size_t i = 0; i < count; i++) {
        const op *o = key_head(keys[i]);
        if (!o)
            continue;
        pool_prefetch(o->step.pieces, sizeof(piece));
        prefetch_start(o->values.target, o->args.out.len * dtype_size(o->args.out.dtype));
    }
}

void flows_prefetch(const worker_link *c)
{
    const heap_entry *next = c->sending.entries;
    size_t count = min_u64(c->sending.count, PREFETCH_GROUP), found = 0;
    for (size_t i = 0; i < count; i++)
        prefetch(next[i].item, sizeof(piece));

    const op *ops[PREFETCH_GROUP];
    for (size_t i = 0; i < count; i++) {
        const flow *l = next[i].item;
        if (l->ops != &piece_flow)
            continue;
        ops[found] = CONTAINER_OF(l, const piece, flow)->op;
        prefetch(ops[found++], sizeof(op));
    }
    for (size_t i = 0; i < found; i++) {
        prefetch_key(ops[i]->key);
        prefetch(ops[i]->args.key, 1);
        prefetch_start(ops[i]->source.data, ops[i]->source.len);
    }
}

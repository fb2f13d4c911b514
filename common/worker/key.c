#include "worker/key.h"

#include <stdlib.h>

key *key_obtain(worker *w, uint64_t id)
{
    key *k = map_get(&w->keys, id);
    if (k)
        return k;
    k = pool_alloc(w->tools.pool, sizeof *k);
    if (!k || !map_put(&w->keys, id, k)) {
        pool_release(k);
        return NULL;
    }
    k->id = id;
    list_init(&k->ops);
    list_init(&k->in_ready);
    list_append(&w->all_keys, &k->link);
    return k;
}

float *key_residual(key *k, uint64_t len)
{
    if (!k->residual || k->residual_len != len) {
        free(k->residual);
        k->residual = calloc(len + 1, sizeof *k->residual);
        k->residual_len = len;
    }
    return k->residual;
}

void key_forget(key *k)
{
    free(k->residual);
    free(k->base);
    k->residual = NULL;
    k->base = NULL;
    k->known = k->has_base = k->counts.pulled = false;
}

void key_free(worker *w, key *k)
{
    key_forget(k);
    map_remove(&w->keys, k->id);
    list_remove(&k->link);
    list_remove(&k->in_ready);
    pool_release(k);
}

void keys_free(worker *w)
{
    LIST_EACH (key, k, &w->all_keys, link)
        key_free(w, k);
    map_fini(&w->keys);
}

void key_nudge(worker *w, key *k)
{
    if (list_empty(&k->in_ready))
        list_append(&w->ready, &k->in_ready);
}

void op_step_aside(op *o)
{
    list_remove(&o->in_key);
    key_nudge(worker_of(o), o->key);
}

void op_requeue(op *o, bool last)
{
    op_step_aside(o);
    const op *head = key_head(o->key);
    list *queue = &o->key->ops;
    list_append(last || !head              ? queue
                : head->state != OP_QUEUED ? head->in_key.next
                                           : queue->next,
                &o->in_key);
    o->state = OP_QUEUED;
}

#include "worker/worker.h"

#include "worker/key.h"
#include "worker/link.h"
#include "worker/relay.h"
#include "worker/schedule.h"
#include "worker/stall.h"

#include <stdlib.h>
#include <string.h>

#define TRIM_PERIOD_US 20000000

worker *worker_new(const worker_config *config)
{
    worker *w = calloc(1, sizeof *w);
    if (!w)
        return NULL;
    w->config = *config;
    pacer_init(&w->network_pacer);
    pacer_init(&w->host_pacer);
    list_init(&w->all_keys);
    list_init(&w->ready);
    list_init(&w->requests);
    list_init(&w->in_flight);
    w->layout.first_shard = calloc(1, sizeof *w->layout.first_shard);
    if (scratch_init(&w->tools, config->kernels) && w->layout.first_shard)
        return w;
    worker_free(w);
    return NULL;
}

void worker_free(worker *w)
{
    if (!w)
        return;
    relay_free(w->relay);
    for (uint32_t i = 0; i < w->link_count; i++) {
        outbox_clear(&w->links[i]->out);
        free(w->links[i]);
    }
    free(w->spread.portions);
    keys_free(w);
    map_fini(&w->calls);
    scratch_fini(&w->tools);
    free(w->layout.first_shard);
    free(w->links);
    free(w->spans);
    free(w);
}

static bool grow(void *array, size_t count, size_t item_bytes)
{
    void *bigger = realloc(*(void **)array, count * item_bytes);
    if (bigger)
        *(void **)array = bigger;
    return bigger != NULL;
}

bool worker_add_link(worker *w, const link_config *config, endpoint *out)
{
    layout *l = &w->layout;
    uint32_t index = w->link_count;
    size_t label_bytes = strlen(config->label) + 1;
    worker_link *c = calloc(1, sizeof *c + label_bytes);
    if (!c || !grow(&w->links, index + 1, sizeof(worker_link *)) ||
        !grow(&w->spans, index + 1, sizeof *w->spans) ||
        !grow(&l->first_shard, l->servers + 2, sizeof *l->first_shard)) {
        free(c);
        return false;
    }
    c->worker = w;
    c->index = index;
    c->rank = config->role >= TO_RANK ? config->rank : RANK_ANY;
    c->machine = config->machine;
    c->sibling = config->role == TO_SIBLING;
    c->traits = config->traits;
    c->pacer = config->within_host ? &w->host_pacer : &w->network_pacer;
    c->out = (outbox){.tools = &w->tools, .wake = config->wake, .wake_arg = config->wake_arg};
    memcpy(c->label, config->label, label_bytes);
    w->links[w->link_count++] = c;
    w->shard_count += !c->sibling;
    c->pacer->links += !c->traits.unpaced;
    c->pacer->shares_servers |= config->is_mapped && !config->within_host;
    l->servers += config->role == TO_SLOT;
    if (config->role <= TO_SLOT)
        l->first_shard[l->servers] = index + 1;
    *out = (endpoint){&link_ops, c, c->label};
    return true;
}

uint32_t worker_link_count(const worker *w)
{
    return w->link_count;
}

const layout *worker_layout(const worker *w)
{
    return &w->layout;
}

pool *worker_pool(const worker *w)
{
    return w->tools.pool;
}

void worker_enter(worker *w, uint64_t run, uint32_t rank, uint32_t size)
{
    w->history = run;
    w->rank = rank;
    w->size = size;
    w->epoch = 0;
    w->era++;
}

void worker_spread(worker *w, portion *portions, uint32_t count, bool checkpoints)
{
    w->spread = (spread){true, w->shard_count - w->size, portions, count, checkpoints};
}

void worker_fail(worker *w, const fault *why, uint32_t flags)
{
    if (w->failure.status != GKV_OK)
        return;
    w->failure = *why;
    for (uint32_t i = 0; i < w->link_count; i++) {
        outbox_clear(&w->links[i]->out);
        heap_fini(&w->links[i]->sending);
    }
    w->config.failed(w->config.arg, &w->failure, flags);
    worker_settle(w);
}

const fault *worker_failure(const worker *w)
{
    return w->failure.status != GKV_OK ? &w->failure : NULL;
}

void worker_restate_failure(worker *w, const fault *why)
{
    w->failure = *why;
}

void worker_cancel_all(worker *w)
{
    LIST_EACH (request, r, &w->requests, link)
        r->cancelled = true;
}

bool worker_idle(const worker *w)
{
    return list_empty(&w->requests);
}

bool worker_in_rounds(const worker *w)
{
    LIST_EACH (request, r, &w->requests, link)
        for (const op *o = r->ops; o < r->ops + r->count; o++)
            if (o->state != OP_FINISHED && (op_pushes(o) || op_is_collective(o)))
                return true;
    return false;
}

void worker_tick(worker *w, uint64_t now_us)
{
    w->now_us = now_us;
    if (now_us - w->trimmed_us >= TRIM_PERIOD_US) {
        w->trimmed_us = now_us;
        pool_trim(w->tools.pool);
    }
    stalls_tick(w);
}

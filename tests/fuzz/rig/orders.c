#include "tests/fuzz/rig/orders.h"

#include "base/hash.h"

#include <stdlib.h>

void *lend(client *c, size_t bytes)
{
    loan *l = spare_alloc(sizeof *l);
    *l = (loan){.data = memset(spare_alloc(bytes), 0, bytes), .bytes = bytes};
    list_append(&c->tensors, &l->link);
    return l->data;
}

void loans_free(list *loans)
{
    for (loan *l; (l = LIST_POP(loans, loan, link));) {
        free(l->data);
        free(l);
    }
}

static void on_reported(request *core)
{
    order *o = CONTAINER_OF(core, order, core);
    REQUIRE(!o->reported);
    o->reported = true;
    if (o->outcome) {
        *o->outcome = (outcome){true, core->error.status};
        /* How many rows such a pull overwrites depends on the server's memory. */
        bool varies = core->count > 0 && core->ops[0].args.flags & GKV_CHANGED;
        LIST_EACH (loan, l, &o->loans, link)
            o->outcome->digest = varies ? 0 : hash_bytes(l->data, l->bytes, o->outcome->digest);
    }
    loans_free(&o->loans);
    list_append(&o->client->rig->completed, &o->link);
}

static void free_if_over(order *o)
{
    if (!o->released || !o->followed_up)
        return;
    o->client->rig->live_requests--;
    request_fini(&o->core);
    free(o);
}

static void on_released(request *core)
{
    order *o = CONTAINER_OF(core, order, core);
    REQUIRE(o->reported && !o->released);
    o->released = true;
    free_if_over(o);
}

void client_note_failure(client *c, const fault *why)
{
    rig_note_failure(c->rig, why);
    if (c->rig->gives_up && c->worker)
        worker_fail(c->worker, why, FLAG_EVERYONE);
}

bool clients_follow_up(rig *r)
{
    order *o = LIST_POP(&r->completed, order, link);
    if (!o)
        return false;
    if (o->core.error.status != GKV_OK)
        client_note_failure(o->client, &o->core.error);
    else if (o->then)
        o->then(o);
    o->followed_up = true;
    free_if_over(o);
    return true;
}

order *order_new(client *c)
{
    order *o = spare_alloc(sizeof *o);
    *o = (order){.client = c};
    list_init(&o->loans);
    return o;
}

void order_submit(order *o, gkv_status made, const fault *why)
{
    client *c = o->client;
    if (made != GKV_OK) {
        if (o->outcome)
            *o->outcome = (outcome){true, made};
        loans_free(&o->loans);
        free(o);
        client_note_failure(c, why);
        return;
    }
    o->core.reported = on_reported;
    o->core.released = on_released;
    c->rig->live_requests++;
    worker_submit(c->worker, &o->core, c->rig->now_us);
}

void call_shards(client *c, uint32_t count, call_maker *make, const step *s, void (*then)(order *o))
{
    order *o = order_new(c);
    o->then = then;
    fault err;
    gkv_status status = request_init_blank(&o->core, OP_CALL, count, &err);
    for (uint32_t i = 0; status == GKV_OK && i < count; i++) {
        o->core.ops[i].call.shard = i;
        make(c, i, s, &o->core.ops[i]);
    }
    order_submit(o, status, &err);
}

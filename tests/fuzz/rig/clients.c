/* How a rig's clients join and end, as client/lib does it, without its threads and sockets. */
#include "tests/fuzz/rig/orders.h"

static void give_up(client *c, const fault *why)
{
    rig_note_failure(c->rig, why);
    if (c->worker)
        worker_fail(c->worker, why, 0);
}

/* ---- Joining ---- */

static entry entry_for(const client *c, uint32_t index)
{
    uint32_t flags = c->join_flags;
    return (entry){
        c->job,
        c->place.run,
        c->place.rank,
        c->place.size,
        rig_seat(c->rig, index),
        .if_exists = flags & JOIN_REPLACE ? IF_EXISTS_REPLACE : IF_EXISTS_RESUME,
        .on_loss = flags & JOIN_CONTINUE ? ON_LOSS_CONTINUE : ON_LOSS_FAIL,
        .temporary = flags & JOIN_TEMPORARY,
        .deterministic = flags & JOIN_DETERMINISTIC,
        .regrouped = c->place.regrouped,
        .is_view = flags & JOIN_SCRATCH,
    };
}

static void make_entry(const client *c, uint32_t index, const step *s, op *call)
{
    (void)s;
    entry e = entry_for(c, index);
    call->call.frame.type = FRAME_ENTER;
    put_entry(&call->call.body, &e);
}

static void make_application(const client *c, uint32_t index, const step *s, op *call)
{
    (void)s;
    application form = {entry_for(c, index),
                        1,
                        1000000,
                        20000000,
                        "",
                        1,
                        {{c->join_flags & (JOIN_CONTINUE | JOIN_DETERMINISTIC), "the terms"}}};
    form.entry.run = 0;
    call->call.frame.type = FRAME_JOIN;
    call->call.one_way = index > 0;
    put_application(&call->call.body, &form);
}

static void make_description(const client *c, uint32_t index, const step *s, op *call)
{
    (void)index, (void)s;
    call->call.frame.type = FRAME_DESCRIBE;
    call->call.one_way = true;
    put_u32(&call->call.body, c->place.rank / 2 * 2);
    put_text(&call->call.body, "1 by a wire");
}

static bool use_relays(client *c, client *const *ranks, bool sums_first)
{
    static const uint64_t machines[CLIENTS] = {1, 1, 2, 2};
    uint64_t own = machines[c->place.rank];
    bool ok = true;
    for (uint32_t i = 0; i < c->place.size; i++)
        ok = ok && (machines[i] == own || !sums_first || wire_to_rank(c, ranks[i], TO_RANK));
    for (uint32_t i = 0; i < c->place.size; i++)
        ok = ok && (machines[i] != own || wire_to_rank(c, ranks[i], TO_SIBLING));
    topology hosts = {0};
    ok = ok && topology_init(&hosts, machines, c->place.size) &&
         worker_use_relays(c->worker, &hosts, own, sums_first);
    topology_fini(&hosts);
    return ok;
}

/* The last rank of a run to enter links them all. */
static void form_hosts(const client *last)
{
    rig *r = last->rig;
    client *ranks[CLIENTS] = {0};
    uint32_t size = last->place.size, found = 0;
    for (client *c = r->clients; c < r->clients + CLIENTS && size <= CLIENTS; c++) {
        if (c->entered && c->place.run == last->place.run && c->place.size == size &&
            c->place.rank < size && !worker_failure(c->worker)) {
            ranks[c->place.rank] = c;
            found |= 1U << c->place.rank;
        }
    }
    if (size > CLIENTS || found != (1U << size) - 1)
        return;
    bool ok = true;
    for (uint32_t i = 0; i < size; i++)
        ok = ok && use_relays(ranks[i], ranks, last->join_flags & JOIN_SUMS_FIRST);
    for (uint32_t i = 0; i < size; i++) {
        ranks[i]->entered = false;
        ranks[i]->seated = ok;
        if (ok)
            call_shards(ranks[i], rig_shards(r), make_description, NULL, NULL);
        else
            give_up(ranks[i], &(fault){GKV_E_MEMORY, "no memory for a relay"});
    }
}

static void on_entered(order *o)
{
    client *c = o->client;
    c->entered = c->join_flags & JOIN_HOSTED && c->place.run;
    c->seated = !c->entered;
    if (c->entered)
        form_hosts(c);
}

static void on_admitted(order *o)
{
    client *c = o->client;
    const writer *body = &o->core.ops[0].call.body;
    reader reply = reader_of(body->data, body->len);
    admission before = c->place;
    fault err;
    if (get_admission(&reply, &c->place, &err) != GKV_OK) {
        give_up(c, &err);
    } else if (c->join_flags & JOIN_RING && c->place.size != c->rig->servers) {
        give_up(c, &(fault){GKV_E_INVALID, "a ring needs a shard for each rank"});
    } else if (c->place.run == before.run) {
        c->seated = true;
    } else {
        worker_enter(c->worker, c->place.run, c->place.rank, c->place.size);
        call_shards(c, rig_shards(c->rig), make_entry, NULL, on_entered);
    }
}

static void on_failure(void *arg, const fault *why, uint32_t flags)
{
    client *c = arg;
    REQUIRE(!accepted(why->status, why));
    c->failing = true;
    c->farewell_flags = flags;
}

static void on_parting(void *arg, uint32_t link)
{
    ((client *)arg)->links[link]->parting = true;
}

void client_regroup(client *c)
{
    call_shards(c, 1, make_application, NULL, on_admitted);
}

void client_join(client *c, const char *job, uint32_t rank, uint32_t size, uint32_t flags)
{
    rig *r = c->rig;
    client_dismantle(c);
    bool observer = flags & JOIN_OBSERVE;
    c->job = job;
    c->join_flags = flags;
    c->worker = worker_new(&(worker_config){
        kernels_best(), &checking_log, 1000000, 20000000, .observer = observer,
        .deterministic = flags & JOIN_DETERMINISTIC, .survives_loss = flags & JOIN_CONTINUE,
        .ring = flags & JOIN_RING, .seed = r->now_us << 8 | (uint64_t)(c - r->clients) << 4 | 1,
        .failed = on_failure, .parted = on_parting, .arg = c});
    bool connected = c->worker;
    for (uint32_t i = 0; connected && i < rig_shards(r); i++)
        connected = wire_connect(c, i);
    c->place = (admission){0};
    if (!connected) {
        give_up(c, &(fault){GKV_E_MEMORY, "no memory for a connection"});
    } else if (observer) {
        call_shards(c, rig_shards(r), make_entry, NULL, on_entered);
    } else {
        c->place = (admission){.rank = flags & JOIN_ANY_RANK ? RANK_ANY : rank, .size = size};
        call_shards(c, r->servers, make_application, NULL, on_admitted);
    }
}

/* ---- Ending ---- */

void client_end(client *c, ending how)
{
    static const fault why = {GKV_E_ABORTED, "the client ends"};
    if (!c->worker)
        return;
    if (how == END_CANCEL)
        worker_cancel_all(c->worker);
    else if (how != END_DIE)
        worker_fail(c->worker, &why, how == END_ABORT ? FLAG_EVERYONE : 0);
    if (how == END_DIE)
        wires_close(c, &why, NULL);
}

void client_dismantle(client *c)
{
    c->join_flags &= ~(uint32_t)JOIN_HOSTED;
    c->entered = false;
    client_end(c, END_DIE);
    client_end(c, END_ABANDON);
    while (clients_follow_up(c->rig))
        continue;
    REQUIRE(!c->worker || worker_idle(c->worker));
    worker_free(c->worker);
    loans_free(&c->tensors);
    memset(c->wires + SHARDS, 0, CLIENTS * sizeof(wire));
    c->worker = NULL;
    c->seated = c->failing = false;
    c->batch_count = 0;
}

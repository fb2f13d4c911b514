#include "tests/fuzz/rig/rig.h"

#include <stdlib.h>

/* Far more than any script needs, so that reaching it means that two ends answer each other for
 * ever. */
#define MOST_TURNS 100000

void rig_note_failure(rig *r, const fault *why)
{
    REQUIRE(!accepted(why->status, why));
    if (r->first_failure.status == GKV_OK)
        r->first_failure = *why;
}

rig *rig_new(void)
{
    rig *r = memset(spare_alloc(sizeof *r), 0, sizeof *r);
    r->now_us = 1000000;
    for (uint32_t i = 0; i < SHARDS; i++)
        list_init(&r->disk_requests[i]);
    list_init(&r->completed);
    for (client *c = r->clients; c <= r->clients + CLIENTS; c++) {
        c->rig = r;
        list_init(&c->tensors);
    }
    servers_start(r, TWO_SERVERS);
    return r;
}

static void dismantle_clients(rig *r)
{
    for (client *c = r->clients; c <= r->clients + CLIENTS; c++)
        client_dismantle(c);
    REQUIRE(r->live_requests == 0);
}

void rig_free(rig *r)
{
    dismantle_clients(r);
    servers_stop(r, false);
    servers_remove_files(r);
    free(r->kept.payload);
    free(r);
}

static bool take_turn(client *c)
{
    rig *r = c->rig;
    bool moved = c->failing;
    if (c->failing)
        wires_close(c, worker_failure(c->worker), &c->farewell_flags);
    c->failing = false;
    for (uint32_t i = 0; i < WIRES; i++)
        for (direction to = TO_SHARD; to <= TO_WORKER; to++)
            moved |= wire_pass(r, c, i, to);
    return moved;
}

void rig_settle(rig *r)
{
    bool moved = true;
    for (int turn = 0; moved; turn++) {
        REQUIRE(turn < MOST_TURNS);
        moved = clients_follow_up(r);
        for (client *c = r->clients; c <= r->clients + CLIENTS; c++)
            moved |= take_turn(c);
        for (uint32_t i = 0; i < SHARDS && r->shards[i]; i++)
            moved |= shard_work(r->shards[i], r->now_us);
        moved = moved || servers_use_disk(r);
    }
}

static void wait_ms(rig *r, uint64_t ms)
{
    r->now_us += ms * 1000;
    for (uint32_t i = 0; i < SHARDS && r->shards[i]; i++)
        shard_tick(r->shards[i], r->now_us);
    for (client *c = r->clients; c <= r->clients + CLIENTS; c++)
        if (c->worker)
            worker_tick(c->worker, r->now_us);
}

static void act(client *c, uint32_t index, const step *s)
{
    verb v = s->verb % VERB_COUNT;
    uint32_t size = s->what % CLIENTS + 1U;
    if (v == DO_JOIN)
        client_join(c, s->flags & JOIN_OTHER_JOB ? JOB_NAME "2" : JOB_NAME, index % size, size,
                    s->flags);
    else if (v == DO_OP)
        client_operate(c, s);
    else if (v == DO_CALL)
        client_call(c, s);
    else if (v == DO_END)
        client_end(c, s->what % ENDING_COUNT);
    else
        c->wires[s->with % WIRES].stalled[s->what % 2] ^= true;
}

static void take_step(rig *r, const step *s)
{
    switch (s->verb % VERB_COUNT) {
    case DO_TAMPER:
        if (r->tampering_count < MOST_TAMPERINGS)
            r->tamperings[r->tampering_count++] = *s;
        return;
    case DO_WAIT:
        wait_ms(r, s->value % 60000);
        break;
    case DO_RESTART:
        dismantle_clients(r);
        servers_stop(r, true);
        servers_start(r, s->what % ARRANGEMENT_COUNT);
        break;
    default:
        for (uint32_t i = 0; i < CLIENTS; i++)
            if (s->who >> i & 1)
                act(&r->clients[i], i, s);
    }
    if (!(s->flags & AT_ONCE))
        rig_settle(r);
}

void rig_play(rig *r, const void *steps, size_t bytes)
{
    for (size_t i = 0; i < min_u64(bytes / sizeof(step), MOST_STEPS); i++) {
        if (r->gives_up && r->first_failure.status != GKV_OK)
            break;
        step s;
        memcpy(&s, (const uint8_t *)steps + i * sizeof s, sizeof s);
        take_step(r, &s);
    }
    rig_settle(r);
}

/* Whole conversations, with frames spoiled on their way to the shards and their rosters, or on
 * their way to the workers. */
#include "tests/fuzz/rig/rig.h"

/* Whatever other clients send, a job that they have no rights to must go on unharmed. */
static void run_against_shards(reader input)
{
    rig *r = rig_new();
    r->tampered = TO_SHARD;
    rig_play(r, input.data, input.len);

    client *bystander = &r->clients[CLIENTS];
    client_join(bystander, "bystander", 0, 1, 0);
    rig_settle(r);
    REQUIRE(bystander->seated);
    r->outcome_count = 0;
    client_operate(bystander, &(step){DO_OP, .what = GKV_INIT, .with = PLAIN, .value = 1});
    client_operate(bystander, &(step){DO_OP, .what = GKV_PUSHPULL, .with = PLAIN, .value = 1});
    r->outcomes[0].done = r->outcomes[1].done = false;
    rig_settle(r);
    /* Alone in its run, it gets back what it pushed, just as it did what it declared. */
    REQUIRE(r->outcomes[1].done && r->outcomes[1].status == GKV_OK);
    REQUIRE(r->outcomes[1].digest == r->outcomes[0].digest);
    rig_free(r);
}

static void run_against_workers(reader input)
{
    rig *r = rig_new();
    r->tampered = TO_WORKER;
    rig_play(r, input.data, input.len);
    rig_free(r);
}

static void seed(sow_fn *sow)
{
    for (const script *s = calm_scripts; s->name; s++)
        sow(s->steps, s->count * sizeof(step));
    for (const script *s = rough_scripts; s->name; s++)
        sow(s->steps, s->count * sizeof(step));
}

const fuzz_target fuzz_shard = {"shard", run_against_shards, seed, true};
const fuzz_target fuzz_worker = {"worker", run_against_workers, seed, true};

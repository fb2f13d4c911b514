/* Opening the job, and watching it from outside. */
#include "base/text.h"
#include "tests/sim/batch.h"
#include "tests/sim/os/disk.h"

#include <stdio.h>
#include <stdlib.h>

#define MOST_OBSERVATIONS 12

gkv_status actor_open(actor *a, const char *options, gkv **kv)
{
    const plan *p = &a->attempt->world->plan;
    char all[512] = "";
    text_append(all, sizeof all, "log=%s %s", sim_verbose ? "warn" : "off", options);
    if (p->rooted && a != &a->attempt->observer)
        text_append(all, sizeof all, " root=%s:1", a->attempt->actors[0].process.name);
    if (p->servers == 0 && p->durable)
        text_append(all, sizeof all, " data_dir=/");
    if (p->replicas && a != &a->attempt->observer)
        text_append(all, sizeof all, " replicas=%u slots=%u", p->replicas, p->slots);
    /* A slot that moves waits anew for the last run's ranks. */
    int connect_timeout_s = p->replicas ? 16 : 4;
    return play_open(kv, &a->process, p->first_servers, connect_timeout_s, all,
                     (gkv_hooks){.log = play_log});
}

void actor_kill(actor *a)
{
    char directory[32];
    snprintf(directory, sizeof directory, "/rank-%u", a->index);
    if (!a->process.killed && a->fiber && !fiber_ended(a->fiber))
        disk_lose_power(directory);
    process_kill(&a->process);
}

/* The last step of the key that some rank has seen through. */
static uint32_t last_acked(const attempt *t, uint32_t k)
{
    uint32_t most = t->parent_step < MAX_STEPS ? t->parent_step + 1 : 1;
    for (const actor *a = t->actors; a < t->actors + MAX_ACTORS; a++)
        most = (uint32_t)max_u64(most, a->acked[k]);
    return most - 1;
}

static gkv_status observe(actor *a, gkv *kv, uint32_t keys)
{
    const plan *p = &a->attempt->world->plan;
    gkv_op ops[MAX_KEYS] = {0};
    reading readings[MAX_KEYS];
    size_t count = 0;
    EACH_BIT (k, keys) {
        gkv_tensor out = tensor_new(&p->keys[k], &(pattern){0});
        ops[count] = (gkv_op){GKV_PULL, .key = p->keys[k].name, .out = out};
        op_suit_key(&ops[count], &p->keys[k]);
        readings[count++] = (reading){k, last_acked(a->attempt, k), out};
    }
    gkv_request *r;
    gkv_status status = gkv_execute(kv, ops, count, &r);
    for (size_t i = 0; status == GKV_OK && i < count; i++)
        readings[i].result = *gkv_request_result(r, i);
    if (status == GKV_OK && !process_self()->killed)
        judge_observation(a->attempt, readings, count);
    gkv_request_free(r);
    while (count > 0)
        free(readings[--count].tensor.data);
    return status;
}

/* Even a push that nobody waited for counts. */
void observe_outcome(actor *a, gkv *kv)
{
    attempt *t = a->attempt;
    const plan *p = &t->world->plan;
    for (actor *rank = t->actors; rank < t->actors + p->ranks; rank++)
        for (uint32_t k = 0; k < p->key_count; k++)
            rank->acked[k] = p->step_count;
    t->furthest_step = p->step_count - 1;
    EACH_BIT (k, plan_keys(p, KEY_EXACT)) {
        REQUIRE(observe(a, kv, 1U << k) == GKV_OK, "%s", gkv_error());
        census_note("judged", "a key after its ranks have closed");
    }
}

void *observer_main(void *arg)
{
    actor *a = arg;
    const plan *p = &a->attempt->world->plan;
    gkv *kv;
    gkv_status status = actor_open(a, "role=observer stall_warning=5s", &kv);
    for (int n = 0; n < MOST_OBSERVATIONS && (status == GKV_OK || status == GKV_E_NOT_FOUND); n++) {
        uint32_t keys = p->twins && one_in(&a->dice, 2) ? TWIN_KEYS : (uint32_t)roll(&a->dice);
        fiber_sleep(any_scale(&a->dice, 8, 8 * p->weather.latency_us));
        status = observe(a, kv, keys & plan_keys(p, KEY_EXACT));
    }
    REQUIRE(status == GKV_OK || status == GKV_E_NOT_FOUND || a->process.killed ||
                (status != GKV_E_PROTOCOL && attempt_is_harmed(a->attempt)),
            "%s", gkv_error());
    gkv_close(kv);
    return NULL;
}

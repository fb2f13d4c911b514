#include "client/lib/cluster/canvass.h"

#include "base/clock.h"
#include "base/thread.h"
#include "client/lib/control/locate.h"

#define MOST_AT_ONCE 64

typedef struct canvasser {
    gkv *kv;
    const errand *errand;
    canvassed *result;
    pthread_t thread;
    bool has_thread;
} canvasser;

static void *ask(void *arg)
{
    canvasser *c = arg;
    canvassed *r = c->result;
    dial_config how = {.once = true,
                       .deadline_us = clock_now_us() + c->kv->settings.connect_timeout_us,
                       .quotes_refusal = true};
    r->failure.status = run_errand(c->kv, &r->to, c->errand, how, &r->answer, &r->failure);
    return NULL;
}

void canvass(gkv *kv, const errand *e, canvassed *each, size_t count)
{
    for (size_t first = 0; first < count; first += MOST_AT_ONCE) {
        canvasser team[MOST_AT_ONCE];
        size_t size = min_u64(count - first, MOST_AT_ONCE);
        for (size_t i = 0; i < size; i++) {
            canvasser *c = &team[i];
            *c = (canvasser){kv, e, &each[first + i]};
            c->has_thread = i + 1 < size &&
                            thread_start(&c->thread, "gradkv-ask", ask, c, &(fault){0}) == GKV_OK;
            if (!c->has_thread)
                ask(c);
        }
        for (size_t i = 0; i < size; i++)
            if (team[i].has_thread)
                pthread_join(team[i].thread, NULL);
    }
}

#include "client/cli/jobs/roll_call.h"

#include "base/text.h"
#include "client/cli/jobs/observer.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/must.h"

#include <pthread.h>
#include <string.h>

#define SEPARATORS ", "
#define MOST_AT_ONCE 64

typedef struct probe {
    const invocation *call;
    const char *server;
    pthread_t thread;
    bool has_thread, is_absent;
    fault why;
} probe;

/* Any other failure is left for the real connection to report. */
static void *ask(void *arg)
{
    probe *p = arg;
    gkv *kv;
    gkv_status status = observer_connect(p->call, NULL, p->server, &kv, &p->why);
    if (status == GKV_OK)
        gkv_close(kv);
    p->is_absent = observer_is_cut_off(status);
    return NULL;
}

static void ask_together(probe *probes, size_t count)
{
    for (probe *p = probes; p < probes + count; p++) {
        p->has_thread = pthread_create(&p->thread, NULL, ask, p) == 0;
        if (!p->has_thread)
            ask(p);
    }
    for (probe *p = probes; p < probes + count; p++)
        if (p->has_thread)
            pthread_join(p->thread, NULL);
}

/* Lists those that answer. The caller frees the text. */
static char *take_roll(const invocation *call, roll_call *out)
{
    char *list = must(strdup(observer_servers(call))), *rest = NULL;
    size_t bytes = strlen(list) + 1;
    probe *probes = NEW(probe, bytes / 2);
    for (char *s = strtok_r(list, SEPARATORS, &rest); s; s = strtok_r(NULL, SEPARATORS, &rest))
        probes[out->asked++] = (probe){call, s};
    for (size_t i = 0; out->asked > 1 && i < out->asked; i += MOST_AT_ONCE)
        ask_together(probes + i, min_u64(MOST_AT_ONCE, out->asked - i));

    char *present = NEW(char, bytes);
    for (const probe *p = probes; p < probes + out->asked; p++) {
        if (!p->is_absent)
            text_append(present, bytes, "%s%s", *present ? "," : "", p->server);
        else if (out->absent++ == 0)
            out->why = p->why;
    }
    free(probes);
    free(list);
    return present;
}

gkv_status roll_call_connect(const invocation *call, roll_call *out, fault *err)
{
    *out = (roll_call){0};
    char *present = take_roll(call, out);
    gkv_status status;
    if (out->absent > 0 && out->absent == out->asked)
        status = (*err = out->why).status;
    else
        status = observer_connect(call, NULL, out->absent ? present : NULL, &out->kv, err);
    free(present);
    return status;
}

gkv_status roll_call_observe(invocation *call, roll_call *out, fault *err)
{
    TRY(roll_call_connect(call, out, err));
    observer_own(call, out->kv);
    roll_call_print(out, stderr, "gradkv: ");
    return GKV_OK;
}

void roll_call_print(const roll_call *r, FILE *out, const char *prefix)
{
    if (r->absent > 0)
        say(out, TONE_PLAIN, "%sonly %zu of %zu servers answer: %s", prefix, r->asked - r->absent,
            r->asked, r->why.message);
}

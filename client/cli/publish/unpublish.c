#include "client/cli/jobs/contents.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"

#include <inttypes.h>

typedef struct settings {
    bool force;
} settings;

static const flag flags[] = {
    FORCE_FLAG("do not ask"),
};

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    const char *name = call->operands[0];
    gkv *kv;
    publication_list all;
    TRY(observe_job(call, &kv, err));
    TRY(observer_list_publications(call, kv, NULL, &all, err));
    const gkv_publication_info *p = publication_list_find(&all, name);
    if (!p)
        return fault_set(err, GKV_E_NOT_FOUND,
                         "job '%s' has no publication '%s': 'gradkv ls' lists them", gkv_job(kv),
                         name);
    TRY(confirm(s->force, err, "remove publication '%s' (version %" PRIu64 ", %s) from job '%s'",
                name, p->version, spell_count(p->follower_count, "follower").text, gkv_job(kv)));
    TRY(library(gkv_unpublish(kv, name), err));
    say(stdout, TONE_PLAIN, "removed publication '%s' (%s) from job '%s'", name,
        text_size(p->bytes).text, gkv_job(kv));
    return GKV_OK;
}

const command command_unpublish = {
    .name = "unpublish",
    .operands = "NAME",
    .summary = "remove a publication",
    .help = "Its followers keep what they have, and wait for it to be published again.",
    .min_operands = 1,
    .max_operands = 1,
    FLAGS(settings, flags),
    .run = run,
};

#include "client/cli/jobs/contents.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/must.h"

#include <string.h>

typedef struct settings {
    bool glob, force;
} settings;

static const flag flags[] = {
    {'g',
     NULL,
     {"glob", OPTION_BOOL, offsetof(settings, glob), NULL, "take each KEY as a pattern"}},
    FORCE_FLAG("do not ask"),
};

static int by_name(const void *a, const void *b)
{
    return strcmp((*(const gkv_key_info *const *)a)->name, (*(const gkv_key_info *const *)b)->name);
}

static gkv_status find_keys(invocation *call, gkv *kv, const char *word, key_list *found,
                            fault *err)
{
    if (!((const settings *)call->settings)->glob) {
        *found = (key_list){invocation_own(call, NEW(const gkv_key_info *, 1), free), 1};
        return observer_describe_key(call, kv, word, false, found->at, err);
    }
    TRY(observer_list_keys(call, kv, word, found, err));
    if (found->count == 0)
        return fault_set(err, GKV_E_NOT_FOUND, "no key of job '%s' matches '%s'", gkv_job(kv),
                         word);
    return GKV_OK;
}

/* Marks the doomed among all keys, so that one that is named twice goes once. */
static gkv_status choose(invocation *call, gkv *kv, key_list *doomed, fault *err)
{
    key_list all;
    TRY(observer_list_keys(call, kv, NULL, &all, err));
    bool *marked = invocation_own(call, NEW(bool, all.count), free);
    for (char **word = call->operands; *word; word++) {
        key_list found;
        TRY(find_keys(call, kv, *word, &found, err));
        for (size_t i = 0; i < found.count; i++) {
            const gkv_key_info **at =
                bsearch(&found.at[i], all.at, all.count, sizeof(void *), by_name);
            if (at)
                marked[at - all.at] = true;
        }
    }
    *doomed = (key_list){all.at};
    for (size_t i = 0; i < all.count; i++) {
        if (marked[i]) {
            doomed->bytes += all.at[i]->bytes;
            doomed->at[doomed->count++] = all.at[i];
        }
    }
    return GKV_OK;
}

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    gkv *kv;
    const gkv_job_info *job;
    key_list doomed;
    TRY(observe_job(call, &kv, err));
    TRY(observer_describe_job(call, kv, &job, err));
    TRY(job_check_idle(job, err));
    TRY(library(gkv_check_writable(kv), err));
    TRY(choose(call, kv, &doomed, err));

    char what[GKV_MAX_KEY_BYTES + GKV_MAX_JOB_BYTES + 64] = "";
    if (doomed.count == 1)
        text_append(what, sizeof what, "key '%s'", doomed.at[0]->name);
    else
        text_append(what, sizeof what, "%zu keys", doomed.count);
    text_append(what, sizeof what, " (%s) from job '%s'", text_size(doomed.bytes).text, job->name);
    TRY(confirm(s->force, err, "remove %s", what));

    gkv_op *ops = invocation_own(call, NEW(gkv_op, doomed.count), free);
    for (size_t i = 0; i < doomed.count; i++)
        ops[i] = (gkv_op){.kind = GKV_DELETE, .key = doomed.at[i]->name};
    TRY(library(gkv_execute(kv, ops, doomed.count, NULL), err));
    say(stdout, TONE_PLAIN, "removed %s", what);
    return GKV_OK;
}

const command command_rm = {
    .name = "rm",
    .operands = "KEY...",
    .summary = "remove keys, with their optimizer state",
    .help = "The job must be between runs. If a KEY does not exist, nothing is removed.",
    .min_operands = 1,
    .max_operands = SIZE_MAX,
    FLAGS(settings, flags),
    .run = run,
};

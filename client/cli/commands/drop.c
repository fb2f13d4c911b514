#include "client/cli/jobs/contents.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"

#include <string.h>

typedef struct settings {
    bool force;
} settings;

static const flag flags[] = {
    FORCE_FLAG("do not ask"),
};

/* A job can be dropped even if its publications cannot be listed. */
static long_text spell_contents(invocation *call, gkv *kv, const gkv_job_info *job)
{
    long_text out = spell_count(job->keys, "key");
    text_append(out.text, sizeof out.text, " (%s)", text_size(job->bytes).text);
    publication_list all;
    if (observer_list_publications(call, kv, NULL, &all, &(fault){0}) == GKV_OK && all.count > 0)
        text_append(out.text, sizeof out.text, " and %s",
                    spell_count(all.count, "publication").text);
    return out;
}

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    const char *flagged = invocation_option(call, "job");
    const char *name = call->operands[0] ? call->operands[0] : flagged;
    if (!name || !*name)
        return fault_set(err, GKV_E_INVALID, "expected JOB");
    if (flagged && strcmp(flagged, name) != 0)
        return fault_set(err, GKV_E_INVALID, "drop '%s' or '%s'? Name one job", name, flagged);

    gkv *kv;
    const gkv_job_info *job;
    TRY(observe_named_job(call, name, NULL, &kv, err));
    TRY(observer_describe_job(call, kv, &job, err));
    TRY(job_check_idle(job, err));
    observer_note_wrong_servers(kv);
    long_text contents = spell_contents(call, kv, job);
    TRY(confirm(s->force, err, "drop job '%s' and its %s", name, contents.text));
    TRY(library(gkv_drop(kv), err));
    say(stdout, TONE_PLAIN, "dropped job '%s' and its %s", name, contents.text);
    return GKV_OK;
}

const command command_drop = {
    .name = "drop",
    .operands = "JOB",
    .summary = "delete a job and all of its keys and publications",
    .help = "The job must be between runs, and must be named on the command line.",
    .max_operands = 1,
    FLAGS(settings, flags),
    .run = run,
};

#include "client/cli/jobs/observer.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"

typedef struct settings {
    bool force;
} settings;

static const flag flags[] = {
    FORCE_FLAG("do not ask"),
};

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    gkv *kv;
    const gkv_job_info *job;
    TRY(observe_job(call, &kv, err));
    TRY(observer_describe_job(call, kv, &job, err));
    TRY(job_check_idle(job, err));
    TRY(confirm(s->force, err, "take job '%s' back to its newest checkpoint, if it is not in order",
                job->name));
    gkv_status status = library(gkv_recover(kv), err);
    if (status != GKV_E_NOT_FOUND || !job_is_keyless(job))
        TRY(status);
    TRY(observer_describe_job(call, kv, &job, err));
    say(stdout, TONE_PLAIN, "job '%s' is in order, with %s (%s)", job->name,
        spell_count(job->keys, "key").text, text_size(job->bytes).text);
    return GKV_OK;
}

const command command_recover = {
    .name = "recover",
    .summary = "put a job in order after a failure",
    .help = "After a failed run, a crash or an interrupted write, goes back to the newest\n"
            "checkpoint, or with none accepts what is left. Then the job can be written to\n"
            "again. One that is in order stays as it is.",
    FLAGS(settings, flags),
    .run = run,
};

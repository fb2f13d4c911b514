#include "client/cli/jobs/observer.h"
#include "client/cli/jobs/roll_call.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"

typedef struct settings {
    char *reason;
    bool force;
} settings;

static const flag flags[] = {
    {'m',
     "TEXT",
     {"reason", OPTION_TEXT, offsetof(settings, reason), NULL, "why, for the ranks' errors"}},
    FORCE_FLAG("do not ask"),
};

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    roll_call present;
    const gkv_job_info *job;
    TRY(roll_call_observe(call, &present, err));
    gkv *kv = present.kv;
    TRY(observer_check_job(call, kv, NULL, err));
    TRY(observer_describe_job(call, kv, &job, err));
    TRY(job_check_live(job, err));
    TRY(confirm(s->force, err, "abort the run of job '%s' (%s)", job->name,
                spell_count((uint64_t)job->size, "rank").text));
    TRY(library(gkv_abort_run(kv, s->reason ? s->reason : "no reason given"), err));
    say(stdout, TONE_PLAIN, "aborted the run of job '%s'", job->name);
    return GKV_OK;
}

const command command_abort = {
    .name = "abort",
    .summary = "end a job's live run",
    .help = "Every rank's calls fail, with the reason. The job and its keys stay.",
    FLAGS(settings, flags),
    .run = run,
};

#include "client/cli/jobs/observer.h"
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

static const gkv_rank_info *find_rank(const gkv_job_info *job, int64_t number)
{
    for (size_t i = 0; i < job->rank_count; i++)
        if (job->ranks[i]->rank == number)
            return job->ranks[i];
    return NULL;
}

static gkv_status run(invocation *call, fault *err)
{
    static const option rank_option = {"RANK", OPTION_INT, .max = GKV_MAX_RANKS - 1};
    const settings *s = call->settings;
    int64_t number = 0;
    TRY(option_assign(&(option_set){&rank_option, 1, &number}, 1, "RANK", call->operands[0], err));

    gkv *kv;
    const gkv_job_info *job;
    TRY(observe_job(call, &kv, err));
    TRY(observer_describe_job(call, kv, &job, err));
    TRY(job_check_live(job, err));
    const gkv_rank_info *rank = find_rank(job, number);
    if (!rank)
        return fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no rank %d: see 'gradkv status'",
                         job->name, (int)number);

    TRY(confirm(s->force, err, "evict rank %d (%s) from job '%s'", rank->rank, rank->name,
                job->name));
    TRY(library(gkv_evict(kv, rank->rank, s->reason ? s->reason : "no reason given"), err));
    say(stdout, TONE_PLAIN, "evicted rank %d (%s) from job '%s'", rank->rank, rank->name,
        job->name);
    return GKV_OK;
}

const command command_evict = {
    .name = "evict",
    .operands = "RANK",
    .summary = "treat a rank as lost",
    .help = "For a rank that is alive but stuck. Under on_loss=fail, the default, this ends the\n"
            "run, and every rank's error names the evicted one.",
    .min_operands = 1,
    .max_operands = 1,
    FLAGS(settings, flags),
    .run = run,
};

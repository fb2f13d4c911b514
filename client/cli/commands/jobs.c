#include "client/cli/jobs/job_report.h"
#include "client/cli/jobs/observer.h"
#include "client/cli/output/table.h"
#include "client/cli/support/must.h"

#include <inttypes.h>

static void print_table(const gkv_list *jobs)
{
    static const char *const headings[] = {"JOB",     "STATE",   ">RANKS", ">KEYS", ">SIZE",
                                           ">MEMORY", ">ROUNDS", "",       NULL};
    table t = table_start(headings);
    const gkv_job_info *job;
    for (size_t i = 0; (job = gkv_list_job(jobs, i)); i++) {
        table_add(&t, "%s", job->name);
        table_add(&t, "%s", job->state);
        table_tone(&t, job_tone(job));
        table_add(&t, "%d", job->size);
        table_add(&t, "%" PRIu64, job->keys);
        table_add(&t, "%s", text_size(job->bytes).text);
        table_add(&t, "%s", text_size(job->memory_bytes).text);
        table_add(&t, "%" PRIu64, job->rounds);
        table_add(&t, "%s", job->temporary ? "temporary" : "");
    }
    table_finish(&t, stdout, 0);
}

static gkv_status run(invocation *call, fault *err)
{
    gkv *kv;
    const gkv_list *jobs;
    TRY(observe_servers(call, &kv, err));
    observer_note_wrong_servers(kv);
    TRY(observer_list_jobs(call, kv, &jobs, err));
    if (call->json) {
        json_t *list = must(json_array());
        for (size_t i = 0; i < gkv_list_count(jobs); i++)
            json_array_append_new(list, job_to_json(gkv_list_job(jobs, i), false));
        json_print(list);
    } else if (gkv_list_count(jobs) == 0) {
        notice("there is no job on %s", observer_servers(call));
    } else {
        print_table(jobs);
    }
    return GKV_OK;
}

const command command_jobs = {
    .name = "jobs",
    .summary = "list the servers' jobs",
    .help = "SIZE is that of the keys' values. MEMORY is what the servers reserve for the job,\n"
            "with optimizer state and open rounds. ROUNDS is summed over its keys.",
    .prints_data = true,
    .run = run,
};

#include "server/monitor/health.h"

#include "base/clock.h"
#include "base/text.h"

#include <inttypes.h>

static void write_job(const job_sample *job, uint64_t now_s, FILE *out)
{
    char name[4 * GKV_MAX_JOB_BYTES + 1];
    text_escape(name, sizeof name, job->name);
    fprintf(out, "%sjob '%s': ", job->checkpoint_failure ? "warning: " : "", name);
    if (job->checkpoint_s > 0)
        fprintf(out, "the newest checkpoint is %" PRIu64 " s old",
                now_s - min_u64(job->checkpoint_s, now_s));
    else
        fputs("no checkpoint", out);
    if (job->failed_checkpoints > 0)
        fprintf(out, "; %" PRIu64 " failed", job->failed_checkpoints);
    if (job->checkpoint_failure)
        fprintf(out, ", including the last: %s", job->checkpoint_failure);
    fputc('\n', out);
}

static void write_cluster(const slot_samples *slots, FILE *out)
{
    if (slots->in_cluster && !slots->reaches_etcd)
        fputs("warning: etcd is not reached, so no slot can fail over\n", out);
    if (slots->trouble.status != GKV_OK)
        fprintf(out, "warning: %s\n", slots->trouble.message);
    LIST_EACH (map_sample, m, &slots->maps, link) {
        char name[4 * GKV_MAX_JOB_BYTES + 1];
        text_escape(name, sizeof name, m->job);
        if (count_without_backup(m) > 0)
            fprintf(out, "warning: job '%s': no backup for %u of %u slots\n", name,
                    count_without_backup(m), m->slot_count);
    }
}

void health_write(const reading *r, bool verbose, FILE *out)
{
    uint64_t now_s = clock_read_us(CLOCK_REALTIME) / 1000000;
    fputs("ok\n", out);
    write_cluster(&r->slots, out);
    for (size_t i = 0; i < r->jobs.count; i++)
        if (verbose || r->jobs.items[i].checkpoint_failure)
            write_job(&r->jobs.items[i], now_s, out);
}

#include "server/metrics.h"

#include "base/text.h"

#include <inttypes.h>

/* A u64 field of `metrics` or `job_sample`. A row without help continues the family before it. */
typedef struct series {
    size_t offset;
    const char *name, *label, *help;
} series;

#define OF_DAEMON(field) offsetof(metrics, field)
#define OF_JOB(field) offsetof(job_sample, field)

static const series daemon_series[] = {
    {OF_DAEMON(start_time_s), "start_time_seconds", "", "When the daemon started, in Unix time."},
    {OF_DAEMON(lanes), "lanes", "", "Threads that serve jobs."},
    {OF_DAEMON(memory_bytes), "memory_bytes", "", "Memory reserved by all jobs."},
    {OF_DAEMON(memory_limit_bytes), "memory_limit_bytes", "", "The value of --max-memory."},
    {OF_DAEMON(job_memory_limit_bytes), "memory_quota_bytes", "",
     "The value of --max-job-memory, or 0."},
    {OF_DAEMON(hosts.buffer_bytes), "buffer_bytes", "", "Buffers, in use or pooled."},
    {OF_DAEMON(hosts.connections), "connections", "", "Open connections to lanes."},
    {OF_DAEMON(handshakes.pending), "pending_handshakes", "", "Connections yet to say hello."},
    {OF_DAEMON(handshakes.greeted), "handshakes_total", "", "Connections that were admitted."},
    {OF_DAEMON(hosts.bytes_in), "network_bytes_total", "direction=\"in\"",
     "Bytes of frames, before TLS."},
    {OF_DAEMON(hosts.bytes_out), "network_bytes_total", "direction=\"out\""},
    {OF_DAEMON(handshakes.denied), "errors_total", "kind=\"denied\"",
     "Connections refused or dropped, and reloads that failed."},
    {OF_DAEMON(handshakes.malformed), "errors_total", "kind=\"bad_hello\""},
    {OF_DAEMON(handshakes.timed_out), "errors_total", "kind=\"handshake_timeout\""},
    {OF_DAEMON(hosts.protocol_errors), "errors_total", "kind=\"bad_frame\""},
    {OF_DAEMON(hosts.timeouts), "errors_total", "kind=\"silence\""},
    {OF_DAEMON(failed_reloads), "errors_total", "kind=\"reload\""},
};

static const series job_series[] = {
    {OF_JOB(running), "job_running", "", "Whether the job has a live run."},
    {OF_JOB(ranks), "job_ranks", "", "Ranks of the present or last run."},
    {OF_JOB(stats.stored.keys), "job_keys", "", "Keys whose home is this daemon."},
    {OF_JOB(stats.stored.value_bytes), "job_value_bytes", "", "Bytes of values held here."},
    {OF_JOB(stats.memory_bytes), "job_memory_bytes", "", "Memory reserved by the job."},
    {OF_JOB(stats.stored.table_rows), "job_table_rows", "", "Rows of tables stored here."},
    {OF_JOB(stats.stored.evicted_rows), "job_evicted_rows_total", "",
     "Rows that max_rows has evicted, or that have expired."},
    {OF_JOB(stats.rounds), "job_rounds_total", "", "Closed rounds of keys and collectives."},
    {OF_JOB(stats.skipped_rounds), "job_skipped_rounds_total", "", "Rounds that a rank skipped."},
    {OF_JOB(stats.overflowed_rounds), "job_overflowed_rounds_total", "",
     "Rounds in which an update overflowed, once per lane."},
    {OF_JOB(stats.failed_runs), "job_failed_runs_total", "", "Runs that ended in failure."},
    {OF_JOB(failed_checkpoints), "job_failed_checkpoints_total", "", "Checkpoints that failed."},
    {OF_JOB(stats.refused_requests), "job_refused_requests_total", "", "Requests refused."},
    {OF_JOB(stats.wire_bytes_in), "job_wire_bytes_total", "direction=\"in\"",
     "Tensor data as it was sent."},
    {OF_JOB(stats.wire_bytes_out), "job_wire_bytes_total", "direction=\"out\""},
    {OF_JOB(stats.plain_bytes_in), "job_plain_bytes_total", "direction=\"in\"",
     "Tensor data as it would be without compression."},
    {OF_JOB(stats.plain_bytes_out), "job_plain_bytes_total", "direction=\"out\""},
};

void metrics_add_shard(void *arg, const shard *s)
{
    metrics *m = arg;
    job_samples_add_shard(&m->jobs, s);
    m->out_of_memory |= m->jobs.out_of_memory;
    m->out_of_memory |= !publication_metrics_add(&m->publications, s);
}

void metrics_add_host(void *arg, shard_host *h)
{
    metrics *m = arg;
    host_stats stats = host_get_stats(h);
    add_counters(&m->hosts, &stats, sizeof stats);
    metrics_add_shard(m, host_shard(h));
}

static void write_family(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP gradkv_%s %s\n# TYPE gradkv_%s %s\n", name, help, name, type);
}

/* Writes up to the value. The job's label is not `job`, which Prometheus takes for the target. */
static void write_name(FILE *out, const char *name, const char *job, const char *label)
{
    fprintf(out, "gradkv_%s%s", name, job ? "{job_name=\"" : *label ? "{" : "");
    for (const char *c = job ? job : ""; *c; c++) {
        if (strchr("\\\"\n", *c))
            fputc('\\', out);
        fputc(*c == '\n' ? 'n' : *c, out);
    }
    if (job)
        fputs(*label ? "\"," : "\"", out);
    fprintf(out, "%s%s ", label, job || *label ? "}" : "");
}

static void write_count(FILE *out, const char *name, const char *job, const char *label,
                        uint64_t value)
{
    write_name(out, name, job, label);
    fprintf(out, "%" PRIu64 "\n", value);
}

static void write_seconds(FILE *out, const char *name, const char *job, const char *label,
                          uint64_t us)
{
    write_name(out, name, job, label);
    fprintf(out, "%" PRIu64 ".%06" PRIu64 "\n", us / 1000000, us % 1000000);
}

static uint64_t value_of(const series *row, const void *object)
{
    return *(const uint64_t *)((const char *)object + row->offset);
}

static void write_heading(FILE *out, const series *row)
{
    if (row->help)
        write_family(out, row->name, strstr(row->name, "_total") ? "counter" : "gauge", row->help);
}

static void write_ratio(FILE *out, const job_sample *job, const char *label, uint64_t plain_bytes,
                        uint64_t wire_bytes)
{
    write_name(out, "job_compression_ratio", job->name, label);
    fprintf(out, "%.6g\n", wire_bytes ? (double)plain_bytes / (double)wire_bytes : 1);
}

static void write_ratios(FILE *out, const job_sample *job)
{
    const job_stats *stats = &job->stats;
    write_ratio(out, job, "direction=\"in\"", stats->plain_bytes_in, stats->wire_bytes_in);
    write_ratio(out, job, "direction=\"out\"", stats->plain_bytes_out, stats->wire_bytes_out);
}

static void write_latency(FILE *out, const job_sample *job)
{
    uint64_t rounds = 0;
    for (int i = 0; i < LATENCY_BUCKETS; i++) {
        char label[32] = "le=\"+Inf\"";
        if (i < LATENCY_BUCKETS - 1)
            snprintf(label, sizeof label, "le=\"%g\"", 100e-6 * (1 << 2 * i));
        rounds += job->stats.latency[i];
        write_count(out, "job_round_seconds_bucket", job->name, label, rounds);
    }
    write_seconds(out, "job_round_seconds_sum", job->name, "", job->stats.latency_sum_us);
    write_count(out, "job_round_seconds_count", job->name, "", rounds);
}

static short_text rank_label(unsigned rank)
{
    short_text out;
    snprintf(out.text, sizeof out.text, "rank=\"%u\"", rank);
    return out;
}

static void write_kept_waiting(FILE *out, const job_sample *job)
{
    for (unsigned rank = 0; rank < job->ranks; rank++)
        write_seconds(out, "rank_kept_waiting_seconds_total", job->name, rank_label(rank).text,
                      job->by_rank[rank].kept_waiting_us);
}

static void write_awaited(FILE *out, const job_sample *job)
{
    for (unsigned rank = 0; rank < job->ranks; rank++)
        write_seconds(out, "rank_awaited_seconds", job->name, rank_label(rank).text,
                      job->by_rank[rank].awaited_us);
}

static void write_checkpoint_time(FILE *out, const job_sample *job)
{
    if (job->checkpoint_s > 0)
        write_count(out, "job_checkpoint_time_seconds", job->name, "", job->checkpoint_s);
}

static void write_checkpoint_failing(FILE *out, const job_sample *job)
{
    write_count(out, "job_checkpoint_failing", job->name, "", job->checkpoint_failure != NULL);
}

static const struct {
    const char *name, *type, *help;
    void (*write)(FILE *out, const job_sample *job);
} derived_series[] = {
    {"job_compression_ratio", "gauge", "Plain bytes per wire byte, over the job's life.",
     write_ratios},
    {"job_round_seconds", "histogram", "From a round's first push to its close.", write_latency},
    {"rank_kept_waiting_seconds_total", "counter", "Time for which rounds lacked only this rank.",
     write_kept_waiting},
    {"rank_awaited_seconds", "gauge", "The age of the oldest wait that lacks this rank now.",
     write_awaited},
    {"job_checkpoint_time_seconds", "gauge",
     "When the newest whole checkpoint was written, in Unix time.", write_checkpoint_time},
    {"job_checkpoint_failing", "gauge", "Whether this daemon failed to write the last checkpoint.",
     write_checkpoint_failing},
};

static void write_replicas(FILE *out, const char *name, const map_sample *m)
{
    write_count(out, name, m->job, "", m->replicas);
}

static void write_slot_count(FILE *out, const char *name, const map_sample *m)
{
    write_count(out, name, m->job, "", m->slot_count);
}

static void write_without_backup(FILE *out, const char *name, const map_sample *m)
{
    write_count(out, name, m->job, "", count_without_backup(m));
}

static void write_copies(FILE *out, const char *name, const map_sample *m)
{
    for (uint32_t i = 0; i < m->slot_count; i++) {
        char label[48];
        snprintf(label, sizeof label, "slot=\"%u\",role=\"primary\"", i);
        if (m->slots[i].primaries)
            write_count(out, name, m->job, label, m->slots[i].primaries);
        snprintf(label, sizeof label, "slot=\"%u\",role=\"backup\"", i);
        if (m->slots[i].backups)
            write_count(out, name, m->job, label, m->slots[i].backups);
    }
}

static void write_backup_bytes(FILE *out, const char *name, const map_sample *m)
{
    for (uint32_t i = 0; i < m->slot_count; i++) {
        char label[24];
        snprintf(label, sizeof label, "slot=\"%u\"", i);
        if (m->slots[i].primaries)
            write_count(out, name, m->job, label, m->slots[i].sent_bytes);
    }
}

static const struct {
    const char *name, *type, *help;
    void (*write)(FILE *out, const char *name, const map_sample *m);
} map_series[] = {
    {"job_replicas", "gauge", "The copies that each slot should have.", write_replicas},
    {"job_slots", "gauge", "The job's slots, on all servers.", write_slot_count},
    {"job_slots_without_backup", "gauge", "Slots that lack the backup that they should have.",
     write_without_backup},
    {"slot_copies", "gauge", "Copies of the slot on this daemon.", write_copies},
    {"slot_backup_bytes_total", "counter", "Bytes sent to the slot's present backup.",
     write_backup_bytes},
};

static void write_cluster(FILE *out, const slot_samples *slots)
{
    write_family(out, "etcd_reached", "gauge", "Whether etcd answered the last call.");
    if (slots->in_cluster)
        write_count(out, "etcd_reached", NULL, "", slots->reaches_etcd);
    for (size_t row = 0; row < COUNT_OF(map_series); row++) {
        write_family(out, map_series[row].name, map_series[row].type, map_series[row].help);
        LIST_EACH (map_sample, m, &slots->maps, link)
            map_series[row].write(out, map_series[row].name, m);
    }
}

void metrics_write(metrics *m, FILE *out)
{
    write_family(out, "build_info", "gauge", "The version, and the kernels that sum.");
    fprintf(out, "gradkv_build_info{version=\"%s\",sum=\"%s\"} 1\n", GKV_VERSION, m->sum);
    for (const series *row = daemon_series; row < daemon_series + COUNT_OF(daemon_series); row++) {
        write_heading(out, row);
        write_count(out, row->name, NULL, row->label, value_of(row, m));
    }

    job_samples_merge(&m->jobs);
    for (const series *row = job_series; row < job_series + COUNT_OF(job_series); row++) {
        write_heading(out, row);
        for (size_t i = 0; i < m->jobs.count; i++)
            write_count(out, row->name, m->jobs.items[i].name, row->label,
                        value_of(row, &m->jobs.items[i]));
    }
    for (size_t row = 0; row < COUNT_OF(derived_series); row++) {
        write_family(out, derived_series[row].name, derived_series[row].type,
                     derived_series[row].help);
        for (size_t i = 0; i < m->jobs.count; i++)
            derived_series[row].write(out, &m->jobs.items[i]);
    }
    publication_metrics_write(&m->publications, out);
    write_cluster(out, &m->slots);
}

void metrics_fini(metrics *m)
{
    slot_samples_fini(&m->slots);
    job_samples_fini(&m->jobs);
    publication_metrics_fini(&m->publications);
}

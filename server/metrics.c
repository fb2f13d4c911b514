#include "server/metrics.h"

#include <inttypes.h>
#include <stdlib.h>

struct job_sample {
    char name[GKV_MAX_JOB_BYTES + 1];
    uint64_t running, ranks;
    job_stats stats;
    uint64_t *kept_waiting_us; /* per rank */
};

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
    {OF_JOB(stats.refused_requests), "job_refused_requests_total", "", "Requests refused."},
    {OF_JOB(stats.wire_bytes_in), "job_wire_bytes_total", "direction=\"in\"",
     "Tensor data as it was sent."},
    {OF_JOB(stats.wire_bytes_out), "job_wire_bytes_total", "direction=\"out\""},
    {OF_JOB(stats.plain_bytes_in), "job_plain_bytes_total", "direction=\"in\"",
     "Tensor data as it would be without compression."},
    {OF_JOB(stats.plain_bytes_out), "job_plain_bytes_total", "direction=\"out\""},
};

/* For the structs of counters, which hold nothing but u64 fields. */
static void add_counters(void *sum, const void *term, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(uint64_t); i++)
        ((uint64_t *)sum)[i] += ((const uint64_t *)term)[i];
}

static bool make_room(metrics *m)
{
    if (m->job_count < m->job_capacity)
        return true;
    size_t capacity = 2 * m->job_capacity + 16;
    job_sample *jobs = reallocarray(m->jobs, capacity, sizeof *jobs);
    if (!jobs)
        return false;
    m->jobs = jobs;
    m->job_capacity = capacity;
    return true;
}

static void add_job(void *arg, const job_view *job)
{
    metrics *m = arg;
    uint64_t *waits = make_room(m) ? calloc(job->size + 1, sizeof *waits) : NULL;
    if (!waits) {
        m->out_of_memory = true;
        return;
    }
    if (job->kept_waiting_us)
        memcpy(waits, job->kept_waiting_us, job->size * sizeof *waits);
    job_sample *sample = &m->jobs[m->job_count++];
    *sample = (job_sample){"", job->running, job->size, *job->stats, waits};
    snprintf(sample->name, sizeof sample->name, "%s", job->name);
}

void metrics_add_host(void *arg, shard_host *h)
{
    metrics *m = arg;
    host_stats stats = host_get_stats(h);
    add_counters(&m->hosts, &stats, sizeof stats);
    shard_each_job(host_shard(h), add_job, m);
    m->out_of_memory |= !publication_metrics_add(&m->publications, host_shard(h));
}

/* By name, and then the most ranks first: lanes differ while a run starts. */
static int compare_samples(const void *left, const void *right)
{
    const job_sample *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : (a->ranks < b->ranks) - (a->ranks > b->ranks);
}

static void merge_lanes(metrics *m)
{
    if (m->job_count == 0)
        return;
    qsort(m->jobs, m->job_count, sizeof *m->jobs, compare_samples);
    job_sample *job = m->jobs;
    for (job_sample *next = job + 1; next < m->jobs + m->job_count; next++) {
        if (strcmp(next->name, job->name) != 0) {
            *++job = *next;
            continue;
        }
        job->running |= next->running;
        add_counters(&job->stats, &next->stats, sizeof job->stats);
        /* Lanes wait for a rank at the same time, so their times do not add up. */
        for (size_t rank = 0; rank < next->ranks; rank++)
            job->kept_waiting_us[rank] =
                max_u64(job->kept_waiting_us[rank], next->kept_waiting_us[rank]);
        free(next->kept_waiting_us);
    }
    m->job_count = (size_t)(job + 1 - m->jobs);
}

static void write_family(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP gradkv_%s %s\n# TYPE gradkv_%s %s\n", name, help, name, type);
}

/* Writes up to the value. The job's label is not `job`, which Prometheus takes for the target. */
static void write_name(FILE *out, const char *name, const job_sample *job, const char *label)
{
    fprintf(out, "gradkv_%s%s", name, job ? "{job_name=\"" : *label ? "{" : "");
    for (const char *c = job ? job->name : ""; *c; c++) {
        if (strchr("\\\"\n", *c))
            fputc('\\', out);
        fputc(*c == '\n' ? 'n' : *c, out);
    }
    if (job)
        fputs(*label ? "\"," : "\"", out);
    fprintf(out, "%s%s ", label, job || *label ? "}" : "");
}

static void write_count(FILE *out, const char *name, const job_sample *job, const char *label,
                        uint64_t value)
{
    write_name(out, name, job, label);
    fprintf(out, "%" PRIu64 "\n", value);
}

static void write_seconds(FILE *out, const char *name, const job_sample *job, const char *label,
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
    write_name(out, "job_compression_ratio", job, label);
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
        write_count(out, "job_round_seconds_bucket", job, label, rounds);
    }
    write_seconds(out, "job_round_seconds_sum", job, "", job->stats.latency_sum_us);
    write_count(out, "job_round_seconds_count", job, "", rounds);
}

static void write_waits(FILE *out, const job_sample *job)
{
    for (unsigned rank = 0; rank < job->ranks; rank++) {
        char label[32];
        snprintf(label, sizeof label, "rank=\"%u\"", rank);
        write_seconds(out, "rank_kept_waiting_seconds_total", job, label,
                      job->kept_waiting_us[rank]);
    }
}

static const struct {
    const char *name, *type, *help;
    void (*write)(FILE *out, const job_sample *job);
} derived_series[] = {
    {"job_compression_ratio", "gauge", "Plain bytes per wire byte, over the job's life.",
     write_ratios},
    {"job_round_seconds", "histogram", "From a round's first push to its close.", write_latency},
    {"rank_kept_waiting_seconds_total", "counter", "Time for which rounds lacked only this rank.",
     write_waits},
};

void metrics_write(metrics *m, FILE *out)
{
    write_family(out, "build_info", "gauge", "The version, and the kernels that sum.");
    fprintf(out, "gradkv_build_info{version=\"%s\",sum=\"%s\"} 1\n", GKV_VERSION, m->sum);
    for (const series *row = daemon_series; row < daemon_series + COUNT_OF(daemon_series); row++) {
        write_heading(out, row);
        write_count(out, row->name, NULL, row->label, value_of(row, m));
    }

    merge_lanes(m);
    for (const series *row = job_series; row < job_series + COUNT_OF(job_series); row++) {
        write_heading(out, row);
        for (size_t i = 0; i < m->job_count; i++)
            write_count(out, row->name, &m->jobs[i], row->label, value_of(row, &m->jobs[i]));
    }
    for (size_t row = 0; row < COUNT_OF(derived_series); row++) {
        write_family(out, derived_series[row].name, derived_series[row].type,
                     derived_series[row].help);
        for (size_t i = 0; i < m->job_count; i++)
            derived_series[row].write(out, &m->jobs[i]);
    }
    publication_metrics_write(&m->publications, out);
}

void metrics_fini(metrics *m)
{
    for (size_t i = 0; i < m->job_count; i++)
        free(m->jobs[i].kept_waiting_us);
    free(m->jobs);
    publication_metrics_fini(&m->publications);
}

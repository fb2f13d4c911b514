#include "server/monitor/metrics.h"

#include "base/text.h"

#include <inttypes.h>
#include <string.h>

typedef struct label {
    const char *name, *value;
} label;

/* A u64 field of a `reading`, `job_sample` or `edition_info`. A row without help continues the
 * family before it. */
typedef struct series {
    size_t offset;
    const char *name, *help;
    label label;
} series;

#define OF_DAEMON(field) offsetof(reading, field)
#define OF_JOB(field) offsetof(job_sample, field)

static const series daemon_series[] = {
    {OF_DAEMON(start_time_s), "start_time_seconds", "When the daemon started, in Unix time."},
    {OF_DAEMON(lanes), "lanes", "Threads that serve jobs without a map."},
    {OF_DAEMON(memory_bytes), "memory_bytes", "Memory that all jobs hold or cache."},
    {OF_DAEMON(memory_limit_bytes), "memory_limit_bytes", "The value of --max-memory."},
    {OF_DAEMON(job_memory_limit_bytes), "memory_quota_bytes",
     "The value of --max-job-memory, or 0."},
    {OF_DAEMON(hosts.buffer_bytes), "buffer_bytes",
     "Buffers of jobs without a map, in use or pooled."},
    {OF_DAEMON(hosts.connections), "connections", "Open connections of jobs without a map."},
    {OF_DAEMON(handshakes.pending), "pending_handshakes", "Connections yet to say hello."},
    {OF_DAEMON(handshakes.greeted), "handshakes_total", "Connections that were admitted."},
    {OF_DAEMON(hosts.bytes_in),
     "network_bytes_total",
     "Bytes of frames of jobs without a map, before TLS.",
     {"direction", "in"}},
    {OF_DAEMON(hosts.bytes_out), "network_bytes_total", NULL, {"direction", "out"}},
    {OF_DAEMON(handshakes.denied),
     "errors_total",
     "Connections refused or dropped, and reloads that failed. bad_frame and silence count only "
     "jobs without a map.",
     {"kind", "denied"}},
    {OF_DAEMON(handshakes.malformed), "errors_total", NULL, {"kind", "bad_hello"}},
    {OF_DAEMON(handshakes.timed_out), "errors_total", NULL, {"kind", "handshake_timeout"}},
    {OF_DAEMON(hosts.protocol_errors), "errors_total", NULL, {"kind", "bad_frame"}},
    {OF_DAEMON(hosts.timeouts), "errors_total", NULL, {"kind", "silence"}},
    {OF_DAEMON(failed_reloads), "errors_total", NULL, {"kind", "reload"}},
};

static const series job_series[] = {
    {OF_JOB(running), "job_running", "Whether the job has a live run."},
    {OF_JOB(ranks), "job_ranks", "Ranks of the present or last run."},
    {OF_JOB(stats.stored.keys), "job_keys", "Keys whose home is this daemon."},
    {OF_JOB(stats.stored.value_bytes), "job_value_bytes",
     "Bytes of values held here, but for backups."},
    {OF_JOB(stats.stored.table_rows), "job_table_rows",
     "Rows of tables stored here, but for backups."},
    {OF_JOB(stats.stored.evicted_rows), "job_evicted_rows_total",
     "Rows that max_rows has evicted, or that have expired."},
    {OF_JOB(stats.rounds), "job_rounds_total", "Closed rounds of keys and collectives."},
    {OF_JOB(stats.skipped_rounds), "job_skipped_rounds_total", "Rounds that a rank skipped."},
    {OF_JOB(stats.overflowed_rounds), "job_overflowed_rounds_total",
     "Rounds in which an update overflowed, once per lane or slot."},
    {OF_JOB(stats.failed_runs), "job_failed_runs_total", "Runs that ended in failure."},
    {OF_JOB(failed_checkpoints), "job_failed_checkpoints_total", "Checkpoints that failed."},
    {OF_JOB(stats.refused_requests), "job_refused_requests_total", "Requests refused."},
    {OF_JOB(stats.wire_bytes_in),
     "job_wire_bytes_total",
     "Tensor data as it was sent.",
     {"direction", "in"}},
    {OF_JOB(stats.wire_bytes_out), "job_wire_bytes_total", NULL, {"direction", "out"}},
    {OF_JOB(stats.plain_bytes_in),
     "job_plain_bytes_total",
     "Tensor data as it would be without compression.",
     {"direction", "in"}},
    {OF_JOB(stats.plain_bytes_out), "job_plain_bytes_total", NULL, {"direction", "out"}},
};

/* ---- The format ---- */

#define LABELS(...) ((const label[]){__VA_ARGS__, {0}})

/* A job's label is not `job`, which Prometheus takes for the target. */
#define OF(job, ...) LABELS({"job_name", job}, __VA_ARGS__)

static void write_family(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP gradkv_%s %s\n# TYPE gradkv_%s %s\n", name, help, name, type);
}

/* Writes up to the value. The labels end at one with no name. */
static void write_name(FILE *out, const char *name, const label *labels)
{
    fprintf(out, "gradkv_%s", name);
    for (const label *l = labels; l->name; l++) {
        fprintf(out, "%c%s=\"", l == labels ? '{' : ',', l->name);
        for (const char *c = l->value; *c; c++) {
            if (strchr("\\\"\n", *c))
                fputc('\\', out);
            fputc(*c == '\n' ? 'n' : *c, out);
        }
        fputc('"', out);
    }
    fputs(labels->name ? "} " : " ", out);
}

static void write_count(FILE *out, const char *name, const label *labels, uint64_t value)
{
    write_name(out, name, labels);
    fprintf(out, "%" PRIu64 "\n", value);
}

static void write_seconds(FILE *out, const char *name, const label *labels, uint64_t us)
{
    write_name(out, name, labels);
    fprintf(out, "%" PRIu64 ".%06" PRIu64 "\n", us / 1000000, us % 1000000);
}

static short_text spell_index(unsigned index)
{
    short_text out;
    snprintf(out.text, sizeof out.text, "%u", index);
    return out;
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

/* ---- Jobs ---- */

static void write_ratio(FILE *out, const char *name, const label *labels, uint64_t plain_bytes,
                        uint64_t wire_bytes)
{
    write_name(out, name, labels);
    fprintf(out, "%.6g\n", wire_bytes ? (double)plain_bytes / (double)wire_bytes : 1);
}

static void write_ratios(FILE *out, const char *name, const job_sample *job)
{
    const job_stats *s = &job->stats;
    write_ratio(out, name, OF(job->name, {"direction", "in"}), s->plain_bytes_in, s->wire_bytes_in);
    write_ratio(out, name, OF(job->name, {"direction", "out"}), s->plain_bytes_out,
                s->wire_bytes_out);
}

static void write_latency(FILE *out, const char *name, const job_sample *job)
{
    (void)name;
    uint64_t rounds = 0;
    for (int i = 0; i < LATENCY_BUCKETS; i++) {
        char bound[32] = "+Inf";
        if (i < LATENCY_BUCKETS - 1)
            snprintf(bound, sizeof bound, "%g", 100e-6 * (1 << 2 * i));
        rounds += job->stats.latency[i];
        write_count(out, "job_round_seconds_bucket", OF(job->name, {"le", bound}), rounds);
    }
    write_seconds(out, "job_round_seconds_sum", OF(job->name, {0}), job->stats.latency_sum_us);
    write_count(out, "job_round_seconds_count", OF(job->name, {0}), rounds);
}

static void write_kept_waiting(FILE *out, const char *name, const job_sample *job)
{
    for (unsigned rank = 0; rank < job->ranks; rank++)
        write_seconds(out, name, OF(job->name, {"rank", spell_index(rank).text}),
                      job->by_rank[rank].kept_waiting_us);
}

static void write_awaited(FILE *out, const char *name, const job_sample *job)
{
    for (unsigned rank = 0; rank < job->ranks; rank++)
        write_seconds(out, name, OF(job->name, {"rank", spell_index(rank).text}),
                      job->by_rank[rank].awaited_us);
}

static void write_checkpoint_time(FILE *out, const char *name, const job_sample *job)
{
    if (job->checkpoint_s > 0)
        write_count(out, name, OF(job->name, {0}), job->checkpoint_s);
}

static void write_checkpoint_failing(FILE *out, const char *name, const job_sample *job)
{
    write_count(out, name, OF(job->name, {0}), job->checkpoint_failure != NULL);
}

static const struct {
    const char *name, *type, *help;
    void (*write)(FILE *out, const char *name, const job_sample *job);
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

static void write_jobs(FILE *out, const job_samples *jobs)
{
    for (const series *row = job_series; row < job_series + COUNT_OF(job_series); row++) {
        write_heading(out, row);
        for (size_t i = 0; i < jobs->count; i++)
            write_count(out, row->name, OF(jobs->items[i].name, row->label),
                        value_of(row, &jobs->items[i]));
    }
    for (size_t row = 0; row < COUNT_OF(derived_series); row++) {
        const char *name = derived_series[row].name;
        write_family(out, name, derived_series[row].type, derived_series[row].help);
        for (size_t i = 0; i < jobs->count; i++)
            derived_series[row].write(out, name, &jobs->items[i]);
    }
}

/* It is compared with the quota, which a job's backups count against as its primaries do. */
static void write_job_memory(FILE *out, const reading *r)
{
    const char *name = "job_memory_bytes";
    write_family(out, name, "gauge", "Memory that the job holds or caches, with its backups here.");
    for (size_t i = 0; i < r->jobs.count; i++) {
        const job_sample *job = &r->jobs.items[i];
        if (!slot_samples_find(&r->slots, job->name))
            write_count(out, name, OF(job->name, {0}), job->stats.memory_bytes);
    }
    LIST_EACH (map_sample, m, &r->slots.maps, link)
        write_count(out, name, OF(m->job, {0}), m->memory_bytes);
}

/* ---- Publications ---- */

static const series publication_series[] = {
    {offsetof(edition_info, version), "publication_version", "The newest version."},
    {offsetof(edition_info, time_s), "publication_time_seconds",
     "When it was committed, in Unix time."},
    {offsetof(edition_info, tensor_bytes), "publication_bytes",
     "The size of its tensors, on all servers."},
};

static void write_publications(FILE *out, const list *all)
{
    for (size_t i = 0; i < COUNT_OF(publication_series); i++) {
        const series *row = &publication_series[i];
        write_heading(out, row);
        LIST_EACH (publication_sample, p, all, link)
            write_count(out, row->name, OF(p->job, {"publication", p->name}),
                        value_of(row, &p->newest));
    }
    const char *name = "follower_versions_behind";
    write_family(out, name, "gauge", "How many versions a follower lacks.");
    LIST_EACH (publication_sample, p, all, link)
        LIST_EACH (follower_sample, f, &p->followers, link)
            write_count(out, name,
                        OF(p->job, {"publication", p->name}, {"follower", f->name},
                           {"address", f->address}),
                        f->versions_behind);
}

/* ---- The cluster ---- */

static void write_replicas(FILE *out, const char *name, const map_sample *m)
{
    write_count(out, name, OF(m->job, {0}), m->replicas);
}

static void write_slot_count(FILE *out, const char *name, const map_sample *m)
{
    write_count(out, name, OF(m->job, {0}), m->slot_count);
}

static void write_without_backup(FILE *out, const char *name, const map_sample *m)
{
    write_count(out, name, OF(m->job, {0}), count_without_backup(m));
}

static void write_copies(FILE *out, const char *name, const map_sample *m)
{
    for (uint32_t i = 0; i < m->slot_count; i++) {
        const slot_sample *s = &m->slots[i];
        short_text slot = spell_index(i);
        if (s->primaries)
            write_count(out, name, OF(m->job, {"slot", slot.text}, {"role", "primary"}),
                        s->primaries);
        if (s->backups)
            write_count(out, name, OF(m->job, {"slot", slot.text}, {"role", "backup"}), s->backups);
    }
}

static void write_backup_bytes(FILE *out, const char *name, const map_sample *m)
{
    for (uint32_t i = 0; i < m->slot_count; i++)
        if (m->slots[i].primaries)
            write_count(out, name, OF(m->job, {"slot", spell_index(i).text}),
                        m->slots[i].sent_bytes);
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
        write_count(out, "etcd_reached", LABELS({0}), slots->reaches_etcd);
    for (size_t row = 0; row < COUNT_OF(map_series); row++) {
        write_family(out, map_series[row].name, map_series[row].type, map_series[row].help);
        LIST_EACH (map_sample, m, &slots->maps, link)
            map_series[row].write(out, map_series[row].name, m);
    }
}

gkv_status metrics_write(const reading *r, FILE *out, fault *err)
{
    if (r->out_of_memory)
        return fault_no_memory(err);
    if (r->slots.trouble.status != GKV_OK)
        return (*err = r->slots.trouble).status;

    write_family(out, "build_info", "gauge", "The version, and the kernels that sum on the lanes.");
    write_count(out, "build_info", LABELS({"version", GKV_VERSION}, {"sum", r->sum}), 1);
    for (const series *row = daemon_series; row < daemon_series + COUNT_OF(daemon_series); row++) {
        write_heading(out, row);
        write_count(out, row->name, LABELS(row->label), value_of(row, r));
    }
    write_jobs(out, &r->jobs);
    write_job_memory(out, r);
    write_publications(out, &r->publications);
    write_cluster(out, &r->slots);
    return GKV_OK;
}

/* The servers' jobs: putting the shards' reports together. */
#include "base/hash.h"
#include "base/map.h"
#include "base/text.h"
#include "client/lib/calls.h"
#include "client/lib/cluster/census.h"
#include "client/lib/control/reports.h"
#include "client/lib/listing.h"
#include "wire/reports.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_WAITS 64
#define BRANCH_PATIENCE_US 1000000 /* for what the connection does not depend on */

typedef struct listed_job {
    gkv_job_info info;
    uint32_t servers, last_server; /* that have told of it */
} listed_job;

static double seconds(uint64_t us)
{
    return us == UINT64_MAX ? -1 : (double)us / 1e6;
}

/* Who the ranks are is told by the shard that forms the runs, or by the first if it is not asked.
 */
static void take_ranks(gkv_list *l, gkv_job_info *job, reader records)
{
    rank_report report;
    size_t count = 0;
    for (reader counting = records; get_rank_report(&counting, &report);)
        count++;
    const gkv_rank_info **ranks = listing_alloc(l, count * sizeof(gkv_rank_info *));
    gkv_rank_info *infos = listing_alloc(l, count * sizeof *infos);
    job->ranks = ranks;
    job->rank_count = 0;
    const char *links = "";
    while (ranks && infos && get_rank_report(&records, &report)) {
        infos[job->rank_count] = (gkv_rank_info){
            .rank = (int)report.rank,
            .name = listing_text(l, report.name),
            .host = listing_text(l, report.host),
            .address = listing_text(l, report.address),
            .pid = report.pid,
            .state = listing_text(l, report.state),
            .last_push_s = seconds(report.since_push_us),
            .kept_waiting_s = seconds(report.kept_waiting_us),
            .group = (int)report.group,
            .links = links = report.same_links ? links : listing_text(l, report.links),
        };
        ranks[job->rank_count] = &infos[job->rank_count];
        job->rank_count++;
    }
}

/* Shards see different keys, and mostly the same waits. */
static void update_ranks(gkv_job_info *job, reader records)
{
    rank_report report;
    while (get_rank_report(&records, &report)) {
        if (report.rank >= job->rank_count || job->ranks[report.rank]->rank != (int)report.rank)
            continue;
        gkv_rank_info *info = (gkv_rank_info *)job->ranks[report.rank];
        double pushed_s = seconds(report.since_push_us);
        if (pushed_s >= 0 && (info->last_push_s < 0 || pushed_s < info->last_push_s))
            info->last_push_s = pushed_s;
        info->kept_waiting_s = fmax(info->kept_waiting_s, seconds(report.kept_waiting_us));
    }
}

static void add_wait(gkv_list *l, gkv_job_info *job, const wait_report *report)
{
    if (!job->waits)
        job->waits = listing_alloc(l, (MOST_WAITS + 1) * sizeof(gkv_wait_info *));
    gkv_wait_info *info = listing_alloc(l, sizeof *info);
    if (!job->waits || !info)
        return;
    *info = (gkv_wait_info){
        .key = listing_text(l, report->key),
        .round = report->round,
        .waiting_s = seconds(report->waiting_us),
        .missing = listing_copy(l, report->missing, report->missing_count * sizeof(int)),
        .missing_count = report->missing_count,
        .text = listing_text(l, report->text),
    };
    const gkv_wait_info **waits = (const gkv_wait_info **)job->waits;
    size_t at = job->wait_count;
    for (; at > 0 && waits[at - 1]->waiting_s < info->waiting_s; at--)
        waits[at] = waits[at - 1];
    waits[at] = info;
    job->wait_count = min_u64(job->wait_count + 1, MOST_WAITS);
}

static void merge_checkpoints(gkv_list *l, gkv_job_info *job, const job_report *report,
                              const char *server)
{
    double age_s = (double)report->checkpoint_age_s;
    if (report->has_checkpoint && (job->checkpoint_age_s < 0 || age_s < job->checkpoint_age_s))
        job->checkpoint_age_s = age_s;
    job->failed_checkpoints = max_u64(job->failed_checkpoints, report->failed_checkpoints);
    if (*report->checkpoint_failure) {
        char text[FAULT_MESSAGE_BYTES];
        snprintf(text, sizeof text, "%s: %s", server, report->checkpoint_failure);
        job->checkpoint_failure = listing_text(l, text);
    }
}

static void merge_report(gkv_list *l, gkv_job_info *job, const job_report *report, reader *reply)
{
    reader ranks = get_record(reply), waits = get_record(reply);
    if (!job->state || report->leads) {
        job->state = listing_text(l, report->state);
        job->failure = listing_text(l, report->failure);
        job->temporary = report->temporary;
        job->size = (int)report->size;
        take_ranks(l, job, ranks);
    } else {
        update_ranks(job, ranks);
    }
    job->keys += report->keys;
    job->bytes += report->value_bytes;
    job->memory_bytes += report->memory_bytes;
    job->rounds += report->rounds;
    job->bytes_in += report->bytes_in;
    job->bytes_out += report->bytes_out;
    for (wait_report wait; get_wait_report(&waits, &wait);)
        add_wait(l, job, &wait);
}

static listed_job *find_or_add(gkv_list *l, map *by_name, const char *name)
{
    listed_job *job = map_get(by_name, hash_text(name, 0));
    if (job)
        return job;
    job = listing_add(l, sizeof *job);
    if (!job || !map_put(by_name, hash_text(name, 0), job))
        return NULL;
    job->info.name = listing_text(l, name);
    job->info.checkpoint_age_s = -1;
    job->info.checkpoint_failure = "";
    return job;
}

static gkv_status ask_shard(gkv *kv, uint32_t index, gkv_list *l, map *by_name, fault *err)
{
    uint32_t server = seat_of(kv, index).server;
    char after[GKV_MAX_JOB_BYTES + 1] = "";
    for (bool more = true; more;) {
        writer body = {0}, page;
        put_text(&body, after);
        TRY(call_shard(kv, index, (frame){FRAME_JOBS}, &body, &page, err));
        reader reply = reader_of(page.data, page.len);
        more = page.len > 0;
        for (job_report report; !l->failed && get_job_report(&reply, &report);) {
            listed_job *job = find_or_add(l, by_name, report.name);
            l->failed |= !job;
            reply.failed |= strcmp(report.name, after) <= 0;
            if (job) {
                job->servers += job->servers == 0 || job->last_server != server;
                job->last_server = server;
                merge_report(l, &job->info, &report, &reply);
                merge_checkpoints(l, &job->info, &report, name_holder(kv, server).text);
            }
            text_copy(after, sizeof after, report.name);
        }
        writer_fini(&page);
        TRY(l->failed ? fault_no_memory(err) : check_read(&reply, "report of a job", err));
    }
    return GKV_OK;
}

/* No one shard can tell that a job is not whole. One that some server has never heard of may just
 * have other servers than this connection. */
static gkv_status look_for_damage(gkv *kv, gkv_list *l, listed_job *job, fault *err)
{
    gkv_job_info *info = &job->info;
    if (l->failed || job->servers < seat_of(kv, 0).servers || strcmp(info->state, "running") == 0 ||
        strcmp(info->state, "gathering") == 0)
        return GKV_OK;
    condition c;
    TRY(ask_condition(kv, info->name, &c, err));
    if (c.kind == JOB_PARTLY_LOST || c.kind == JOB_STALE || c.kind == JOB_INTERRUPTED ||
        c.kind == JOB_INCOMPLETE) {
        fault why;
        explain_condition_of(kv, info->name, &c, ACTION_READ, &why);
        info->state = "failed";
        info->failure = listing_text(l, why.message);
    }
    return GKV_OK;
}

static void add_blank(gkv_list *l, const char *name, const char *state, const char *failure)
{
    listed_job *job = listing_add(l, sizeof *job);
    if (job)
        job->info = (gkv_job_info){listing_text(l, name),    state,
                                   listing_text(l, failure), .checkpoint_age_s = -1,
                                   .checkpoint_failure = "", .has_map = true};
}

/* Adds what the connection's own shards have: the jobs without a map, or one with. */
static gkv_status list_linked(gkv *kv, gkv_list *l, fault *err)
{
    size_t first = l->count;
    map by_name = {0};
    gkv_status status = GKV_OK;
    for (uint32_t index = 0; status == GKV_OK && index < shard_count(kv); index++)
        status = ask_shard(kv, index, l, &by_name, err);
    map_fini(&by_name);
    if (status == GKV_OK && kv->roaming && l->count == first)
        add_blank(l, kv->settings.job, "empty", "");
    for (size_t i = first; status == GKV_OK && i < l->count; i++) {
        listed_job *job = l->items[i];
        job->info.has_map = kv->roaming != NULL;
        status = look_for_damage(kv, l, job, err);
    }
    if (status != GKV_OK)
        l->count = first;
    return status;
}

/* Adds that job, unless it has lost its map meanwhile, or with NULL the jobs that have none. */
static gkv_status list_on_branch(gkv *kv, const char *servers, const char *job, gkv_list *l,
                                 fault *err)
{
    gkv *branch = calloc(1, sizeof *branch);
    if (!branch)
        return fault_no_memory(err);
    gkv_status status = client_branch(branch, kv, servers, job, BRANCH_PATIENCE_US, err);
    if (status == GKV_OK && (!job || branch->roaming))
        status = list_linked(branch, l, err);
    client_free(branch);
    if (!job || status == GKV_OK || status == GKV_E_INTERRUPTED)
        return status;
    add_blank(l, job, "unreachable", err->message);
    return GKV_OK;
}

/* A connection to a job with a map does not need all the servers in its list, nor does this. */
static gkv_status list_unlinked(gkv *kv, census *c, gkv_list *l, fault *err)
{
    TRY(census_take(c, kv, kv->roaming ? BRANCH_PATIENCE_US : kv->settings.timeout_us, err));
    if (c->present.len == 0)
        return GKV_OK;
    const char *servers = (const char *)c->present.data;
    for (size_t i = 0; i < c->job_count; i++)
        if (!kv->roaming || strcmp(c->jobs[i], kv->settings.job) != 0)
            TRY(list_on_branch(kv, servers, c->jobs[i], l, err));
    if (!kv->roaming)
        return GKV_OK;
    size_t with_maps = l->count;
    gkv_status status = list_on_branch(kv, servers, NULL, l, err);
    if (status == GKV_E_INTERRUPTED)
        return status;
    if (status != GKV_OK || (c->absence.status != GKV_OK && l->count > with_maps))
        log_warn(&kv->log, "the jobs without a map are not listed in full: %s",
                 status != GKV_OK ? err->message : c->absence.message);
    return GKV_OK;
}

gkv_status gkv_jobs(gkv *kv, gkv_list **jobs)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    TRY(client_check_blocking(kv, err));
    TRY(listing_expect(jobs, err));
    gkv_list *l = listing_new(LIST_OF_JOBS);
    census others = {0};
    gkv_status status = l ? list_linked(kv, l, err) : fault_no_memory(err);
    if (status == GKV_OK && kv->in_cluster)
        status = list_unlinked(kv, &others, l, err);
    census_fini(&others);
    if (status == GKV_OK)
        listing_sort(l);
    return listing_finish(l, status, jobs, err);
}

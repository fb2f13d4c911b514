#include "shard/inspect.h"

#include "shard/checkpoint.h"
#include "shard/declare.h"
#include "shard/disk_requests.h"
#include "shard/members.h"
#include "shard/round.h"
#include "shard/standing.h"
#include "shard/view.h"
#include "wire/reports.h"

#include <fnmatch.h>
#include <string.h>

#define LIST_PAGE_PARTS 1024
#define LIST_PAGE_BYTES (256 * KIB)
#define MOST_WAITS 64

/* The first part after the one that a page of the list ended with, which may be gone by now. */
static part *resume_listing(const job *j, uint64_t id, uint64_t serial)
{
    part *last = map_get(&j->parts, id);
    if (last && last->serial == serial && part_is_key(last))
        return LIST_AFTER(&j->keys, last, part, link);
    LIST_EACH (part, p, &j->keys, link)
        if (p->serial > serial)
            return p;
    return NULL;
}

gkv_status handle_list(message *m, fault *err)
{
    uint64_t id = get_u64(&m->body), serial = get_u64(&m->body);
    const char *glob = get_text(&m->body, GKV_MAX_KEY_BYTES);
    TRY(check_read(&m->body, "listing", err));
    TRY(job_check_present(m->job, err));
    writer body = {0};
    size_t records = put_record(&body);
    part *p = resume_listing(m->job, id, serial);
    for (size_t n = 0; p && n < LIST_PAGE_PARTS && body.len < LIST_PAGE_BYTES; n++) {
        bool wanted = part_is_ready(p) && (p->data->home || m->frame->flags & FLAG_ALL_PARTS);
        wanted &= is_state_key(p->name) == is_state_key(glob);
        if (wanted && fnmatch(glob, p->name, 0) == 0) {
            if (spec_check_version(p->name, &p->data->spec, m->from->version, err) != GKV_OK) {
                writer_fini(&body);
                return err->status;
            }
            part_info info;
            stored_describe(p->data, &info);
            put_part_info(&body, &info);
        }
        id = p->id;
        serial = p->serial;
        p = LIST_AFTER(&m->job->keys, p, part, link);
    }
    put_record_end(&body, records);
    put_u8(&body, p != NULL);
    put_u64(&body, id);
    put_u64(&body, serial);
    peer_reply(m->from, m->frame, &body);
    return GKV_OK;
}

void tally_values(void *arg, const void *values, size_t len)
{
    tally *t = arg;
    if (t->wants_bins)
        summary_histogram(t->bins, t->min, t->max, t->dtype, values, len);
    else
        summary_add(&t->summary, t->dtype, values, len);
}

void tally_send(const tally *t, peer *to, const frame *asked)
{
    writer body = {0};
    put_summary(&body, &t->summary, t->bins);
    peer_reply(to, asked, &body);
}

gkv_status handle_summarize(message *m, fault *err)
{
    const frame *f = m->frame;
    double min = get_f64(&m->body), max = get_f64(&m->body);
    TRY(check_read(&m->body, "request for statistics", err));
    part *p = part_find(m, err);
    if (!p)
        return err->status;
    uint64_t at = f->offset - p->data->first, len = p->data->table ? MAX_KEY_ELEMS : p->data->len;
    if (f->offset < p->data->first || at > len || f->len_elems > min_u64(len - at, SUMMARIZE_ELEMS))
        return fault_protocol(err, "statistics beyond this part of '%s'", p->name);
    if (p->data->filed.arrays)
        return view_summarize(m, p, min, max, err);
    tally t = {p->data->spec.dtype, f->flags & FLAG_WANT, min, max};
    stored_visit(p->data, at, f->len_elems, tally_values, &t);
    tally_send(&t, m->from, f);
    return GKV_OK;
}

static void put_ranks(writer *w, const job *j)
{
    uint64_t now_us = j->shard->now_us;
    size_t list_start = put_record(w);
    if (j->roster.run && (j->roster.run->live || !gathering_waits(&j->roster.gathering))) {
        for (uint32_t rank = 0; rank < j->roster.run->size && w->len < MIB / 2; rank++) {
            const member *m = &j->roster.run->members[rank];
            static const char *const states[] = {"joining", "active", "draining", "closed", "lost"};
            const char *state =
                j->roster.run->live || member_gone(m) ? states[m->state] : "stopped";

            put_rank_report(
                w, &(rank_report){rank, m->who.pid, m->who.name, m->who.host, m->address, state,
                                  m->last_push_us ? now_us - m->last_push_us : UINT64_MAX,
                                  j->roster.run->kept_waiting_us[rank],
                                  *m->links ? m->group : RANK_ANY, m->links,
                                  rank > 0 && strcmp(m->links, m[-1].links) == 0});
        }
    }
    LIST_EACH (applicant, a, &j->roster.gathering.applicants, link) {
        const peer *p = a->peer;
        uint32_t rank = job_live_run(j) ? RANK_ANY : a->form.entry.rank;
        if (!p->run && a->form.entry.seat.server == 0 && w->len < MIB / 2)
            put_rank_report(w, &(rank_report){rank, p->who.pid, p->who.name, p->who.host,
                                              p->address, "joining", UINT64_MAX, 0, RANK_ANY, ""});
    }
    put_record_end(w, list_start);
}

/* Shows `visit` the job's first MOST_WAITS waits. */
static void each_wait(const job *j, void (*visit)(void *arg, const job *j, const stall *s),
                      void *arg)
{
    const run *r = job_live_run(j);
    size_t count = 0;
    stall s;
    if (gathering_explain(&j->roster.gathering, r, &s))
        visit(arg, j, &s), count++;
    if (r && j->slot.seat.server == 0 && j->slot.seat.lane == 0 && run_explain_drain(r, &s))
        visit(arg, j, &s), count++;
    LIST_EACH (open_round, open, &j->rounds, link) {
        if (count == MOST_WAITS)
            break;
        if (open->part->data->home && round_explain(open, &s))
            visit(arg, j, &s), count++;
    }
    LIST_EACH (waiter, waiting, &j->waiters, in_job) {
        if (count == MOST_WAITS)
            break;
        if (waiting == waiter_find(waiting->part, WAIT_DECLARE, NULL) &&
            declarations_explain(waiting->part, &s))
            visit(arg, j, &s), count++;
    }
}

static void put_wait(void *arg, const job *j, const stall *s)
{
    writer *w = arg;
    if (w->len < MIB - 128 * KIB)
        put_wait_report(w, &(wait_report){s->key, s->text, s->round, j->shard->now_us - s->since_us,
                                          s->missing_count, s->missing});
}

static void put_waits(writer *w, const job *j)
{
    size_t list_start = put_record(w);
    each_wait(j, put_wait, w);
    put_record_end(w, list_start);
}

/* `*failure` gets why the job's last run or write did not end well, or GKV_OK. */
static const char *name_state(const job *j, fault *failure)
{
    slot_report report = job_report_to(j, NULL);
    condition c = condition_of(&report, 1);
    *failure = j->roster.failure;
    if (c.kind == JOB_INTERRUPTED || c.kind == JOB_INCOMPLETE)
        condition_explain(&c, ACTION_OPEN, &(condition_names){j->name}, failure);
    if (job_live_run(j))
        return "running";
    if (gathering_waits(&j->roster.gathering))
        return "gathering";
    if (failure->status != GKV_OK)
        return "failed";
    return c.kind == JOB_ON_DISK ? "on disk" : c.kind == JOB_LOST ? "lost" : "idle";
}

static void put_job(writer *w, const job *j, uint32_t version)
{
    fault failure;
    const char *state = name_state(j, &failure);
    bool gathers = gathering_waits(&j->roster.gathering);
    const applicant *first = LIST_HEAD_OF(&j->roster.gathering.applicants, applicant, link);
    bool starting = gathers && !job_live_run(j);
    checkpoint_record record = job_checkpoint_record(j);
    uint64_t now_s = max_u64(shard_calendar_s(j->shard), record.newest_s);
    job_report report = {
        .name = j->name,
        .state = state,
        .failure = failure.status != GKV_OK ? failure.message : "",
        .temporary = starting ? first->form.entry.temporary : j->temporary,
        .leads = starting || (j->slot.seat.server == 0 && j->slot.seat.lane == 0),
        .size = starting        ? first->form.entry.size
                : j->roster.run ? j->roster.run->size
                                : 0,
        .keys = j->slot.totals.keys,
        .value_bytes = j->slot.totals.value_bytes,
        .memory_bytes = job_get_stats(j).memory_bytes,
        .rounds = j->stats.rounds,
        .bytes_in = j->stats.wire_bytes_in,
        .bytes_out = j->stats.wire_bytes_out,
        .has_checkpoint = record.newest_s > 0,
        .checkpoint_age_s = now_s - record.newest_s,
        .failed_checkpoints = record.failures,
        .checkpoint_failure = record.failure,
    };
    put_job_report(w, &report, version);
    put_ranks(w, j);
    put_waits(w, j);
}

/* Describes the next few jobs after a name. An empty reply means that there are no more. */
gkv_status handle_jobs(message *m, fault *err)
{
    const char *after = get_text(&m->body, GKV_MAX_JOB_BYTES);
    TRY(check_read(&m->body, "request for jobs", err));
    writer body = {0};
    LIST_EACH (job, j, &m->from->shard->jobs, link) {
        if (body.len > 32 * KIB)
            break;
        if (strcmp(j->name, after) > 0 && !j->is_view &&
            (job_is_known(j) || gathering_waits(&j->roster.gathering)) &&
            peer_may_see(m->from, j->name))
            put_job(&body, j, m->from->version);
    }
    peer_reply(m->from, m->frame, &body);
    return GKV_OK;
}

static bool explain_wait(const job *j, uint64_t id, stall *out)
{
    const part *p = map_get(&j->parts, id);
    const run *r = job_live_run(j);
    return p ? (p->round && round_explain(p->round, out)) || declarations_explain(p, out)
             : id == FENCE_ID && r && run_explain_drain(r, out);
}

/* Says whom the operation with this id waits for, or "" if nobody, and how the disk gets on. */
gkv_status handle_why(message *m, fault *err)
{
    (void)err;
    stall s;
    writer body = {0};
    put_text(&body, m->job && explain_wait(m->job, m->frame->key, &s) ? s.text : "");
    if (m->from->version >= 2)
        put_u64(&body, m->job ? disk_idle_us(m->from) : UINT64_MAX);
    peer_reply(m->from, m->frame, &body);
    return GKV_OK;
}

/* A wait for everyone, as of a newcomer or of the next run, singles out nobody. */
static void note_awaited(void *arg, const job *j, const stall *s)
{
    uint64_t *awaited_us = arg;
    const run *r = j->roster.run;
    if (s->missing_count >= r->size - run_count_gone(r))
        return;
    for (const uint32_t *rank = s->missing; rank < s->missing + s->missing_count; rank++)
        awaited_us[*rank] = max_u64(awaited_us[*rank], j->shard->now_us - s->since_us);
}

void shard_each_job(const shard *s, void (*visit)(void *arg, const job_view *job), void *arg)
{
    LIST_EACH (job, j, &s->jobs, link) {
        if (j->is_view || !(job_exists(j) || j->checkpoints.exist || j->shelf.stocked))
            continue;
        const run *r = j->roster.run;
        job_stats stats = job_get_stats(j);
        uint64_t awaited_us[GKV_MAX_RANKS] = {0};
        if (job_live_run(j))
            each_wait(j, note_awaited, awaited_us);
        visit(arg,
              &(job_view){j->name, job_live_run(j) != NULL, &stats, r ? r->size : 0,
                          r ? r->kept_waiting_us : NULL, awaited_us, job_checkpoint_record(j)});
    }
}

#include "shard/job.h"

#include "base/text.h"
#include "shard/round.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

gkv_status job_reserve(job *j, uint64_t bytes, fault *err)
{
    TRY(budget_reserve(j->budget, bytes, err));
    j->stats.memory_bytes += bytes;
    return GKV_OK;
}

void job_release(job *j, uint64_t bytes)
{
    budget_release(j->budget, bytes);
    j->stats.memory_bytes -= bytes;
}

bool peer_may_see(const peer *p, const char *job_name)
{
    return fnmatch(p->rights.jobs, job_name, 0) == 0;
}

static const logger *log_of(const job *j)
{
    return j->shard->config.log;
}

/* Every lane sees the same comings and goings, so one speaks for the server. */
static bool speaks_for_server(const job *j)
{
    return j->seat.lane == 0;
}

/* ---- Jobs ---- */

static gkv_status job_new(shard *s, const char *name, list *before, job **out, fault *err)
{
    if (s->job_count == MAX_JOBS)
        return fault_set(err, GKV_E_MEMORY, "the server has its limit of %d jobs: drop some",
                         MAX_JOBS);
    job *j = calloc(1, sizeof *j);
    if (j && s->config.budget_open)
        j->budget = s->config.budget_open(s->config.budget_arg, name);
    if (!j || (s->config.budget_open && !j->budget)) {
        free(j);
        return fault_no_memory(err);
    }
    j->shard = s;
    j->clean = true;
    text_copy(j->name, sizeof j->name, name);
    list_init(&j->keys);
    list_init(&j->collectives);
    list_init(&j->rounds);
    list_init(&j->waiters);
    list_init(&j->disk_requests);
    gathering_init(&j->gathering);
    list_append(before, &j->link);
    s->job_count++;
    *out = j;
    return GKV_OK;
}

/* Forgets the job's data. Its last run's id stays, so that the run's stragglers are still refused.
 */
static void wipe(job *j)
{
    fault why;
    fault_format(&why, GKV_E_NOT_FOUND, "job '%s' has been removed", j->name);
    parts_remove(&j->collectives, &why);
    parts_remove(&j->keys, &why);
    map_fini(&j->parts);
    job_unstage(j);
    j->restored = (generation){0};
    j->birth = 0;
    j->touched = false;
    j->clean = true;
    j->failure.status = GKV_OK;
    j->stats = (job_stats){0};
}

void job_free(job *j)
{
    wipe(j);
    gathering_fini(&j->gathering);
    run_free(j->run);
    if (j->budget)
        j->shard->config.budget_close(j->shard->config.budget_arg, j->budget);
    list_remove(&j->link);
    j->shard->job_count--;
    free(j);
}

gkv_status job_obtain(shard *s, const char *name, bool is_view, job **out, fault *err)
{
    list *before = &s->jobs;
    LIST_EACH (job, j, &s->jobs, link) {
        int order = strcmp(j->name, name);
        if (order == 0 && !is_view && !j->is_view) {
            *out = j;
            return GKV_OK;
        }
        if (order > 0) {
            before = &j->link;
            break;
        }
    }
    TRY(job_new(s, name, before, out, err));
    (*out)->is_view = is_view;
    return GKV_OK;
}

void job_unuse(job *j)
{
    if (--j->users == 0 && (j->is_view || (!j->birth && !j->has_checkpoints)))
        job_free(j);
}

static gkv_status attach(peer *p, const entry *e, grant_role needed, fault *err)
{
    if (p->job)
        return strcmp(p->job->name, e->job) == 0 ? GKV_OK : fault_protocol(err, "a change of job");
    if (!peer_may_see(p, e->job))
        return fault_set(err, GKV_E_DENIED,
                         "credential '%s' is for jobs '%s', and not for job '%s'", p->rights.name,
                         p->rights.jobs, e->job);
    if (p->rights.role < needed)
        return fault_set(err, GKV_E_DENIED,
                         "credential '%s' may only read: open job '%s' with role=observer",
                         p->rights.name, e->job);
    TRY(job_obtain(p->shard, e->job, e->is_view && needed == GRANT_READ, &p->job, err));
    p->job->users++;
    p->seat = e->seat;
    return GKV_OK;
}

/* A job that is only on disk has its seat too, which a run with the wrong list must not change. */
static gkv_status check_seat(const job *j, const entry *e, fault *err)
{
    const seat *at = &e->seat;
    bool on_disk = j->has_checkpoints && !e->temporary && e->if_exists != IF_EXISTS_REPLACE;
    if (!(j->birth || on_disk) || (j->seat.server == at->server && j->seat.servers == at->servers))
        return GKV_OK;
    return fault_set(err, GKV_E_MISMATCH,
                     "job '%s' has this as server %u of %u, but you list it as %u of %u: give the "
                     "job's servers, in the same order, or move it by dump and load",
                     j->name, j->seat.server + 1, j->seat.servers, at->server + 1, at->servers);
}

static job_state state_of(const job *j)
{
    return (job_state){j->birth, j->stats.keys, j->clean, j->touched, j->shard->disk.send != NULL};
}

/* ---- Runs ---- */

static bool all_gone(const run *r)
{
    return run_count(r, MEMBER_LEFT) + run_count(r, MEMBER_LOST) == r->size;
}

/* Lets go of all that belongs to the live run. With a reason, its members are dismissed. */
static void end_run(job *j, const fault *why)
{
    run *r = j->run;
    r->live = false;
    /* If the run was to outlive its losses, the last one is nothing to those who have left. */
    bool spares_leavers = r->survives_loss && all_gone(r);
    for (member *m = r->members; m < r->members + r->size; m++) {
        peer *p = m->peer;
        m->peer = NULL;
        if (!p)
            continue;
        p->run = NULL;
        if (why && !spares_leavers) {
            waiters_forget(j, p);
            gathering_remove(&j->gathering, p);
            peer_dismiss(p, why);
        }
    }
    rounds_abandon(j);
    parts_remove(&j->collectives, why);
}

static void conclude(job *j, const fault *why)
{
    end_run(j, why);
    job_drop_state_keys(j);
    job_unstage(j);
    j->clean |= !why;
    j->failure.status = GKV_OK;
    if (why)
        j->failure = *why;
    if (speaks_for_server(j) && why) {
        j->stats.failed_runs++;
        log_warn(log_of(j), "job '%s' failed: %s", j->name, why->message);
    } else if (speaks_for_server(j)) {
        log_info(log_of(j), "job '%s': every rank has closed", j->name);
    }
    if (j->temporary)
        wipe(j);
}

static gkv_status begin_run(job *j, const entry *e, uint64_t timeout_us, fault *err)
{
    if (job_live_run(j) && e->regrouped) {
        end_run(j, NULL);
    } else if (job_live_run(j)) {
        fault why;
        fault_format(&why, GKV_E_LOST, "job '%s' has been started again", j->name);
        conclude(j, &why);
    }
    if (!e->regrouped && (e->temporary || e->if_exists == IF_EXISTS_REPLACE))
        wipe(j);
    if (!e->regrouped && e->if_exists == IF_EXISTS_FAIL && j->birth)
        return fault_set(err, GKV_E_EXISTS, "job '%s' exists, and if_exists=fail", j->name);
    TRY(check_seat(j, e, err));
    run *r = run_new(e, timeout_us, j->shard->now_us);
    if (!r)
        return fault_no_memory(err);
    if (!j->birth) {
        j->birth = e->run;
        j->temporary = e->temporary;
    }
    j->seat = e->seat;
    j->at_start = state_of(j);
    run_free(j->run);
    j->run = r;
    j->last_run_id = r->id;
    if (speaks_for_server(j))
        log_info(log_of(j), "job '%s': a run of %u ranks begins", j->name, r->size);
    return GKV_OK;
}

/* Forms the next run, if everyone is there. */
static void gather(job *j)
{
    shard *s = j->shard;
    entry next;
    if (!gathering_review(&j->gathering, job_live_run(j), s->now_us, &next))
        return;
    s->last_run_id = max_u64(s->last_run_id, j->last_run_id) + 1;
    next.run = s->last_run_id = max_u64(s->last_run_id, s->clock_origin_us + s->now_us);
    uint64_t timeout_us = LIST_HEAD_OF(&j->gathering.applicants, applicant, link)->peer->timeout_us;
    fault why;
    if (begin_run(j, &next, timeout_us, &why) != GKV_OK)
        gathering_dismiss(&j->gathering, &why);
    else if (gathering_admit(&j->gathering, j->run, next.regrouped, s->now_us, &why) != GKV_OK)
        conclude(j, &why);
}

void job_fail(job *j, const fault *why)
{
    if (!job_live_run(j))
        return;
    conclude(j, why);
    gather(j);
}

/* Acts on a member's change of state: rounds may no longer wait for it, and the run may be over. */
static void change_state(job *j, uint32_t rank, member_state state, const fault *loss)
{
    run *r = j->run;
    r->members[rank].state = state;
    r->members[rank].changed_us = j->shard->now_us;
    fault why;
    if (rounds_reconsider(j, &why) != GKV_OK) {
        job_fail(j, &why);
        return;
    }
    if (run_finish_drain(r, j->shard->now_us))
        rounds_abandon(j);
    waiters_reconsider(j);
    if (all_gone(r))
        conclude(j, loss);
    gather(j);
}

/* `why` says all: it is what the other ranks are told. */
static void lose_member(job *j, uint32_t rank, const fault *why)
{
    run *r = j->run;
    member *m = &r->members[rank];
    if (!r->survives_loss) {
        m->state = why->status == GKV_E_LOST && !m->peer ? MEMBER_LOST : m->state;
        job_fail(j, why);
        return;
    }
    if (m->peer) {
        waiters_forget(j, m->peer);
        gathering_remove(&j->gathering, m->peer);
        peer_dismiss(m->peer, why);
        m->peer = NULL;
    }
    if (speaks_for_server(j))
        log_warn(log_of(j), "job '%s' goes on without rank %u: %s", j->name, rank, why->message);
    for (uint32_t other = 0; other < r->size; other++)
        if (r->members[other].peer && speaks_for_server(j) && j->seat.server == 0)
            peer_notice(r->members[other].peer, "going on without rank %u: %s", rank, why->message);
    change_state(j, rank, MEMBER_LOST, why);
}

void job_detach(peer *p, const fault *why)
{
    job *j = p->job;
    waiters_forget(j, p);
    gathering_remove(&j->gathering, p);
    if (p->run) {
        member *m = &p->run->members[p->rank];
        m->peer = NULL;
        fault loss;
        fault_format(&loss, GKV_E_LOST, "lost %s: %s", run_name(p->run, p->rank).text,
                     why->message);
        if (m->state != MEMBER_LEFT)
            lose_member(j, p->rank, &loss);
    }
    LIST_EACH (disk_request, e, &j->disk_requests, in_job)
        if (e->asker == p)
            e->asker = NULL;
    job_unuse(j);
}

/* The first server sees a rank die between its admission and its entry here, but only a member can
 * pass that on, and only when it ends the run. */
static void give_up_on_absentees(job *j)
{
    run *r = job_live_run(j);
    if (!r || (!r->survives_loss && run_count(r, MEMBER_ACTIVE) > 0))
        return;
    uint64_t id = r->id; /* a loss may end the run, and begin the next */
    for (uint32_t rank = 0; (r = job_live_run(j)) && r->id == id && rank < r->size; rank++) {
        const member *m = &r->members[rank];
        if (m->state == MEMBER_EXPECTED && j->shard->now_us - m->changed_us > r->timeout_us) {
            fault why;
            fault_format(&why, GKV_E_LOST, "lost rank %u: it never arrived", rank);
            lose_member(j, rank, &why);
        }
    }
}

void job_tick(job *j)
{
    give_up_on_absentees(j);
    gather(j);
    pulls_expire(j);
}

/* ---- Frames ---- */

gkv_status handle_join(message *m, fault *err)
{
    peer *p = m->from;
    applicant *a;
    TRY(applicant_new(&a, p, m->frame->call, *m->payload, p->shard->now_us, err));
    const entry *e = &a->form.entry;
    bool fits = p->run ? e->regrouped && e->rank == p->rank : !e->regrouped && !p->job;
    gkv_status status = fits ? attach(p, e, GRANT_WRITE, err)
                             : fault_protocol(err, "a request to join, out of turn");
    if (status != GKV_OK) {
        free(a);
        return status;
    }
    gathering_add(&p->job->gathering, a);
    gather(p->job);
    return GKV_OK;
}

static gkv_status enter_run(peer *p, const entry *e, fault *err)
{
    job *j = p->job;
    gathering_remove(&j->gathering, p);
    if (e->rank >= e->size || p->observer || j->is_view)
        return fault_protocol(err, "an entry as rank %u of %u", e->rank, e->size);
    if (e->run > j->last_run_id)
        TRY(begin_run(j, e, p->timeout_us, err));
    run *r = job_live_run(j);
    if (!r && e->run == j->last_run_id && j->failure.status != GKV_OK) {
        *err = j->failure;
        return err->status;
    }
    if (!r || r->id != e->run)
        return fault_set(err, GKV_E_LOST, "this run of job '%s' is over", j->name);
    if (r->size != e->size || (p->run && p->rank != e->rank))
        return fault_protocol(err, "an entry that does not fit its run");
    if (!p->run && r->members[e->rank].state != MEMBER_EXPECTED)
        return fault_set(err, GKV_E_LOST, "job '%s' has gone on without this rank %u", j->name,
                         e->rank);
    if (!p->run)
        run_seat(r, e->rank, p, j->shard->now_us);
    return GKV_OK;
}

gkv_status handle_enter(message *m, fault *err)
{
    peer *p = m->from;
    entry e;
    TRY(get_entry(&m->body, &e, err));
    if (e.run == 0 && p->job)
        return fault_protocol(err, "a change of role");
    TRY(attach(p, &e, e.run ? GRANT_WRITE : GRANT_READ, err));
    job_state state = state_of(p->job);
    if (e.run) {
        TRY(enter_run(p, &e, err));
        state = p->job->at_start;
    } else {
        p->observer = true;
        TRY(check_seat(p->job, &e, err));
    }
    writer body = {0};
    put_job_state(&body, &state);
    peer_reply(p, m->frame, &body);
    return GKV_OK;
}

gkv_status handle_drain(message *m, fault *err)
{
    (void)err;
    change_state(m->job, m->from->rank, MEMBER_DRAINING, NULL);
    return GKV_OK;
}

gkv_status handle_leave(message *m, fault *err)
{
    (void)err;
    change_state(m->job, m->from->rank, MEMBER_LEFT, NULL);
    if (!m->from->dismissed)
        peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

gkv_status handle_fail(message *m, fault *err)
{
    (void)err;
    peer *p = m->from;
    fault why;
    get_farewell(m->frame, &m->body, name_rank(p->rank, &p->who).text, &why);
    if (p->run && m->frame->flags & FLAG_EVERYONE)
        job_fail(m->job, &why);
    else if (p->run && p->run->members[p->rank].state != MEMBER_LEFT)
        lose_member(m->job, p->rank, &why);
    return GKV_OK;
}

gkv_status handle_establish(message *m, fault *err)
{
    (void)err;
    job *j = m->job;
    if (!j->birth && m->from->rights.role >= GRANT_WRITE) {
        j->birth = m->frame->offset;
        j->seat = m->from->seat;
        j->temporary = false;
    }
    return GKV_OK;
}

gkv_status handle_drop(message *m, fault *err)
{
    job *j = m->job;
    if (job_live_run(j))
        return fault_set(err, GKV_E_BUSY, "job '%s' has a live run: end it first, or abort it",
                         j->name);
    if (j->is_view || (!j->birth && !j->has_checkpoints))
        return fault_set(err, GKV_E_NOT_FOUND, "there is no job '%s'", j->name);
    if (speaks_for_server(j))
        log_info(log_of(j), "job '%s' is dropped by %s", j->name, m->from->who.name);
    wipe(j);
    if (j->shard->disk.send && m->from->seat.lane == 0)
        return job_erase_checkpoints(m, err);
    j->has_checkpoints = false;
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

gkv_status handle_evict(message *m, fault *err)
{
    job *j = m->job;
    run *r = job_live_run(j);
    uint32_t rank = get_u32(&m->body);
    const char *reason = get_text(&m->body, FAULT_MESSAGE_BYTES);
    TRY(check_read(&m->body, "eviction", err));
    if (!r)
        return fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no live run", j->name);
    fault why;
    if (rank == RANK_ANY) {
        fault_format(&why, GKV_E_ABORTED, "an operator (%s) aborted the run: %s", m->from->who.name,
                     reason);
        job_fail(j, &why);
    } else if (rank < r->size && !member_gone(&r->members[rank])) {
        fault_format(&why, GKV_E_LOST, "an operator (%s) evicted %s: %s", m->from->who.name,
                     run_name(r, rank).text, reason);
        lose_member(j, rank, &why);
    } else {
        return fault_set(err, GKV_E_NOT_FOUND, "the run of job '%s' has no rank %u", j->name, rank);
    }
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

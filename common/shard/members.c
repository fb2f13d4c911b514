#include "shard/members.h"

#include "base/text.h"
#include "shard/checkpoint.h"
#include "shard/close.h"
#include "shard/following.h"
#include "shard/pin.h"
#include "shard/restore.h"
#include "shard/round.h"
#include "shard/standing.h"
#include "shard/view.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

bool peer_may_see(const peer *p, const char *job_name)
{
    return fnmatch(p->rights.jobs, job_name, 0) == 0;
}

gkv_status check_served_here(const shard *s, const char *job_name, fault *err)
{
    const shard_config *config = &s->config;
    if (config->only_job && strcmp(config->only_job, job_name) != 0)
        return fault_protocol(err, "an entry to another job than that of the slot");
    if (config->has_map && config->has_map(config->has_map_arg, job_name))
        return fault_set(err, GKV_E_LOST,
                         "job '%s' has replicas or spare slots: open it again, with a gradkv that "
                         "knows of those",
                         job_name);
    return GKV_OK;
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
    TRY(check_served_here(p->shard, e->job, err));
    TRY(job_obtain(p->shard, e->job, e->is_view && needed == GRANT_READ, &p->job, err));
    p->job->users++;
    p->seat = e->seat;
    return GKV_OK;
}

/* A job that is only on disk has its seat too, which a run with the wrong list must not change. */
static gkv_status check_seat(const job *j, const entry *e, fault *err)
{
    const seat *at = &e->seat;
    bool on_disk = j->checkpoints.exist && !e->temporary && e->if_exists != IF_EXISTS_REPLACE;
    if (!(j->slot.history.birth || on_disk) ||
        (j->slot.seat.server == at->server && j->slot.seat.servers == at->servers))
        return GKV_OK;
    return fault_set(err, GKV_E_MISMATCH,
                     "job '%s' has this as server %u of %u, but you list it as %u of %u: give the "
                     "job's servers, in the same order, or move it by dump and load",
                     j->name, j->slot.seat.server + 1, j->slot.seat.servers, at->server + 1,
                     at->servers);
}

/* ---- What the roster's events mean for the job ---- */

static job *job_of(roster *t)
{
    return CONTAINER_OF(t, job, roster);
}

static gkv_status prepare(roster *t, const entry *e, fault *err)
{
    job *j = job_of(t);
    writes_cut_off(j);
    restore_call_off(j);
    if (!e->regrouped && (e->temporary || e->if_exists == IF_EXISTS_REPLACE))
        job_wipe(j);
    if (!e->regrouped && e->if_exists == IF_EXISTS_REPLACE)
        job_forget_checkpoints(j);
    if (!e->regrouped && e->if_exists == IF_EXISTS_FAIL && job_exists(j))
        return fault_set(err, GKV_E_EXISTS, "job '%s' exists, and if_exists=fail", j->name);
    TRY(check_seat(j, e, err));
    if (!job_exists(j)) {
        job_rewrite_history(j, (history){.birth = e->run});
        j->temporary = e->temporary;
    }
    j->slot.seat = e->seat;
    j->at_start = job_report_to(j, NULL);
    return GKV_OK;
}

static void forget(roster *t, peer *p)
{
    waiters_forget(job_of(t), p);
    pins_forget(p);
}

static gkv_status close_rounds(roster *t, fault *err)
{
    job *j = job_of(t);
    if (list_empty(&j->chores))
        TRY(rounds_reconsider(j, err));
    return list_empty(&j->chores) ? GKV_OK : GKV_E_PENDING;
}

static void end_waits(roster *t, bool drained)
{
    job_of(t)->fences += drained;
    if (drained)
        rounds_abandon(job_of(t));
    waiters_reconsider(job_of(t));
}

static void ended(roster *t, const fault *why, bool regrouped)
{
    job *j = job_of(t);
    rounds_abandon(j);
    parts_remove(&j->collectives, why);
    if (regrouped)
        return;
    job_drop_state_keys(j);
    restore_call_off(j);
    account_trim(&j->memory);
    history h = j->slot.history;
    h.failed &= why != NULL;
    job_rewrite_history(j, h);
    j->stats.failed_runs += why && roster_speaks(t);
    if (j->temporary) {
        shelf_clear(j);
        job_wipe(j);
    }
}

const roster_ops job_roster_ops = {prepare, forget, close_rounds, end_waits, ended};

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
    roster_apply(&p->job->roster, a, p->shard->now_us);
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

    if (e.run) {
        if (e.rank >= e.size || p->observer || p->job->is_view)
            return fault_protocol(err, "an entry as rank %u of %u", e.rank, e.size);
        TRY(roster_enter(&p->job->roster, p, &e, p->shard->now_us, err));

    } else {
        p->observer = true;
        p->memory = (account){p->job->memory.budget, .borrows = true};
        TRY(check_seat(p->job, &e, err));
    }
    slot_report report = e.run ? p->job->at_start : job_report_to(p->job, p);
    peer_send_report(p, m->frame, &report);
    return GKV_OK;
}

gkv_status handle_describe(message *m, fault *err)
{
    member *self = &m->from->run->members[m->from->rank];
    self->group = get_u32(&m->body);
    text_escape(self->links, sizeof self->links, get_text(&m->body, sizeof self->links - 1));
    return check_read(&m->body, "description of a rank", err);
}

gkv_status handle_drain(message *m, fault *err)
{
    (void)err;
    roster_excuse(&m->job->roster, m->from->rank, MEMBER_DRAINING, m->job->shard->now_us);
    return GKV_OK;
}

gkv_status handle_leave(message *m, fault *err)
{
    (void)err;
    history h = m->job->slot.history;
    if (h.joined == m->from->run->id) /* or the rank would not have got past its open */
        h.witnessed = h.joined;
    job_rewrite_history(m->job, h);
    roster_excuse(&m->job->roster, m->from->rank, MEMBER_LEFT, m->job->shard->now_us);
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
    else if (p->run && run_needs(p->run, p->rank))
        roster_lose(&m->job->roster, p->rank, &why, p->shard->now_us);
    return GKV_OK;
}

void job_detach(peer *p, const fault *why)
{
    job *j = p->job;
    roster_detach(&j->roster, p, why, j->shard->now_us);
    if (p->write.serial && !j->restoring.loading)
        restore_call_off(j);
    write_cut_off(p);
    view_close(j);
    subscription_end(p);
    LIST_EACH (disk_request, e, &j->checkpoints.requests, in_job)
        if (e->asker == p)
            e->asker = NULL;
    job_unuse(j);
}

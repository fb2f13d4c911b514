#include "roster/roster.h"

void roster_init(roster *t, const roster_config *config)
{
    *t = (roster){*config};
    gathering_init(&t->gathering);
}

void roster_fini(roster *t)
{
    gathering_fini(&t->gathering);
    run_free(t->run);
}

/* ---- Ending ---- */

static bool all_gone(const run *r)
{
    return run_count_gone(r) == r->size;
}

static void dismiss(roster *t, peer *p, const fault *why)
{
    t->config.ops->forget(t, p);
    gathering_remove(&t->gathering, p);
    peer_dismiss(p, why);
}

/* With a reason, the members are dismissed. */
static void end_run(roster *t, const fault *why, bool regrouped)
{
    run *r = t->run;
    r->live = false;
    /* If the run was to outlive its losses, the last one is nothing to those who have left. */
    bool spares_leavers = r->survives_loss && all_gone(r);
    for (member *m = r->members; m < r->members + r->size; m++) {
        peer *p = m->peer;
        m->peer = NULL;
        if (p)
            p->run = NULL;
        if (p && why && !spares_leavers)
            dismiss(t, p, why);
    }
    t->config.ops->ended(t, why, regrouped);
}

static void conclude(roster *t, const fault *why)
{
    t->failure.status = GKV_OK;
    if (why)
        t->failure = t->run->failure = *why;
    if (roster_speaks(t) && why)
        log_warn(t->config.log, "job '%s' failed: %s", t->config.job, why->message);
    else if (roster_speaks(t))
        log_info(t->config.log, "job '%s': every rank has closed", t->config.job);
    end_run(t, why, false);
}

/* ---- Beginning ---- */

static gkv_status begin_run(roster *t, const entry *e, uint64_t timeout_us, uint64_t now_us,
                            fault *err)
{
    if (roster_live_run(t) && e->regrouped) {
        end_run(t, NULL, true);
    } else if (roster_live_run(t)) {
        fault why;
        fault_format(&why, GKV_E_LOST, "job '%s' has been started again", t->config.job);
        conclude(t, &why);
    }
    run *r = run_new(e, timeout_us, now_us);
    gkv_status status = r ? t->config.ops->prepare(t, e, err) : fault_no_memory(err);
    if (status != GKV_OK) {
        run_free(r);
        return status;
    }
    run_free(t->run);
    t->run = r;
    t->last_run_id = r->id;
    if (roster_speaks(t))
        log_info(t->config.log, "job '%s': a run of %u ranks begins", t->config.job, r->size);
    return GKV_OK;
}

uint64_t roster_next_id(const roster *t, uint64_t now_us)
{
    return id_after(t->last_run_id, t->config.clock_origin_us + now_us);
}

/* Forms the next run, if everyone is there. */
static void form_run(roster *t, uint64_t now_us)
{
    gathering *g = &t->gathering;
    entry next;
    if (!gathering_review(g, roster_live_run(t), now_us, &next))
        return;
    next.run = id_after(next.run, roster_next_id(t, now_us));
    uint64_t timeout_us = LIST_HEAD_OF(&g->applicants, applicant, link)->peer->timeout_us;
    fault why;
    if (begin_run(t, &next, timeout_us, now_us, &why) != GKV_OK)
        gathering_dismiss(g, &why);
    else if (gathering_admit(g, t->run, next.regrouped, now_us, &why) != GKV_OK)
        conclude(t, &why);
}

void roster_apply(roster *t, applicant *a, uint64_t now_us)
{
    gathering_add(&t->gathering, a);
    if (gathering_is_full(&t->gathering, roster_live_run(t)))
        form_run(t, now_us);
}

gkv_status roster_enter(roster *t, peer *p, const entry *e, uint64_t now_us, fault *err)
{
    gathering_remove(&t->gathering, p);
    if (e->run > t->last_run_id)
        TRY(begin_run(t, e, p->timeout_us, now_us, err));
    run *r = roster_live_run(t);
    if (!r && t->run && e->run == t->run->id && t->run->failure.status != GKV_OK)
        return (*err = t->run->failure).status;
    if (!r || r->id != e->run)
        return fault_set(err, GKV_E_LOST, "this run of job '%s' is over", t->config.job);
    if (r->size != e->size || (p->run && p->rank != e->rank))
        return fault_protocol(err, "an entry that does not fit its run");
    if (!p->run && r->members[e->rank].state != MEMBER_EXPECTED)
        return fault_set(err, GKV_E_LOST, "job '%s' has gone on without this rank %u",
                         t->config.job, e->rank);
    if (!p->run)
        run_seat(r, e->rank, p, now_us);
    return GKV_OK;
}

/* ---- Members ---- */

void roster_fail(roster *t, const fault *why, uint64_t now_us)
{
    if (!roster_live_run(t))
        return;
    conclude(t, why);
    form_run(t, now_us);
}

void roster_settle(roster *t, uint64_t now_us)
{
    run *r = roster_live_run(t);
    fault why;
    gkv_status status = r ? t->config.ops->close_rounds(t, &why) : GKV_E_PENDING;
    if (status == GKV_E_PENDING)
        return;
    if (status != GKV_OK) {
        roster_fail(t, &why, now_us);
        return;
    }
    if (run_late_rounds(r) > 0 && run_count(r, MEMBER_ACTIVE) == 0)
        return;
    t->config.ops->end_waits(t, run_finish_drain(r, now_us));
    if (all_gone(r))
        conclude(t, r->last_loss.status != GKV_OK ? &r->last_loss : NULL);
    form_run(t, now_us);
}

void roster_excuse(roster *t, uint32_t rank, member_state state, uint64_t now_us)
{
    run_set_state(t->run, rank, state, now_us);
    t->run->last_loss.status = GKV_OK;
    roster_settle(t, now_us);
}

void roster_lose(roster *t, uint32_t rank, const fault *why, uint64_t now_us)
{
    run *r = t->run;
    member *m = &r->members[rank];
    if (!r->survives_loss) {
        if (why->status == GKV_E_LOST && !m->peer)
            run_set_state(r, rank, MEMBER_LOST, now_us);
        roster_fail(t, why, now_us);
        return;
    }
    if (m->peer)
        dismiss(t, m->peer, why);
    m->peer = NULL;
    if (roster_speaks(t))
        log_warn(t->config.log, "job '%s' goes on without rank %u: %s", t->config.job, rank,
                 why->message);
    for (uint32_t other = 0; other < r->size; other++)
        if (r->members[other].peer && roster_speaks(t) && t->config.seat->server == 0)
            peer_notice(r->members[other].peer, "going on without rank %u: %s", rank, why->message);
    run_set_state(r, rank, MEMBER_LOST, now_us);
    r->last_loss = *why;
    roster_settle(t, now_us);
}

void roster_detach(roster *t, peer *p, const fault *why, uint64_t now_us)
{
    t->config.ops->forget(t, p);
    gathering_remove(&t->gathering, p);
    if (!p->run)
        return;
    member *m = &p->run->members[p->rank];
    m->peer = NULL;
    fault loss;
    fault_format(&loss, GKV_E_LOST, "lost %s: %s", run_name(p->run, p->rank).text, why->message);
    if (run_needs(p->run, p->rank))
        roster_lose(t, p->rank, &loss, now_us);
}

/* The first server sees a rank die between its admission and its entry here, but only a member can
 * pass that on, and only when it ends the run. */
static void give_up_on_absentees(roster *t, uint64_t now_us)
{
    run *r = roster_live_run(t);
    if (!r || !run_count(r, MEMBER_EXPECTED) ||
        (!r->survives_loss && run_count(r, MEMBER_ACTIVE) > 0))
        return;
    uint64_t id = r->id; /* a loss may end the run, and begin the next */
    for (uint32_t rank = 0; (r = roster_live_run(t)) && r->id == id && rank < r->size; rank++) {
        const member *m = &r->members[rank];
        if (m->state == MEMBER_EXPECTED && now_us - m->changed_us > r->timeout_us) {
            fault why;
            fault_format(&why, GKV_E_LOST, "lost rank %u: it never arrived", rank);
            roster_lose(t, rank, &why, now_us);
        }
    }
}

void roster_tick(roster *t, uint64_t now_us)
{
    give_up_on_absentees(t, now_us);
    form_run(t, now_us);
}

void roster_forgive(roster *t, uint64_t pause_us, uint64_t now_us)
{
    gathering_forgive(&t->gathering, pause_us, now_us);
    run *r = roster_live_run(t);
    for (uint32_t rank = 0; r && rank < r->size; rank++)
        postpone(&r->members[rank].changed_us, pause_us, now_us);
}

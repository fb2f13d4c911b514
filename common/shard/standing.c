#include "shard/standing.h"

#include "base/text.h"
#include "shard/checkpoint.h"
#include "shard/members.h"
#include "shard/part.h"

/* ---- Reports ---- */

static bool is_written_by_others(const job *j, const peer *asker)
{
    LIST_EACH (peer, other, &j->writers, write.link)
        if (other != asker && (other->write.alone || (asker && asker->write.alone)))
            return true;
    return false;
}

static const char *find_unfinished(const slot *s)
{
    if (s->totals.unfinished == 0)
        return "";
    LIST_EACH (stored, p, &s->parts, link)
        if (p->torn == TORN_BY_OBSERVER)
            return p->name;
    return "";
}

slot_report job_report_to(const job *j, const peer *asker)
{
    const history *h = &j->slot.history;
    const gathering *g = &j->roster.gathering;
    slot_report report = {
        .birth = h->birth,
        .keys = j->slot.totals.keys,
        .clean = !h->failed,
        .touched = h->touched,
        .durable = j->shard->disk.send != NULL,
        .last_id = max_u64(j->roster.last_run_id, h->joined),
        .joined = h->joined,
        .witnessed = h->witnessed,
        .birth_offer = j->birth_offer,
        /* A run that waits only for writers lets no new one in. */
        .running =
            job_live_run(j) || (g->writer && g->writer != asker && gathering_is_full(g, NULL)),
        .written = is_written_by_others(j, asker),
        .has_checkpoints = j->checkpoints.exist,
        .forgotten = j->checkpoints.forgotten,
        .incomplete = h->incomplete,
    };
    text_escape(report.unfinished, sizeof report.unfinished, find_unfinished(&j->slot));
    return report;
}

void peer_send_report(peer *p, const frame *asked, const slot_report *report)
{
    writer body = {0};
    put_slot_report(&body, report, p->version);
    peer_reply(p, asked, &body);
}

gkv_status handle_report(message *m, fault *err)
{
    const char *name = get_text(&m->body, GKV_MAX_JOB_BYTES);
    TRY(check_read(&m->body, "request for a report", err));
    const job *j = peer_may_see(m->from, name) ? job_find(m->from->shard, name) : NULL;
    slot_report report = {.clean = true, .durable = m->from->shard->disk.send != NULL};
    if (j)
        report = job_report_to(j, m->from);
    peer_send_report(m->from, m->frame, &report);
    return GKV_OK;
}

gkv_status job_check_present(const job *j, fault *err)
{
    if (job_exists(j) && (!j->slot.history.incomplete || !list_empty(&j->writers)))
        return GKV_OK;
    slot_report report = job_report_to(j, NULL);
    report.running = report.written = false;
    condition c = condition_of(&report, 1);
    condition_explain(&c, ACTION_READ, &(condition_names){j->name, "", ""}, err);
    return err->status = c.kind == JOB_INCOMPLETE ? GKV_E_DATA : GKV_E_NOT_FOUND;
}

gkv_status job_check_action(const job *j, const peer *asker, job_action action, fault *err)
{
    slot_report report = job_report_to(j, asker);
    /* A slot with no part of any key cannot tell a job that is at rest from one that is absent. */
    report.touched |= job_exists(j) && !j->checkpoints.exist && !j->checkpoints.forgotten;
    condition c = condition_of(&report, 1);
    return condition_check(&c, action, &(condition_names){j->name, "", ""}, err);
}

/* ---- Writes ---- */

gkv_status handle_begin_write(message *m, fault *err)
{
    job *j = m->job;
    peer *p = m->from;
    if (!p->observer)
        return fault_protocol(err, "a write of its own, by a rank");
    TRY(check_served_here(j->shard, j->name, err));
    if (list_empty(&j->writers))
        j->birth_offer = roster_next_id(&j->roster, j->shard->now_us);
    p->write.alone = m->frame->flags & FLAG_EXCLUSIVE;
    slot_report report = job_report_to(j, p);
    if (!p->write.serial && !report.running && !report.written) {
        p->write.serial = ++j->next_serial;
        list_append(&j->writers, &p->write.link);
        j->roster.gathering.writer = LIST_HEAD_OF(&j->writers, peer, write.link);
    }
    peer_send_report(p, m->frame, &report);
    return GKV_OK;
}

static void end_write(peer *p)
{
    job *j = p->job;
    if (p->write.serial)
        list_remove(&p->write.link);
    p->write.serial = 0;
    p->write.alone = false;
    j->roster.gathering.writer = LIST_HEAD_OF(&j->writers, peer, write.link);
}

void write_cut_off(peer *p)
{
    if (!p->write.serial)
        return;
    LIST_EACH (part, each, &p->job->keys, link)
        if (each->data && each->written_by == p->write.serial)
            part_note(each, (change){CHANGE_TEAR, .tear = TORN_BY_OBSERVER});
    end_write(p);
}

void writes_cut_off(job *j)
{
    LIST_EACH (peer, p, &j->writers, write.link)
        write_cut_off(p);
}

static history confirmed(const job *j, const confirmation *c)
{
    history h = j->slot.history;
    h.birth = c->birth ? c->birth : h.birth;
    h.incomplete |= (c->flags & CONFIRM_INCOMPLETE) != 0;
    if (!h.birth)
        return h;
    if (!(c->flags & CONFIRM_WITNESSED))
        h.joined = max_u64(h.joined, c->id);
    h.touched |= (c->flags & CONFIRM_TOUCHED) != 0;
    if (c->flags & CONFIRM_WHOLE)
        h.failed = h.incomplete = false;
    return h;
}

gkv_status handle_confirm(message *m, fault *err)
{
    job *j = m->job;
    peer *p = m->from;
    confirmation c;
    TRY(get_confirmation(&m->body, &c, err));
    /* A run may have begun here, and cut off a write that had nothing left to do. */
    bool entitled = p->run || p->write.serial;
    if (!entitled && c.flags != (c.flags & (CONFIRM_WITNESSED | CONFIRM_END_WRITE)))
        return fault_set(err, GKV_E_BUSY, "a run of job '%s' has cut this write off", j->name);
    if (entitled && c.birth)
        j->slot.seat = p->seat;
    history h = entitled ? confirmed(j, &c) : j->slot.history;
    if (c.flags & CONFIRM_WITNESSED && h.joined >= c.id)
        h.witnessed = max_u64(h.witnessed, c.id);
    job_rewrite_history(j, h);
    if (c.flags & CONFIRM_WHOLE)
        j->roster.failure.status = GKV_OK;
    if (c.flags & CONFIRM_FINISHED && p->write.serial)
        p->write.serial = ++j->next_serial;
    if (c.flags & CONFIRM_END_WRITE) {
        end_write(p);
        roster_tick(&j->roster, j->shard->now_us);
    }
    if (entitled && c.id && !(c.flags & CONFIRM_WITNESSED) && job_exists(j) && !j->temporary)
        return job_mark_held(m, err);
    peer_reply(p, m->frame, NULL);
    return GKV_OK;
}

#include "shard/carry.h"

#include "shard/part.h"
#include "slot/carry.h"

#include <stdlib.h>

bool shard_can_be_carried(const shard *s)
{
    LIST_EACH (job, j, &s->jobs, link)
        if (j->is_view || !list_empty(&j->chores) || !list_empty(&j->backlogs) ||
            !list_empty(&j->checkpoints.requests) || j->restoring.checked)
            return false;
    return s->job_count <= 1 && list_empty(&s->busy);
}

bool endpoint_is_viewing(endpoint end)
{
    const peer *p = end.self;
    return p->job && p->job->is_view;
}

peer *carry_peer_reference(const shard_carrier *s, const peer *p)
{
    uint64_t number = carry_number(s->c, p ? p->number : 0);
    s->c->failed |= number > s->count;
    return number > 0 && carrier_is_well(s->c) ? s->ends[number - 1].self : NULL;
}

part *carry_part_reference(const shard_carrier *s, const part *p)
{
    uint64_t id = carry_number(s->c, p ? p->id : 0);
    return carrier_is_well(s->c) ? map_get(&s->job->parts, id) : NULL;
}

/* ---- The roster ---- */

static void carry_member(const shard_carrier *s, run *r, uint32_t rank)
{
    carrier *c = s->c;
    member *m = &r->members[rank];
    CARRY(c, m->state);
    m->peer = carry_peer_reference(s, m->peer);
    CARRY_TEXT(c, m->who.name);
    CARRY_TEXT(c, m->who.host);
    CARRY(c, m->who.pid);
    CARRY_TEXT(c, m->address);
    CARRY(c, m->changed_us);
    CARRY(c, m->last_push_us);
    CARRY(c, m->blamed_until_us);
    CARRY(c, m->owed_clips);
    CARRY(c, m->group);
    CARRY_TEXT(c, m->links);
    CARRY(c, r->kept_waiting_us[rank]);
}

static void carry_run(const shard_carrier *s, roster *t)
{
    carrier *c = s->c;
    uint32_t size = (uint32_t)carry_count(c, t->run ? t->run->size : 0);
    if (c->reads && size > 0 && size <= GKV_MAX_RANKS)
        t->run = run_new(&(entry){.size = size}, 0, 0);
    run *r = t->run;
    c->failed |= size > 0 && !r;
    if (!r)
        return;
    CARRY(c, r->id);
    CARRY(c, r->epoch);
    CARRY(c, r->live);
    CARRY(c, r->deterministic);
    CARRY(c, r->survives_loss);
    CARRY(c, r->timeout_us);
    for (int i = 0; i < MEMBER_STATE_COUNT; i++)
        CARRY(c, r->counts[i]);
    CARRY(c, r->relayed_rounds);
    CARRY(c, r->clipped_rounds);
    carry_fault(c, &r->last_loss);
    carry_fault(c, &r->failure);
    for (uint32_t rank = 0; rank < size; rank++)
        carry_member(s, r, rank);
}

/* The receiver makes it anew from its form. `from` stands in for the peer of a model. */
static applicant *carry_applicant(carrier *c, applicant *a, peer *from)
{
    slice form = {.data = a ? a->payload : NULL, .len = a ? a->payload_bytes : 0};
    carry_slice(c, &form);
    if (c->reads) {
        c->failed |=
            !from || !carrier_is_well(c) || applicant_new(&a, from, 0, form, 0, &(fault){0});
        slice_drop(&form);
    }
    if (!a)
        return NULL;
    CARRY(c, a->version);
    CARRY(c, a->call);
    CARRY(c, a->since_us);
    CARRY(c, a->warned_us);
    return a;
}

static void carry_roster(const shard_carrier *s, roster *t)
{
    carrier *c = s->c;
    gathering *g = &t->gathering;
    CARRY(c, t->last_run_id);
    carry_fault(c, &t->failure);
    carry_run(s, t);
    CARRY(c, g->conflict_since_us);
    g->writer = carry_peer_reference(s, g->writer);
    CARRY_EACH (c, applicant, a, &g->applicants, link) {
        a = carry_applicant(c, a, carry_peer_reference(s, a ? a->peer : NULL));
        if (a && c->reads)
            gathering_add(g, a);
    }
    if (carry_number(c, g->model != NULL))
        g->model = carry_applicant(c, g->model, &(peer){0});
    if (g->model)
        g->model->peer = NULL;
}

/* ---- Parts ---- */

static void carry_packets(carrier *c, part *p)
{
    CARRY_EACH (c, packet, kept, &p->packets, link) {
        if (!kept && (kept = pool_alloc(c->pool, sizeof *kept)))
            list_append(&p->packets, &kept->link);
        if ((c->failed = !kept))
            return;
        carry_frame(c, &kept->frame);
        carry_slice(c, &kept->payload);
    }
}

static void carry_part(carrier *c, job *j, part *p, bool is_key)
{
    char name[GKV_MAX_KEY_BYTES + 1] = "";
    carry_text(c, p ? p->name : name, sizeof name);
    uint64_t id = carry_number(c, p ? p->id : 0);
    if (!p && carrier_is_well(c) && !map_get(&j->parts, id) && (p = part_new(j, id, name, is_key)))
        part_take_data(p);
    if ((c->failed |= !p))
        return;
    CARRY(c, p->serial);
    CARRY(c, p->reserved_bytes);
    CARRY(c, p->declared_run);
    CARRY(c, p->declared_rank);
    CARRY(c, p->written_by);
    CARRY(c, p->set_in_run);
    CARRY(c, p->fences);
    CARRY(c, p->ticket);
    for (size_t i = 0; i < COUNT_OF(p->configured_by); i++)
        CARRY(c, p->configured_by[i]);
    CARRY(c, p->era);
    CARRY(c, p->rounds);
    carry_packets(c, p);
}

/* ---- Peers ---- */

static void carry_peer(const shard_carrier *s, peer *p)
{
    carrier *c = s->c;
    job *j = s->job;
    if (carry_number(c, p->job != NULL) && c->reads && j) {
        p->job = j;
        j->users++;
    }
    carry_seat(c, &p->seat);
    if (CARRY(c, p->observer) && c->reads && j)
        p->memory = (account){j->memory.budget, .borrows = true};
    carry_account(c, &p->memory);
    if (carry_number(c, p->run != NULL) && j)
        p->run = j->roster.run;
    CARRY(c, p->seated);
    CARRY(c, p->rank);
    c->failed |=
        (p->seated && p->rank >= GKV_MAX_RANKS) || (p->run && (!p->job || p->rank >= p->run->size));
    CARRY(c, p->dismissed);
    CARRY(c, p->write.alone);
    carry_fault(c, &p->backlog.ending);
    outbox_carry(c, &p->out);
}

static void carry_writers(const shard_carrier *s)
{
    CARRY_EACH (s->c, peer, p, &s->job->writers, write.link) {
        p = carry_peer_reference(s, p);
        if ((s->c->failed |= !p))
            return;
        if (CARRY(s->c, p->write.serial) && s->c->reads)
            list_append(&s->job->writers, &p->write.link);
    }
}

/* ---- The job ---- */

static void carry_generation(carrier *c, generation *g)
{
    CARRY(c, g->run);
    CARRY(c, g->sequence);
}

static void carry_start(carrier *c, slot_report *at_start)
{
    if (c->reads) {
        reader fields = get_record(&c->in);
        c->failed |= get_slot_report(&fields, at_start, &(fault){0}) != GKV_OK;
    } else {
        size_t start = put_record(c->out);
        put_slot_report(c->out, at_start, WIRE_VERSION);
        put_record_end(c->out, start);
    }
}

static void carry_job_fields(carrier *c, job *j)
{
    CARRY(c, j->temporary);
    CARRY(c, j->next_serial);
    CARRY(c, j->fences);
    CARRY(c, j->era);
    CARRY(c, j->birth_offer);
    carry_start(c, &j->at_start);
    CARRY(c, j->checkpoints.exist);
    CARRY(c, j->checkpoints.marked);
    CARRY(c, j->checkpoints.forgotten);
    carry_generation(c, &j->checkpoints.written);
    carry_fault(c, &j->checkpoints.write_failure);
    CARRY(c, j->checkpoints.failures);
    CARRY(c, j->checkpoints.newest_s);
    carry_generation(c, &j->restoring.generation);
    carry_generation(c, &j->restoring.installed);
    carry_memory(c, &j->stats, sizeof j->stats, NULL); /* which are all u64 */
}

static void carry_job(const shard_carrier *s)
{
    carrier *c = s->c;
    job *j = s->job;
    carry_account(c, &j->memory);
    carry_slot(c, &j->slot);
    CARRY_EACH (c, part, p, &j->keys, link)
        carry_part(c, j, p, true);
    CARRY_EACH (c, part, p, &j->collectives, link)
        carry_part(c, j, p, false);
    carry_job_fields(c, j);
    carry_roster(s, &j->roster);
}

void carry_shard(carrier *c, shard *s, const endpoint *ends, size_t count)
{
    shard_carrier own = {c, LIST_HEAD_OF(&s->jobs, job, link), ends, count};
    for (size_t i = 0; i < count; i++)
        ((peer *)ends[i].self)->number = i + 1;
    CARRY(c, s->clock_origin_us);
    CARRY(c, s->now_us);
    CARRY(c, s->last_journal);
    if (carry_number(c, own.job != NULL) && c->reads)
        c->failed |= job_obtain(s, s->config.only_job, false, &own.job, &(fault){0}) != GKV_OK;
    if (own.job)
        carry_job(&own);
    for (size_t i = 0; i < count && carrier_is_well(c); i++)
        carry_peer(&own, ends[i].self);
    if (own.job) {
        carry_writers(&own);
        carry_rounds(&own);
        carry_waiters(&own);
        for (size_t i = 0; i < count; i++)
            pins_carry(&own, ends[i].self);
        carry_shelf(&own);
    }
    CARRY(c, s->next_pin);
}

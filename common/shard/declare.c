/* How keys come and go.
 *
 * Every rank declares a key at its home. The home picks the creator, who creates the other parts,
 * fills them all and commits. Only then are the other ranks answered, so nobody sees half a key. */
#include "base/text.h"
#include "shard/round.h"

#include <stdio.h>

void part_describe(const part *p, part_info *out)
{
    *out = (part_info){p->name, p->first, p->len, p->version, p->birth, p->torn, p->spec};
    memcpy(out->spec.hyper, p->hyper, sizeof p->hyper);
    memcpy(out->declared.values, p->spec.hyper, sizeof p->hyper);
    for (int i = 0; i < HYPER_FIRST_FIXED; i++)
        out->declared.mask |= (uint32_t)(p->hyper[i] != p->spec.hyper[i]) << i;
    for (int i = 0; i < ARRAY_COUNT; i++)
        out->arrays |= (uint8_t)((p->arrays[i].pages != NULL) << i);
    out->steps = p->steps;
    out->loose = p->loose;
    out->adopted = p->adopted;
    out->exact = p->exact;
    out->batch = p->batch;
}

static void reply_with_key(const waiter *w, uint32_t flags)
{
    part_info info;
    part_describe(w->part, &info);
    writer body = {0};
    put_part_info(&body, &info);
    frame reply = {FRAME_REPLY,
                   .flags = flags,
                   .key = w->asked.key,
                   .call = w->asked.call,
                   .version = flags & FLAG_NEW ? w->part->ticket : 0,
                   .round = part_next_round(w->part)};
    outbox_add(&w->peer->out, &reply, &body);
}

static void note_declarer(part *p, const peer *from)
{
    p->declared_run = from->run ? from->run->id : 0;
    p->declared_rank = from->rank;
    p->ticket = 0;
}

static gkv_status compare(const waiter *w, fault *err)
{
    const part *p = w->part;
    char theirs[OPTION_VALUE_BYTES], ours[OPTION_VALUE_BYTES], who[32] = "this call";
    if (!spec_differ(&w->declared.spec, &p->spec, theirs, ours))
        return GKV_OK;
    if (w->peer->run)
        snprintf(who, sizeof who, "rank %u", w->peer->rank);
    if (w->peer->run && w->peer->run->id == p->declared_run)
        return fault_set(err, GKV_E_MISMATCH, "%s declares %s, but rank %u declared %s", who,
                         theirs, p->declared_rank, ours);
    return fault_set(err, GKV_E_MISMATCH,
                     "%s declares %s, but job '%s' has %s from before: to start afresh, open it "
                     "with if_exists=replace",
                     who, theirs, p->job->name, ours);
}

/* Imported weights have no options. They take those of the first init that fits them. */
static gkv_status adopt(part *p, const key_spec *spec, const peer *from, fault *err)
{
    if (!p->loose || p->round || spec->dim || spec->dtype != p->spec.dtype ||
        spec->len != p->spec.len)
        return GKV_OK;
    TRY(part_define(p, spec, p->first, p->len, err));
    note_declarer(p, from);
    p->loose = false;
    p->adopted = true;
    return GKV_OK;
}

static void answer(waiter *w)
{
    fault why;
    if (w->asked.flags & (FLAG_LOOKUP | FLAG_CLAIM))
        reply_with_key(w, 0);
    else if (adopt(w->part, &w->declared.spec, w->peer, &why) == GKV_OK &&
             compare(w, &why) == GKV_OK)
        reply_with_key(w, w->part->adopted ? FLAG_ADOPT : 0);
    else
        peer_refuse(w->peer, &w->asked, &why);
    waiter_free(w);
}

/* The rank whose value a new key gets. */
static uint32_t founder(const run *r)
{
    uint32_t rank = 0;
    while (rank + 1 < r->size && !member_counts(&r->members[rank]))
        rank++;
    return rank;
}

static bool may_create(const waiter *w)
{
    const peer *from = w->peer;
    return !from->run || w->asked.flags & FLAG_CLAIM || from->rank == founder(from->run);
}

static gkv_status begin_filling(part *p, const part_info *info, const peer *from, uint32_t flags,
                                fault *err)
{
    TRY(part_define(p, &info->spec, info->first, info->len, err));
    part_set_state(p, PART_FILLING);
    note_declarer(p, from);
    p->birth = info->birth;
    p->batch = BATCH_UNWRITTEN;
    p->loose = flags & FLAG_CLAIM && !p->table && info->spec.optimizer == OPTIMIZER_NONE;
    return GKV_OK;
}

static void consider_creating(waiter *w)
{
    fault why;
    if (w->asked.flags & FLAG_LOOKUP) {
        fault_format(&why, GKV_E_NOT_FOUND, "job '%s' has no such key", w->part->job->name);
    } else if (!may_create(w)) {
        return;
    } else if (begin_filling(w->part, &w->declared, w->peer, w->asked.flags, &why) == GKV_OK) {
        w->kind = WAIT_CREATE;
        w->part->ticket = ++w->part->job->next_serial;
        reply_with_key(w, FLAG_NEW);
        return;
    }
    peer_refuse(w->peer, &w->asked, &why);
    waiter_free(w);
}

void declarations_settle(part *p)
{
    LIST_EACH (waiter, w, &p->waiters, in_part) {
        if (w->kind == WAIT_DECLARE && p->state == PART_READY)
            answer(w);
        else if (w->kind == WAIT_DECLARE && p->state == PART_WANTED)
            consider_creating(w);
    }
    if (p->state == PART_WANTED && list_empty(&p->waiters))
        part_remove(p, NULL);
}

bool declarations_explain(const part *p, stall *out)
{
    const waiter *first = waiter_find(p, WAIT_DECLARE, NULL);
    const run *r = job_live_run(p->job);
    if (!first || !r || p->state != PART_WANTED)
        return false;
    char subject[GKV_MAX_KEY_BYTES + 16];
    snprintf(subject, sizeof subject, "'%s'", p->name);
    stall_init(out, p->name, 0, first->since_us);
    out->missing[out->missing_count++] = founder(r);
    stall_word(out, r, subject, "declared it");
    return true;
}

static gkv_status find_or_add(message *m, const char *name, part **out, fault *err)
{
    uint64_t id = key_id(name);
    part *p = map_get(&m->job->parts, id);
    if (p && (p->collective.kind || strcmp(p->name, name) != 0))
        return fault_set(err, GKV_E_UNSUPPORTED, "its name has the same hash as '%s': rename it",
                         p->name);
    *out = p ? p : part_new(m->job, id, name, true);
    return *out ? GKV_OK : fault_no_memory(err);
}

static gkv_status read_declaration(message *m, part_info *info, fault *err)
{
    TRY(get_part_info(&m->body, info, err));
    span here = {0};
    if (!(info->spec.dim || place_at(&m->from->seat, key_id(info->name), info->spec.len, &here)) ||
        here.first != info->first || here.len != info->len)
        return fault_protocol(err, "a part of '%s' that does not belong here", info->name);
    return GKV_OK;
}

static bool is_at_home(const message *m, const part_info *info)
{
    return info->spec.dim ? place_at(&m->from->seat, key_id(info->name), 0, &(span){0})
                          : info->first == 0;
}

gkv_status handle_declare(message *m, fault *err)
{
    part_info info = {0};
    if (m->frame->flags & FLAG_LOOKUP) {
        info.name = get_text(&m->body, GKV_MAX_KEY_BYTES);
        TRY(check_read(&m->body, "lookup", err));
    } else {
        TRY(read_declaration(m, &info, err));
    }
    if (!is_at_home(m, &info))
        return fault_protocol(err, "a declaration of '%s' away from its home", info.name);
    if (!m->job->birth)
        return fault_set(err, GKV_E_NOT_FOUND, "there is no job '%s'", m->job->name);
    part *p;
    TRY(find_or_add(m, info.name, &p, err));
    if (p->state == PART_WANTED)
        p->home = true;
    if (!p->home)
        return fault_protocol(err, "'%s' is not at home here", info.name);
    bool repeated = !m->frame->call && waiter_find(p, WAIT_DECLARE, m->from) &&
                    !waiter_find(p, WAIT_DECLARE, m->from)->asked.call;
    waiter *w = repeated ? NULL : waiter_new(WAIT_DECLARE, m->from, p, m->frame);
    if (w)
        w->declared = info;
    declarations_settle(p);
    if (repeated)
        return fault_protocol(err, "two declarations of '%s' at once", info.name);
    return w ? GKV_OK : fault_no_memory(err);
}

static gkv_status check_not_in_round(const part *p, const peer *from, fault *err)
{
    if (!round_under_way(p->round))
        return GKV_OK;
    return fault_set(err, GKV_E_ABORTED, "%s deleted key '%s' while others were pushing it",
                     name_rank(from->run ? from->rank : RANK_ANY, &from->who).text, p->name);
}

static void remove_key(part *p, const peer *from)
{
    fault why;
    if (check_not_in_round(p, from, &why) != GKV_OK) {
        job *j = p->job;
        uint64_t id = p->id;
        job_fail(j, &why);
        p = map_get(&j->parts, id);
    }
    fault_format(&why, GKV_E_NOT_FOUND, "it has been deleted");
    if (p)
        part_remove(p, &why);
}

gkv_status handle_create(message *m, fault *err)
{
    part_info info;
    TRY(read_declaration(m, &info, err));
    if (is_at_home(m, &info))
        return fault_protocol(err, "the home of '%s', created without a declaration", info.name);
    if (m->frame->flags & FLAG_ADOPT) {
        part *p = part_find(m, err);
        if (!p)
            return err->status;
        TRY(adopt(p, &info.spec, m->from, err));
        peer_reply(m->from, m->frame, NULL);
        return GKV_OK;
    }
    part *p = map_get(&m->job->parts, key_id(info.name));
    const run *r = m->from->run;
    if (p && r && p->declared_run == r->id && p->ticket > m->frame->version)
        return fault_set(err, GKV_E_LOST, "its home has gone on without this rank");
    /* The home has no such key, so a part that is here is left over from an earlier one. */
    if (p && strcmp(p->name, info.name) == 0 && !p->collective.kind)
        remove_key(p, m->from);
    if (m->from->dismissed)
        return GKV_OK;
    TRY(find_or_add(m, info.name, &p, err));
    gkv_status status = begin_filling(p, &info, m->from, m->frame->flags, err);
    p->ticket = m->frame->version;
    if (status == GKV_OK && !waiter_new(WAIT_CREATE, m->from, p, m->frame))
        status = fault_no_memory(err);
    if (status == GKV_OK)
        peer_reply(m->from, m->frame, NULL);
    else
        part_remove(p, err);
    return status;
}

gkv_status handle_commit(message *m, fault *err)
{
    part *p = map_get(&m->job->parts, m->frame->key);
    waiter *creating = p ? waiter_find(p, WAIT_CREATE, m->from) : NULL;
    if (!creating)
        return fault_set(err, GKV_E_NOT_FOUND, "it was removed while it was being created");
    if (!p->arrays[GKV_ARRAY_VALUE].pages)
        return fault_protocol(err, "a commit of '%s' before its value", p->name);
    waiter_free(creating);
    part_set_state(p, PART_READY);
    peer_reply(m->from, m->frame, NULL);
    declarations_settle(p);
    return GKV_OK;
}

/* A part that is already gone is no error: every rank may delete the same key. */
gkv_status handle_delete(message *m, fault *err)
{
    (void)err;
    part *p = map_get(&m->job->parts, m->frame->key);
    if (p && p->state != PART_WANTED && p->birth == m->frame->birth && !p->collective.kind)
        remove_key(p, m->from);
    if (!m->from->dismissed)
        peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

/* Drops the values that a lower rank has already set for the coming round. */
static void defer_to_lower_ranks(part *p, peer *from, hyper_change *change)
{
    part_next_round(p);
    for (int i = 0; i < HYPER_FIRST_FIXED; i++) {
        if (!(change->mask >> i & 1))
            continue;
        uint32_t other = p->configured_by[i] - 1U; /* RANK_ANY if nobody has */
        if (other != RANK_ANY && other != from->rank && p->hyper[i] != change->values[i] && p->home)
            peer_notice(from, "key '%s': rank %u configures %s=%s, and rank %u %s; the lower wins",
                        p->name, from->rank, hyper_name(i), text_real(change->values[i]).text,
                        other, text_real(p->hyper[i]).text);
        if (other < from->rank)
            change->mask &= ~(1U << i);
        else
            p->configured_by[i] = (uint16_t)(from->rank + 1);
    }
}

/* A member sends this after its last round has closed, and the next cannot close without it. So to
 * apply the change at once is to apply it from that round on, on every part alike. */
gkv_status handle_configure(message *m, fault *err)
{
    hyper_change change;
    TRY(get_hyper_change(&m->body, &change, err));
    part *p = part_find(m, err);
    if (!p)
        return m->frame->flags & FLAG_WANT ? err->status : GKV_OK;
    if (m->from->run && p->spec.consistency == CONSISTENCY_SYNC)
        defer_to_lower_ranks(p, m->from, &change);
    if (hyper_change_check_table(&change, &p->spec, err) != GKV_OK ||
        hyper_change_apply(&change, p->spec.optimizer, p->hyper, err) != GKV_OK ||
        part_reserve(p, err) != GKV_OK)
        return fault_prefix(err, "configuring key '%s'", p->name);
    if (m->frame->flags & FLAG_WANT)
        peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

/* Accepts what a failed run left: of one key, at a version and step that all its parts then share,
 * or with no key, of the batches that were half written. */
gkv_status handle_mend(message *m, fault *err)
{
    (void)err;
    peer_reply(m->from, m->frame, NULL);
    if (m->frame->key == 0) {
        LIST_EACH (part, each, &m->job->keys, link)
            each->batch = BATCH_UNWRITTEN;
        return GKV_OK;
    }
    part *p = map_get(&m->job->parts, m->frame->key);
    if (p && p->state == PART_READY && !part_in_flux(p)) {
        p->version = m->frame->version;
        p->steps = m->frame->offset;
        p->torn = false;
        part_drop_packets(p);
    }
    return GKV_OK;
}

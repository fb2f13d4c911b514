#include "shard/declare.h"

#include "base/text.h"
#include "shard/round.h"
#include "shard/rows.h"
#include "shard/standing.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void reply_with_key(const waiter *w, uint32_t flags)
{
    part_info info;
    stored_describe(w->part->data, &info);
    writer body = {0};
    put_part_info(&body, &info);
    frame reply = {FRAME_REPLY,
                   .flags = flags,
                   .key = w->asked.key,
                   .call = w->asked.call,
                   .ticket = flags & FLAG_NEW ? w->part->ticket : 0,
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
    if (!spec_differ(&w->declared.spec, &p->data->spec, theirs, ours))
        return GKV_OK;
    if (w->peer->run)
        snprintf(who, sizeof who, "rank %u", w->peer->rank);
    if (w->peer->run && w->peer->run->id == p->declared_run)
        return fault_set(err, GKV_E_MISMATCH, "%s declares %s, but rank %u declared %s", who,
                         theirs, p->declared_rank, ours);
    return fault_set(err, GKV_E_MISMATCH,
                     "%s declares %s, but job '%s' has %s from before: declare that, or use "
                     "another job; if_exists=replace deletes this one, with its checkpoints",
                     who, theirs, p->job->name, ours);
}

/* A table that has outgrown its servers takes a max_rows from a later run's first declaration. */
static gkv_status adopt_bound(part *p, const key_spec *spec, peer *from, fault *err)
{
    const stored *data = p->data;
    key_spec present = data->spec;
    present.max_rows = spec->max_rows;
    char unused[2][OPTION_VALUE_BYTES];
    bool settled = data->home && from->run && p->declared_run == from->run->id;
    if (settled || spec_differ(spec, &present, unused[0], unused[1]))
        return GKV_OK;
    if (data->home)
        note_declarer(p, from);
    if (spec->max_rows == data->spec.max_rows)
        return GKV_OK;
    if (data->home)
        peer_notice(from, "table '%s' had max_rows=%" PRId64 ", and now has %" PRId64, p->name,
                    data->spec.max_rows, spec->max_rows);
    return rows_bound(p, spec->max_rows, err);
}

/* Imported weights have no options. They take those of the first init that fits them. */
static gkv_status adopt(part *p, const key_spec *spec, peer *from, fault *err)
{
    if (p->data->table)
        return adopt_bound(p, spec, from, err);
    if (!p->data->loose || p->round || spec->dim || spec->dtype != p->data->spec.dtype ||
        spec->len != p->data->spec.len)
        return GKV_OK;
    TRY(part_apply(p, (change){CHANGE_ADOPT, .spec = spec}, err));
    note_declarer(p, from);
    return GKV_OK;
}

static void answer(waiter *w)
{
    fault why;
    bool is_known =
        spec_check_version(w->part->name, &w->part->data->spec, w->peer->version, &why) == GKV_OK;
    if (is_known && w->asked.flags & (FLAG_LOOKUP | FLAG_CLAIM))
        reply_with_key(w, 0);
    else if (is_known && adopt(w->part, &w->declared.spec, w->peer, &why) == GKV_OK &&
             compare(w, &why) == GKV_OK)
        reply_with_key(w, w->part->data->adopted ? FLAG_ADOPT : 0);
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

static gkv_status begin_filling(part *p, const part_info *asked, bool home, const peer *from,
                                uint32_t flags, fault *err)
{
    const key_spec *spec = &asked->spec;
    definition d = {p->id,
                    home,
                    {p->name, asked->first, asked->len, .birth = asked->birth, .spec = *spec,
                     .loose = flags & FLAG_CLAIM && !spec->dim && spec->optimizer == OPTIMIZER_NONE,
                     .batch = BATCH_UNWRITTEN}};
    TRY(part_define(p, (change){CHANGE_CREATE, .definition = &d}, err));
    note_declarer(p, from);
    p->fences = p->job->fences;
    return GKV_OK;
}

static void consider_creating(waiter *w)
{
    fault why;
    if (w->asked.flags & FLAG_LOOKUP) {
        fault_format(&why, GKV_E_NOT_FOUND, "job '%s' has no such key", w->part->job->name);
    } else if (!may_create(w)) {
        return;
    } else if (begin_filling(w->part, &w->declared, true, w->peer, w->asked.flags, &why) ==
               GKV_OK) {
        waiter_become(w, WAIT_CREATE);
        w->part->ticket = ++w->part->job->next_serial;
        reply_with_key(w, FLAG_NEW);
        return;
    }
    peer_refuse(w->peer, &w->asked, &why);
    waiter_free(w);
}

static void consider(waiter *w)
{
    if (part_is_ready(w->part))
        answer(w);
    else if (!w->part->data)
        consider_creating(w);
}

static void remove_if_unwanted(part *p)
{
    if (!p->data && list_empty(&p->waiters))
        part_remove(p, NULL);
}

void declarations_settle(part *p)
{
    LIST_EACH (waiter, w, &p->waiters, in_part)
        if (w->kind == WAIT_DECLARE)
            consider(w);
    remove_if_unwanted(p);
}

bool declarations_explain(const part *p, stall *out)
{
    const waiter *first = waiter_find(p, WAIT_DECLARE, NULL);
    const run *r = job_live_run(p->job);
    if (!first || !r || p->data)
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
    if (p && (!part_is_key(p) || strcmp(p->name, name) != 0))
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
    TRY(job_check_present(m->job, err));
    part *p;
    TRY(find_or_add(m, info.name, &p, err));
    if (p->data && !p->data->home)
        return fault_protocol(err, "'%s' is not at home here", info.name);
    bool repeated = !m->frame->call && waiter_find(p, WAIT_DECLARE, m->from);
    waiter *w = repeated ? NULL : waiter_new(WAIT_DECLARE, m->from, p, m->frame);
    if (w) {
        w->declared = info;
        consider(w);
    }
    remove_if_unwanted(p);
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
    if (p && r && p->declared_run == r->id && p->ticket > m->frame->ticket)
        return fault_set(err, GKV_E_LOST, "its home has gone on without this rank");
    /* The home has no such key, so a part that is here is left over from an earlier one. */
    if (p && strcmp(p->name, info.name) == 0 && part_is_key(p))
        remove_key(p, m->from);
    if (m->from->dismissed)
        return GKV_OK;
    TRY(find_or_add(m, info.name, &p, err));
    gkv_status status = begin_filling(p, &info, false, m->from, m->frame->flags, err);
    p->ticket = m->frame->ticket;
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
    if (!p->data->arrays[GKV_ARRAY_VALUE].pages)
        return fault_protocol(err, "a commit of '%s' before its value", p->name);
    waiter_free(creating);
    part_note(p, (change){CHANGE_COMMIT});
    peer_reply(m->from, m->frame, NULL);
    declarations_settle(p);
    return GKV_OK;
}

/* A part that is already gone is no error: every rank may delete the same key, and one may have
 * made the next of that name by now. But not before a barrier that the sender has passed too. */
gkv_status handle_delete(message *m, fault *err)
{
    part *p = map_get(&m->job->parts, m->frame->key);
    const stored *data = p && part_is_key(p) ? p->data : NULL;
    if (data && data->birth == m->frame->birth)
        remove_key(p, m->from);
    else if (data && data->home && m->from->version >= 2 && p->fences < m->job->fences)
        return fault_set(err, GKV_E_NOT_FOUND, "it has been replaced");
    if (!m->from->dismissed)
        peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

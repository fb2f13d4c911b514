#include "shard/following.h"
#include "shard/carry.h"

#include <stdlib.h>

#define FULL_REPLY_BYTES (FRAME_MAX_PAYLOAD_BYTES - FULL_PAGE_BYTES - 64 * KIB)
#define MOST_UNREAD_PAGE_BYTES (256 * MIB)
#define MOST_LISTED_FOLLOWERS 1024

typedef struct subscription {
    peer *peer;
    publication *to;
    list link;
    bool follows;
    uint64_t history, version; /* that a follower has */
    edition *pinned[2];
    frame waiting; /* its type is 0 unless a LOOK has yet to be answered */
} subscription;

/* ---- Looking ---- */

static gkv_status subscribe(peer *p, const char *name, fault *err)
{
    if (p->subscription)
        return strcmp(p->subscription->to->name, name) == 0
                   ? GKV_OK
                   : fault_protocol(err, "a change of publication");
    publication *to;
    TRY(publication_obtain(p->job, name, &to, err));
    subscription *s = p->subscription = malloc(sizeof *s);
    if (!s) {
        publication_tidy(to);
        return fault_no_memory(err);
    }
    *s = (subscription){p, to};
    list_append(&to->subscribers, &s->link);
    return GKV_OK;
}

gkv_status subscribed_publication(const message *m, publication **out, fault *err)
{
    if (!m->from->subscription)
        return fault_protocol(err, "a frame of type %u before a look", m->frame->type);
    const publication *p = *out = m->from->subscription->to;
    const seat *at = &m->from->seat;
    if (!publication_is_stocked(p) ||
        (p->seat.server == at->server && p->seat.servers == at->servers))
        return GKV_OK;
    return fault_set(err, GKV_E_MISMATCH,
                     "it has a server as number %u of %u, which you list as %u of %u: give the "
                     "servers that it was published to, in the same order",
                     p->seat.server + 1, p->seat.servers, at->server + 1, at->servers);
}

static edition *sealed_draft(const publication *p)
{
    return p->state == DRAFT_SEALED ? p->draft : NULL;
}

static edition_info info_of(const edition *e)
{
    return e ? e->info : (edition_info){0};
}

static void answer_look(subscription *s)
{
    if (!s->waiting.type)
        return;
    const publication *p = s->to;
    writer body = {0};
    put_sighting(&body, &(sighting){p->last_serial, info_of(p->current), info_of(sealed_draft(p))});
    if (!s->peer->dismissed)
        peer_reply(s->peer, &s->waiting, &body);
    writer_fini(&body);
    s->waiting.type = 0;
}

static void pin_editions(subscription *s, edition *current, edition *sealed)
{
    edition_unpin(s->pinned[0]);
    edition_unpin(s->pinned[1]);
    s->pinned[0] = edition_pin(current);
    s->pinned[1] = edition_pin(sealed);
}

gkv_status handle_look(message *m, fault *err)
{
    uint8_t how = get_u8(&m->body);
    const char *name = get_text(&m->body, GKV_MAX_KEY_BYTES);
    uint64_t history_id = get_u64(&m->body), version = get_u64(&m->body);
    m->body.failed |= !*name || !m->from->observer;
    TRY(check_read(&m->body, "look at a publication", err));
    publication *p;
    TRY(subscribe(m->from, name, err));
    TRY(subscribed_publication(m, &p, err));

    subscription *s = m->from->subscription;
    answer_look(s);
    s->follows = how & LOOK_FOLLOWS;
    s->history = history_id;
    s->version = version;
    s->waiting = *m->frame;
    pin_editions(s, how & LOOK_PINS ? p->current : NULL, how & LOOK_PINS ? sealed_draft(p) : NULL);
    if (!(how & LOOK_WAITS) || (p->current && p->current->info.serial != m->frame->serial))
        answer_look(s);
    return GKV_OK;
}

void followers_notify(publication *p)
{
    LIST_EACH (subscription, s, &p->subscribers, link)
        answer_look(s);
}

void subscription_end(peer *p)
{
    subscription *s = p->subscription;
    if (!s)
        return;
    pin_editions(s, NULL, NULL);
    if (s->to->drafter == p && s->to->state == DRAFT_OPEN)
        publication_drop_draft(s->to);
    list_remove(&s->link);
    publication_tidy(s->to);
    free(s);
    p->subscription = NULL;
}

void subscribers_dismiss(job *j, const fault *why)
{
    LIST_EACH (publication, p, &j->shelf.all, link)
        LIST_EACH (subscription, s, &p->subscribers, link)
            if (!s->peer->dismissed)
                peer_dismiss(s->peer, why);
}

/* ---- To another process ---- */

/* The places where a pin may find its edition: 1 and 2, and then among the retired. */
static edition *edition_at(const publication *p, uint64_t place)
{
    if (place <= 2)
        return place == 1 ? p->current : p->draft;
    LIST_EACH (edition, e, &p->job->shelf.press.retired, link)
        if (place-- == 3)
            return e;
    return NULL;
}

static uint64_t place_of(const publication *p, const edition *e)
{
    for (uint64_t place = 1; e && (place <= 2 || edition_at(p, place)); place++)
        if (edition_at(p, place) == e)
            return place;
    return 0;
}

/* One that has been revoked is in no place, and has nothing to share. */
static void carry_pin(carrier *c, publication *p, edition **pinned)
{
    uint64_t place = carry_number(c, place_of(p, *pinned));
    edition *e = place ? edition_at(p, place) : edition_carry(c, &p->job->shelf.press, *pinned);
    if (c->reads)
        *pinned = edition_pin(e);
    if (c->reads && !place)
        edition_release(e);
}

void subscriptions_carry(const shard_carrier *s, publication *p)
{
    carrier *c = s->c;
    CARRY_EACH (c, subscription, own, &p->subscribers, link) {
        peer *who = carry_peer_reference(s, own ? own->peer : NULL);
        if ((c->failed |= !who || !who->job || subscribe(who, p->name, &(fault){0}) != GKV_OK))
            return;
        own = who->subscription;
        CARRY(c, own->follows);
        CARRY(c, own->history);
        CARRY(c, own->version);
        carry_frame(c, &own->waiting);
        for (size_t i = 0; i < COUNT_OF(own->pinned); i++)
            carry_pin(c, p, &own->pinned[i]);
    }
}

/* ---- Reading pages ---- */

static gkv_status find_pinned(const message *m, const edition **out, fault *err)
{
    const subscription *s = m->from->subscription;
    for (size_t i = 0; s && i < COUNT_OF(s->pinned); i++) {
        const edition *e = *out = s->pinned[i];
        if (e && e->info.serial == m->frame->serial)
            return e->revoked
                       ? fault_set(err, GKV_E_BUSY,
                                   "a server had no room to keep the version for this reader")
                       : GKV_OK;
    }
    return fault_protocol(err, "a read of an edition that is not pinned");
}

static gkv_status find_page(const edition *e, uint64_t id, const revision **out, fault *err)
{
    *out = map_get(&e->pages, id);
    return *out ? GKV_OK : fault_set(err, GKV_E_DATA, "a server lacks one of its pages");
}

/* For a reader that has the page with that digest. */
static void put_update(writer *w, const revision *page, uint64_t held_digest)
{
    uint32_t count = 0;
    for (uint64_t digest = page->digest; digest != held_digest;
         digest = page->deltas[page->delta_count - ++count].base_digest) {
        if (count == page->delta_count) {
            bool is_small = page->shape.bytes <= SMALL_PAGE_BYTES;
            put_u8(w, is_small ? READ_WHOLE : READ_ALONE);
            put_bytes(w, page->values.data, is_small ? page->values.len : 0);
            return;
        }
    }
    put_u8(w, (uint8_t)count);
    for (const page_delta *d = page->deltas + page->delta_count - count; count-- > 0; d++) {
        put_u32(w, (uint32_t)d->bytes.len);
        put_bytes(w, d->bytes.data, d->bytes.len);
    }
}

static gkv_status put_updates(writer *w, const edition *e, reader *wanted, fault *err)
{
    for (size_t count = 0; wanted->len > 0; count++) {
        uint64_t id = get_u64(wanted), held_digest = get_u64(wanted);
        const revision *page;
        wanted->failed |= count == MOST_BATCH_PAGES;
        TRY(check_read(wanted, "list of pages", err));
        TRY(find_page(e, id, &page, err));
        if (w->len < FULL_REPLY_BYTES)
            put_update(w, page, held_digest);
        else
            put_u8(w, READ_LATER);
    }
    return GKV_OK;
}

gkv_status handle_read(message *m, fault *err)
{
    const edition *e;
    outbox *out = &m->from->out;
    if (out->value_bytes > MOST_UNREAD_PAGE_BYTES)
        return fault_protocol(err, "the client keeps asking and does not read the answers");
    TRY(find_pinned(m, &e, err));
    if (m->frame->flags & FLAG_WANT) {
        const revision *page;
        TRY(find_page(e, m->frame->key, &page, err));
        outbox_add_values(out, &(frame){FRAME_REPLY, .call = m->frame->call},
                          slice_ref(page->values), (packing){0});
        return GKV_OK;
    }
    writer body = {0};
    gkv_status status = put_updates(&body, e, &m->body, err);
    if (status == GKV_OK)
        peer_reply(m->from, m->frame, &body);
    writer_fini(&body);
    return status;
}

/* ---- Listing ---- */

static bool is_listed(const publication *p)
{
    return p->current && publication_at_home(p);
}

static void each_follower(const publication *p, void (*visit)(void *arg, const follower_view *f),
                          void *arg)
{
    size_t count = 0;
    LIST_EACH (subscription, s, &p->subscribers, link) {
        bool has_version = s->history == p->current->info.history;
        if (s->follows && count++ < MOST_LISTED_FOLLOWERS)
            visit(arg, &(follower_view){s->peer->who.name, s->peer->address,
                                        has_version ? s->version : 0});
    }
}

static void put_follower(void *arg, const follower_view *f)
{
    put_text(arg, f->name);
    put_text(arg, f->address);
    put_u64(arg, f->version);
}

/* Describes the next few after a name. An empty reply means that there are no more. */
gkv_status handle_publications(message *m, fault *err)
{
    const char *after = get_text(&m->body, GKV_MAX_KEY_BYTES);
    TRY(check_read(&m->body, "request for publications", err));
    writer body = {0};
    LIST_EACH (publication, p, &m->job->shelf.all, link) {
        if (body.len > 256 * KIB || !is_listed(p) || strcmp(p->name, after) <= 0)
            continue;
        put_text(&body, p->name);
        put_edition_info(&body, &p->current->info);
        size_t start = put_record(&body);
        each_follower(p, put_follower, &body);
        put_record_end(&body, start);
    }
    peer_reply(m->from, m->frame, &body);
    return GKV_OK;
}

void shard_each_publication(const shard *s, const publication_visitor *v)
{
    LIST_EACH (job, j, &s->jobs, link) {
        LIST_EACH (publication, p, &j->shelf.all, link) {
            if (!is_listed(p))
                continue;
            v->publication(v->arg, j->name, p->name, &p->current->info);
            each_follower(p, v->follower, v->arg);
        }
    }
}

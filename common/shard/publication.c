#include "shard/publication.h"

#include "shard/carry.h"
#include "shard/disk_requests.h"
#include "shard/following.h"
#include "slot/carry.h"

#include <stdlib.h>

void shelf_init(job *j)
{
    j->shelf.press = (press){&j->shard->tools, &j->shard->delta_coder, {j->memory.budget}};
    list_init(&j->shelf.press.retired);
    list_init(&j->shelf.all);
}

void shelf_clear(job *j)
{
    LIST_EACH (publication, p, &j->shelf.all, link) {
        publication_clear(p);
        publication_tidy(p);
    }
}

publication *publication_find(const job *j, uint64_t id)
{
    LIST_EACH (publication, p, &j->shelf.all, link)
        if (p->id == id)
            return p;
    return NULL;
}

gkv_status publication_obtain(job *j, const char *name, publication **out, fault *err)
{
    publication *p = *out = publication_find(j, publication_id(name));
    if (p && strcmp(p->name, name) != 0)
        return fault_set(err, GKV_E_EXISTS, "its name has the same hash as '%s'", p->name);
    if (p)
        return GKV_OK;
    size_t name_bytes = strlen(name) + 1;
    p = *out = calloc(1, sizeof *p + name_bytes);
    if (!p)
        return fault_no_memory(err);
    p->job = j;
    p->id = publication_id(name);
    memcpy(p->name, name, name_bytes);
    list_init(&p->subscribers);
    publication *after = LIST_HEAD_OF(&j->shelf.all, publication, link);
    while (after && strcmp(after->name, name) < 0)
        after = LIST_AFTER(&j->shelf.all, after, publication, link);
    list_append(after ? &after->link : &j->shelf.all, &p->link);
    return GKV_OK;
}

void publication_tidy(publication *p)
{
    if (publication_is_stocked(p) || !list_empty(&p->subscribers))
        return;
    list_remove(&p->link);
    free(p);
}

static void replace(publication *p, edition **place, edition *e)
{
    p->job->shelf.stocked -= publication_is_stocked(p);
    edition_release(*place);
    *place = e;
    p->job->shelf.stocked += publication_is_stocked(p);
}

void publication_drop_draft(publication *p)
{
    replace(p, &p->draft, NULL);
    p->draft_files = (file_chain){0};
    p->drafter = NULL;
}

static void drop_current(publication *p)
{
    replace(p, &p->current, NULL);
    p->current_files = (file_chain){0};
}

void publication_clear(publication *p)
{
    publication_drop_draft(p);
    drop_current(p);
}

gkv_status publication_draft(publication *p, const edition_info *info, seat at, fault *err)
{
    if (!publication_is_stocked(p) && p->job->shelf.stocked >= GKV_MAX_PUBLICATIONS)
        return fault_set(err, GKV_E_MEMORY, "job '%s' has its limit of %d publications",
                         p->job->name, GKV_MAX_PUBLICATIONS);
    edition *e = edition_new(&p->job->shelf.press, info);
    if (!e)
        return fault_no_memory(err);
    publication_promote(p, info->base);
    publication_drop_draft(p);
    if (p->current && p->current->info.serial != info->base)
        drop_current(p);
    replace(p, &p->draft, e);
    p->state = DRAFT_OPEN;
    p->seat = at;
    p->last_serial = info->serial;
    return GKV_OK;
}

void publication_seal(publication *p)
{
    p->state = DRAFT_SEALED;
    p->drafter = NULL;
    if (publication_at_home(p))
        publication_promote(p, p->draft->info.serial);
}

/* If this fails, the next version's pruning makes up for it. */
static void prune_files(publication *p)
{
    disk_request *e = publication_disk_request(p, DISK_PRUNE_EDITIONS);
    if (!e)
        return;
    e->filing.serial = p->current->info.serial;
    e->filing.first_serial = p->current_files.first_serial;
    disk_request_send(e, NULL);
}

void publication_promote(publication *p, uint64_t serial)
{
    if (!p->draft || p->state != DRAFT_SEALED || p->draft->info.serial != serial)
        return;
    replace(p, &p->current, edition_hold(p->draft));
    p->current_files = p->draft_files;
    publication_drop_draft(p);
    if (p->current_files.first_serial)
        prune_files(p);
    followers_notify(p);
}

/* ---- To another process ---- */

static void carry_file_chain(carrier *c, file_chain *chain)
{
    CARRY(c, chain->first_serial);
    CARRY(c, chain->length);
    CARRY(c, chain->changed_bytes);
}

static void carry_publication(const shard_carrier *s, publication *p)
{
    carrier *c = s->c;
    char name[GKV_MAX_KEY_BYTES + 1] = "";
    carry_text(c, p ? p->name : name, sizeof name);
    if (!p && (c->failed |= publication_obtain(s->job, name, &p, &(fault){0}) != GKV_OK))
        return;
    edition **places[] = {&p->current, &p->draft};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        edition *e = edition_carry(c, &s->job->shelf.press, *places[i]);
        if (c->reads)
            replace(p, places[i], e);
    }
    carry_seat(c, &p->seat);
    CARRY(c, p->last_serial);
    carry_file_chain(c, &p->current_files);
    carry_file_chain(c, &p->draft_files);
    CARRY(c, p->state);
    p->drafter = carry_peer_reference(s, p->drafter);
    subscriptions_carry(s, p);
}

void carry_shelf(const shard_carrier *s)
{
    shelf *own = &s->job->shelf;
    own->press.memory.forced = true;
    CARRY_EACH (s->c, edition, e, &own->press.retired, link) {
        e = edition_carry(s->c, &own->press, e);
        if (s->c->reads)
            edition_release(edition_pin(e)); /* pinned until its readers have come */
    }
    CARRY_EACH (s->c, publication, p, &own->all, link)
        carry_publication(s, p);
    LIST_EACH (edition, e, &own->press.retired, link)
        if (s->c->reads)
            edition_unpin(e);
    own->press.memory.forced = false;
}

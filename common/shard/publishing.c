#include "shard/publishing.h"

#include "shard/disk_requests.h"
#include "shard/following.h"

/* So that a daemon soon has read them when it starts. */
#define LONGEST_FILE_CHAIN 64

static gkv_status refuse_overtaken(fault *err)
{
    return fault_set(err, GKV_E_BUSY,
                     "another publisher has begun a version, or it has been removed");
}

/* The home numbers the edition that a publisher asks for. */
static edition_info allot(const publication *p, uint64_t least_serial)
{
    const shard *s = p->job->shard;
    uint64_t last_serial = max_u64(least_serial, p->last_serial + 1) - 1;
    uint64_t serial = id_after(last_serial, s->clock_origin_us + s->now_us);
    if (!p->current)
        return (edition_info){serial, .history = serial, .version = 1};
    const edition_info *last = &p->current->info;
    return (edition_info){serial, last->serial, last->history, last->version + 1};
}

/* A draft that is being filed may count after a crash, so nothing can take its place meanwhile. The
 * publisher is then given no edition, and asks again. */
gkv_status handle_draft(message *m, fault *err)
{
    publication *p;
    edition_info info = get_edition_info(&m->body);
    m->body.failed |= info.serial <= info.base || info.serial > INT64_MAX;
    TRY(check_read(&m->body, "draft", err));
    TRY(subscribed_publication(m, &p, err));
    if (p->draft && p->state == DRAFT_FILING) {
        info = (edition_info){0};
    } else {
        if (is_publication_home(p->id, &m->from->seat))
            info = allot(p, info.serial);
        else if (info.serial < p->last_serial)
            return refuse_overtaken(err);
        TRY(publication_draft(p, &info, m->from->seat, err));
        p->drafter = m->from;
    }
    writer body = {0};
    put_edition_info(&body, &info);
    peer_reply(m->from, m->frame, &body);
    return GKV_OK;
}

static gkv_status find_open_draft(const message *m, publication **out, fault *err)
{
    TRY(subscribed_publication(m, out, err));
    const publication *p = *out;
    bool is_open = p->draft && p->state == DRAFT_OPEN && p->draft->info.serial == m->frame->serial;
    return is_open ? GKV_OK : refuse_overtaken(err);
}

/* Notes for each page whether it was missed. */
static gkv_status stage_pages(message *m, publication *p, writer *misses, fault *err)
{
    const seat *at = &p->seat;
    for (uint64_t bytes = 0; m->body.len > 0;) {
        page_record page;
        bool missed;
        TRY(get_page_record(&m->body, &page, err));
        page.data = get_bytes(&m->body, page.len_bytes);
        bytes += page.shape.bytes;
        m->body.failed |= bytes > MOST_BATCH_BYTES || misses->len == MOST_BATCH_PAGES ||
                          row_server(page.id, at->servers) != at->server ||
                          row_lane(page.id, at->lanes) != at->lane;
        TRY(check_read(&m->body, "batch of pages", err));
        TRY(edition_add(p->draft, p->current, &page, &missed, err));
        put_u8(misses, missed);
    }
    return GKV_OK;
}

gkv_status handle_stage(message *m, fault *err)
{
    publication *p;
    TRY(find_open_draft(m, &p, err));
    uint8_t room[MOST_BATCH_PAGES];
    writer misses = WRITER_ON(room);
    TRY(stage_pages(m, p, &misses, err));
    peer_reply(m->from, m->frame, &misses);
    return GKV_OK;
}

static void after_filing(disk_request *e)
{
    publication *p = publication_find(e->owner, publication_id(e->filing.name));
    bool is_wanted = p && p->draft == e->filing.edition;
    edition_release(e->filing.edition);
    if (!is_wanted) {
        refuse_overtaken(&e->error);
    } else if (e->error.status == GKV_OK) {
        publication_seal(p);
    } else {
        publication_drop_draft(p);
        publication_tidy(p);
    }
}

/* Its changes go after those before them, until all the pages would be less to read. */
static file_chain extend_chain(const publication *p)
{
    file_chain chain = p->current_files;
    chain.length++;
    chain.changed_bytes += p->draft->changed_bytes;
    if (chain.first_serial && chain.length < LONGEST_FILE_CHAIN &&
        chain.changed_bytes <= p->draft->page_bytes / 2)
        return chain;
    return (file_chain){p->draft->info.serial};
}

static gkv_status file_draft(const message *m, publication *p, fault *err)
{
    disk_request *e = publication_disk_request(p, DISK_WRITE_EDITION);
    if (!e)
        return fault_no_memory(err);
    p->state = DRAFT_FILING;
    p->draft_files = extend_chain(p);
    e->filing.edition = edition_hold(p->draft);
    e->filing.serial = p->draft->info.serial;
    e->filing.first_serial = p->draft_files.first_serial;
    e->asker = m->from;
    e->asked = *m->frame;
    disk_request_send(e, after_filing);
    return GKV_OK;
}

gkv_status handle_seal(message *m, fault *err)
{
    publication *p;
    edition_info told = get_edition_info(&m->body);
    TRY(check_read(&m->body, "seal", err));
    TRY(find_open_draft(m, &p, err));
    const shard *s = m->job->shard;
    edition_info *info = &p->draft->info;
    info->time_s = shard_calendar_s(s);
    info->tensor_count = told.tensor_count;
    info->tensor_bytes = told.tensor_bytes;
    info->manifest_bytes = told.manifest_bytes;
    info->manifest_digest = told.manifest_digest;
    if (s->disk.send && !m->job->temporary)
        return file_draft(m, p, err);
    publication_seal(p);
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

gkv_status handle_promote(message *m, fault *err)
{
    publication *p;
    TRY(subscribed_publication(m, &p, err));
    publication_promote(p, m->frame->serial);
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

/* Only the last of a frame's requests answers it, so one that fails before is logged. */
static void after_erasing(disk_request *e)
{
    if (e->error.status != GKV_OK && !e->asker)
        log_error(e->owner->shard->config.log, "job '%s': %s", e->job, e->error.message);
}

/* Each request to the disk is sent when the next has been made, and `*last` is left over. */
static gkv_status withdraw(publication *p, disk_request **last, fault *err)
{
    if (p->job->shard->disk.send) {
        disk_request *e = publication_disk_request(p, DISK_ERASE_EDITIONS);
        if (!e)
            return fault_no_memory(err);
        if (*last)
            disk_request_send(*last, after_erasing);
        *last = e;
    }
    publication_clear(p);
    publication_tidy(p);
    return GKV_OK;
}

/* An empty name stands for all of the job's. */
gkv_status handle_unpublish(message *m, fault *err)
{
    const char *name = get_text(&m->body, GKV_MAX_KEY_BYTES);
    TRY(check_read(&m->body, "name of a publication", err));
    gkv_status status =
        fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no publication '%s'", m->job->name, name);
    disk_request *last = NULL;
    LIST_EACH (publication, p, &m->job->shelf.all, link)
        if (status != GKV_E_MEMORY && publication_is_stocked(p) &&
            (!*name || strcmp(name, p->name) == 0))
            status = withdraw(p, &last, err);
    if (last) {
        last->asker = status == GKV_OK ? m->from : NULL;
        last->asked = *m->frame;
        disk_request_send(last, after_erasing);
    } else if (status == GKV_OK) {
        peer_reply(m->from, m->frame, NULL);
    }
    return status;
}

/* A primary's side of the link to its backup: the seed, the log, and what the backup has got. */
#include "replica/state.h"

#include "shard/carry.h"

#define FULL_LOG_BYTES (64 * KIB)

/* Of a log that waits behind the seed. Beyond this, training waits too. */
#define MOST_BACKLOG_BYTES (256 * MIB)

bool answers_wait(const replica *r)
{
    const tether *t = &r->tether;
    return t->holds || t->frames.bytes > t->seed_bytes + MOST_BACKLOG_BYTES;
}

static void cut_for_memory(replica *r)
{
    tether_cut(r, &(fault){GKV_E_MEMORY, "the primary ran out of memory"});
}

static void queue_text(replica *r, frame f, const uint8_t *text, size_t len)
{
    slice copy;
    if (!slice_copy(r->pool, text, len, &copy) ||
        !frame_queue_add(&r->tether.frames, r->pool, &f, copy))
        cut_for_memory(r);
}

/* ---- The log ---- */

static void flush_log(replica *r)
{
    writer *text = &r->tether.text;
    if (text->len > 0)
        queue_text(r, (frame){FRAME_LOG}, text->data, text->len);
    text->len = 0;
    r->tether.blob_bytes = 0;
}

bool log_begin(replica *r, log_kind kind, carrier *c)
{
    tether *t = &r->tether;
    if (r->standing.role != ROLE_PRIMARY || !t->seeded || !t->connected ||
        t->ending.status != GKV_OK)
        return false;
    if (kind > LOG_SUM)
        r->claims = 0;
    t->queued_bytes = t->frames.bytes;
    *c = (carrier){.out = &t->text, .blobs = &t->frames, .pool = r->pool};
    carry_number(c, kind);
    carry_number(c, r->now_us);
    return true;
}

void log_end(replica *r, const carrier *c)
{
    tether *t = &r->tether;
    t->blob_bytes += t->frames.bytes - t->queued_bytes;
    if (!carrier_is_well(c))
        cut_for_memory(r);
    else if (t->text.len >= FULL_LOG_BYTES || t->blob_bytes >= FULL_BLOB_BYTES)
        flush_log(r);
    t->wake(t->wake_arg);
}

void log_event(replica *r, log_kind kind, uint64_t value)
{
    carrier c;
    if (log_begin(r, kind, &c)) {
        carry_number(&c, value);
        log_end(r, &c);
    }
}

void log_range(replica *r, uint64_t key, uint64_t at, size_t len)
{
    carrier c;
    if (log_begin(r, LOG_RANGE, &c)) {
        carry_number(&c, key);
        carry_number(&c, at);
        carry_number(&c, len);
        log_end(r, &c);
    }
}

void log_sum(replica *r, const void *values, size_t bytes)
{
    carrier c;
    if (log_begin(r, LOG_SUM, &c)) {
        carry_slice(&c, &(slice){.data = (uint8_t *)values, .len = bytes});
        log_end(r, &c);
    }
}

/* ---- The seed ---- */

void seed_if_due(replica *r)
{
    tether *t = &r->tether;
    if (r->standing.backing != BACKING_SEEDING || t->seeded || t->ending.status != GKV_OK)
        return;
    sessions_end_views(r);
    if (r->files.request || !shard_can_be_carried(r->shard))
        return;
    writer text = {0};
    carrier c = {.out = &text, .blobs = &t->frames, .pool = r->pool};
    carry_replica(&c, r);
    if (!carrier_is_well(&c))
        cut_for_memory(r);
    for (size_t at = 0; at < text.len; at += FRAME_MAX_PAYLOAD_BYTES) {
        size_t len = min_u64(text.len - at, FRAME_MAX_PAYLOAD_BYTES);
        queue_text(r, (frame){FRAME_SEED, .flags = at + len == text.len ? FLAG_LAST : 0},
                   text.data + at, len);
    }
    writer_fini(&text);
    t->seeded = true;
    r->claims = 0;
    t->seed_bytes = t->frames.bytes;
    tether_send_urgent(r,
                       &(frame){FRAME_SEED, .flags = FLAG_FIRST, .offset = r->budget.used_bytes,
                                .version = REPLICATION_FORMAT, .batch = t->seed_bytes},
                       &(writer){0});
    files_begin(r);
    t->wake(t->wake_arg);
}

/* ---- What the backup has got ---- */

static void take_session_progress(replica *r, reader *news)
{
    session *s = map_get(&r->by_id, get_u64(news));
    uint64_t inputs = get_u64(news), outputs = get_u64(news);
    reader settled = get_record(news);
    news->failed |=
        settled.len % sizeof(uint64_t) != 0 || (s && (inputs > s->inputs || outputs > s->outputs));
    if (!s || news->failed)
        return;
    s->owes_ack |= inputs > s->safe_inputs || settled.len > 0;
    s->safe_inputs = max_u64(s->safe_inputs, inputs);
    s->safe_outputs = max_u64(s->safe_outputs, outputs);
    put_bytes(&s->settled, settled.data, settled.len);
    session_wake(s);
}

static void take_milestones(replica *r, uint32_t progress)
{
    tether *t = &r->tether;
    t->progress |= progress & (HAS_SEED | HAS_FILES | HAS_MARK);
    t->troubles = progress & (IS_OVERDRAWN | IS_CROWDED | DISK_STALLS);
    if (!t->holds && t->progress & HAS_SEED && t->progress & HAS_FILES) {
        t->holds = true;
        log_event(r, LOG_MARK, 0);
    }
    if (t->holds && t->progress & HAS_MARK && r->standing.backing == BACKING_SEEDING) {
        r->standing.backing = BACKING_WHOLE;
        replica_stir(r);
    }
}

static gkv_status take_progress(replica *r, const frame *f, reader news, fault *err)
{
    for (reader numbers = get_record(&news); numbers.len >= sizeof(uint64_t);) {
        disk_errand *e = errand_find(r, get_u64(&numbers));
        if (e)
            e->done_there = true;
    }
    while (news.len > 0 && !news.failed)
        take_session_progress(r, &news);
    TRY(check_read(&news, "progress of a backup", err));
    take_milestones(r, f->flags);
    return GKV_OK;
}

static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    replica *r = self;
    reader body = reader_of(payload->data, payload->len);
    replica_set_time(r, now_us);
    if (f->type == FRAME_FAIL) {
        get_farewell(f, &body, "it", err);
        return err->status;
    }
    if (r->stopped || r->tether.ending.status != GKV_OK)
        return GKV_OK;
    if (!r->tether.seeded || (f->type != FRAME_FILE && f->type != FRAME_PROGRESS))
        return fault_protocol(err, "a frame of type %u from a backup", f->type);
    if (f->type == FRAME_FILE)
        files_go_on(r);
    else
        TRY(take_progress(r, f, body, err));
    primary_settle(r);
    return GKV_OK;
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    (void)now_us;
    replica *r = self;
    tether *t = &r->tether;
    if (!t->frames.first)
        flush_log(r);
    if (t->ending.status != GKV_OK)
        return (*err = t->ending).status;
    if (!frame_queue_take(&t->urgent, f, payload) && frame_queue_take(&t->frames, f, payload))
        t->seed_bytes -= min_u64(t->seed_bytes, FRAME_HEADER_BYTES + payload->len);
    r->standing.sent_bytes += payload->len;
    return GKV_OK;
}

/* Until it was whole, the map cannot have named it. */
static void closed(void *self, const fault *why, uint64_t now_us)
{
    replica *r = self;
    replica_set_time(r, now_us);
    r->standing.trouble = *why;
    r->tether.connected = false;
    r->tether.lost_us = r->now_us;
    frame_queue_clear(&r->tether.frames);
    if (r->standing.backing == BACKING_WHOLE)
        r->standing.backing = BACKING_LOST;
    else
        replica_go_alone(r);
    replica_stir(r);
}

endpoint replica_recruit(replica *r, void (*wake)(void *arg), void *wake_arg)
{
    static const endpoint_ops ops = {.receive = receive, .next = next, .closed = closed};
    r->tether = (tether){true, wake, wake_arg};
    r->standing = (replica_standing){ROLE_PRIMARY, BACKING_SEEDING};
    replica_stir(r);
    return (endpoint){&ops, r, "its backup"};
}

void replica_dismiss_backup(replica *r)
{
    tether_cut(r, &(fault){GKV_E_ABORTED, "it is wanted elsewhere"});
}

void replica_go_alone(replica *r)
{
    tether_clear(&r->tether);
    files_end(r);
    r->standing.backing = BACKING_NONE;
    if (r->stopped)
        return;
    LIST_EACH (session, s, &r->sessions, link)
        session_release(s);
    primary_settle(r);
    replica_stir(r);
}

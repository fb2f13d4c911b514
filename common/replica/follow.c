/* A backup's side of the link: it takes the seed, and plays the log. */
#include "replica/state.h"

#include "slot/account.h"

/* Of the records that come ahead of one event, beyond twice what the slot has reserved. */
#define MOST_HINT_BYTES (256 * MIB)

void break_copy(replica *r, const fault *why)
{
    if (r->standing.role == ROLE_BROKEN)
        return;
    r->standing.role = ROLE_BROKEN;
    r->standing.trouble = *why;
    tether_cut(r, why);
    replica_stir(r);
}

static void diverge(replica *r, const char *over)
{
    fault why;
    fault_format(&why, GKV_E_DATA, "the backup has come to differ from the primary, over %s", over);
    break_copy(r, &why);
}

void progress_due(replica *r)
{
    r->tether.owes_progress = true;
    if (r->tether.connected)
        r->tether.wake(r->tether.wake_arg);
}

static void note_troubles(replica *r, uint32_t disk_trouble)
{
    tether *t = &r->tether;
    uint32_t troubles = disk_trouble | (t->progress & HAS_SEED ? verdicts_shortages(r) : 0);
    if (troubles != t->troubles)
        progress_due(r);
    t->troubles = troubles;
}

void follow_tick(replica *r, uint64_t own_now_us)
{
    note_troubles(r, errands_stall(r, own_now_us) ? DISK_STALLS : 0);
}

/* ---- Sums ---- */

/* They wait as frames: a range as an empty one, and its sum as a blob. */
void follow_range(replica *r, uint64_t key, uint64_t at, size_t *len)
{
    frame told = {0};
    slice none = {0};
    frame_queue_take(&r->tether.sums, &told, &none);
    slice_drop(&none);
    if (told.type == FRAME_LOG && told.key == key && told.offset == at &&
        told.len_elems <= PAGE_ELEMS - at % PAGE_ELEMS && !told.len_elems == !*len)
        *len = told.len_elems;
    else
        diverge(r, "a round");
}

void follow_sum(replica *r, void *values, size_t bytes)
{
    frame told = {0};
    slice sum = {0};
    frame_queue_take(&r->tether.sums, &told, &sum);
    if (told.type == FRAME_BLOB && sum.len == bytes && bytes > 0)
        memcpy(values, sum.data, bytes);
    else
        diverge(r, "a sum");
    slice_drop(&sum);
}

static void play_hint(replica *r, carrier *c, log_kind kind)
{
    frame told = {kind == LOG_RANGE ? FRAME_LOG : FRAME_BLOB};
    slice sum = {0};
    if (kind == LOG_RANGE) {
        CARRY(c, told.key);
        CARRY(c, told.offset);
        CARRY(c, told.len_elems);
    } else {
        carry_slice(c, &sum);
    }
    c->failed |= !frame_queue_add(&r->tether.sums, r->pool, &told, sum);
}

/* ---- Events ---- */

/* The shard relies on what a connection checks. */
static bool is_sound(const frame *f)
{
    uint8_t header[FRAME_HEADER_BYTES];
    frame decoded;
    fault ignored;
    frame_encode(f, header);
    return frame_decode(header, &decoded, &ignored) == GKV_OK;
}

static void play_input(replica *r, carrier *c, session *s)
{
    frame f = {0};
    slice payload = {0};
    carry_frame(c, &f);
    bool is_debt = r->input.lacks_values = carry_number(c, false);
    if (!is_debt)
        carry_slice(c, &payload);
    c->failed |= !is_sound(&f) || (is_debt ? !may_become_debt(&f) : payload.len != f.len_bytes);
    if (carrier_is_well(c))
        session_take_input(s, &f, &payload, &(fault){0}); /* after a failure comes its closing */
    slice_drop(&payload);
    if (r->input.lacks_values)
        diverge(r, "a push");
    if (!is_debt && may_become_debt(&f))
        put_u64(&s->settled, s->inputs);
}

static void play_output(replica *r, carrier *c, session *s)
{
    const output *o;
    uint64_t digest = carry_number(c, 0);
    if (session_take_output(s, &o, &(fault){0}) != GKV_OK || !o || output_digest(o) != digest) {
        fault why = {GKV_OK, "an answer"};
        if (o && (o->frame.type == FRAME_REFUSAL || o->frame.type == FRAME_FAIL)) {
            get_fault(&(reader){o->payload.data, o->payload.len}, &why);
            fault_prefix(&why, "a refusal");
        }
        diverge(r, why.message);
    }
}

static void play_session_event(replica *r, carrier *c, log_kind kind)
{
    session *s = map_get(&r->by_id, carry_number(c, 0));
    if ((c->failed |= !s))
        return;
    if (kind != LOG_TRIM && list_empty(&s->in_changed))
        list_append(&r->changed, &s->in_changed);
    fault why = {GKV_OK};
    switch (kind) {
    case LOG_INPUT:
        play_input(r, c, s);
        break;
    case LOG_OUTPUT:
        play_output(r, c, s);
        break;
    case LOG_TRIM:
        session_trim(s, carry_number(c, 0));
        break;
    default:
        carry_fault(c, &why);
        session_close(s, &why);
    }
}

static void play_own_event(replica *r, log_kind kind, uint64_t value)
{
    if (kind == LOG_TICK)
        shard_tick(r->shard, r->now_us);
    else if (kind == LOG_FORGIVE)
        shard_forgive(r->shard, value, r->now_us);
    else if (kind == LOG_WORK)
        shard_work(r->shard, r->now_us);
    else if (kind == LOG_MARK)
        r->tether.progress |= HAS_MARK;
    else
        diverge(r, "the log");
    r->tether.owes_progress |= kind == LOG_MARK;
}

static void play_record(replica *r, carrier *c)
{
    log_kind kind = (log_kind)carry_number(c, 0);
    r->now_us = carry_number(c, 0);
    if (kind <= LOG_SUM) {
        if (kind == LOG_REFUSAL)
            verdicts_take_refusal(r, c);
        else
            play_hint(r, c, kind);
        c->failed |= r->tether.sums.bytes + r->tether.refusals.len >
                     MOST_HINT_BYTES + 2 * r->budget.used_bytes;
        return;
    }
    r->claims = 0;
    if (kind == LOG_CONNECT) {
        session like = {0};
        session_carry_visitor(c, &like);
        c->failed |= !carrier_is_well(c) || !session_new(r, &like);
    } else if (kind >= LOG_INPUT && kind <= LOG_CLOSE) {
        play_session_event(r, c, kind);
    } else if (kind == LOG_DISK) {
        if (!errands_play(r, c))
            diverge(r, "the disk");
    } else {
        play_own_event(r, kind, carry_number(c, 0));
    }
    if (r->tether.sums.first)
        diverge(r, "a round");
    if (r->tether.refusals.len > 0)
        diverge(r, "memory");
}

static gkv_status check_carried(const carrier *c, const char *what, fault *err)
{
    if (carrier_is_well(c))
        return GKV_OK;
    return fault_set(err, GKV_E_DATA, "the backup ran out of memory, or cannot read the %s", what);
}

static gkv_status play_log(replica *r, reader text, fault *err)
{
    carrier c = {true, .in = text, &r->tether.frames, r->pool};
    while (c.in.len > 0 && carrier_is_well(&c) && r->standing.role != ROLE_BROKEN)
        play_record(r, &c);
    note_troubles(r, r->tether.troubles & DISK_STALLS);
    if (r->tether.owes_progress || !list_empty(&r->changed))
        progress_due(r);
    return check_carried(&c, "log", err);
}

/* ---- The seed ---- */

static gkv_status expect_seed(replica *r, const frame *f, fault *err)
{
    if (f->version != REPLICATION_FORMAT)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "the primary's gradkvd replicates in format %u, and the backup's in %d",
                         (unsigned)f->version, REPLICATION_FORMAT);
    /* The seed is larger than what is stored if much is under way. */
    uint64_t bytes = max_u64(f->offset, f->batch - min_u64(f->batch, ALLOWANCE_BYTES));
    TRY(budget_reserve(&r->budget, bytes, err));
    r->tether.reserved_bytes += bytes;
    r->tether.room_bytes = f->batch;
    return GKV_OK;
}

static gkv_status check_room(const tether *t, size_t bytes, fault *err)
{
    if (t->frames.bytes + t->text.len + bytes > t->room_bytes)
        return fault_protocol(err, "more of a seed or log than its primary may send ahead");
    return GKV_OK;
}

static gkv_status take_seed(replica *r, const frame *f, reader text, fault *err)
{
    tether *t = &r->tether;
    if (f->flags & FLAG_FIRST)
        return expect_seed(r, f, err);
    TRY(check_room(t, text.len, err));
    put_bytes(&t->text, text.data, text.len);
    if (!(f->flags & FLAG_LAST))
        return GKV_OK;
    carrier c = {true, .in = reader_of(t->text.data, t->text.len), &t->frames, r->pool,
                 t->text.failed};
    carry_replica(&c, r);
    budget_release(&r->budget, t->reserved_bytes);
    t->reserved_bytes = 0;
    t->room_bytes = FULL_BLOB_BYTES + FRAME_HEADER_BYTES + FRAME_MAX_PAYLOAD_BYTES;
    writer_fini(&t->text);
    t->progress |= HAS_SEED;
    progress_due(r);
    return check_carried(&c, "seed", err);
}

static gkv_status take_blob(replica *r, const frame *f, slice *payload, fault *err)
{
    TRY(check_room(&r->tether, FRAME_HEADER_BYTES + payload->len, err));
    slice kept = *payload;
    if (kept.owner)
        *payload = (slice){0};
    else if (!slice_copy(r->pool, payload->data, payload->len, &kept))
        return fault_no_memory(err);
    return frame_queue_add(&r->tether.frames, r->pool, f, kept) ? GKV_OK : fault_no_memory(err);
}

/* ---- The link ---- */

static gkv_status take_frame(replica *r, const frame *f, slice *payload, fault *err)
{
    reader body = reader_of(payload->data, payload->len);
    bool has_seed = r->tether.progress & HAS_SEED;
    if (f->type == FRAME_BLOB)
        return take_blob(r, f, payload, err);
    if (f->type == FRAME_FILE)
        return files_take(r, f, *payload, err);
    if (f->type == (has_seed ? FRAME_LOG : FRAME_SEED))
        return has_seed ? play_log(r, body, err) : take_seed(r, f, body, err);
    if (f->type != FRAME_FAIL)
        return fault_protocol(err, "a frame of type %u from a primary", f->type);
    get_farewell(f, &body, "the primary", err);
    return err->status;
}

/* A primary that gives up on a silent link may be the one that is cut off, so that breaks nothing.
 */
static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    replica *r = self;
    if (r->stopped || r->standing.role != ROLE_FOLLOWING)
        return GKV_OK;
    uint64_t before_us = r->now_us;
    gkv_status status = take_frame(r, f, payload, err);
    if (r->now_us != before_us)
        r->mirror.clock_offset_us = r->now_us - now_us;
    if (status != GKV_OK && !(f->type == FRAME_FAIL && f->flags & FLAG_UNSIGNED))
        break_copy(r, err);
    return status;
}

static void put_progress(replica *r, writer *w)
{
    tether *t = &r->tether;
    size_t start = put_record(w);
    put_bytes(w, t->disk_news.data, t->disk_news.len);
    put_record_end(w, start);
    w->failed |= t->disk_news.failed;
    t->disk_news.len = 0;
    for (session *s; w->len < MIB / 4 && (s = LIST_POP(&r->changed, session, in_changed));) {
        size_t bytes = min_u64(s->settled.len, MIB / 4);
        put_u64(w, s->id);
        put_u64(w, s->inputs);
        put_u64(w, s->outputs);
        put_u32(w, (uint32_t)bytes);
        if (bytes > 0)
            put_bytes(w, s->settled.data + (s->settled.len -= bytes), bytes);
        w->failed |= s->settled.failed;
        if (s->settled.len > 0)
            list_append(&r->changed, &s->in_changed);
    }
    t->owes_progress = !list_empty(&r->changed);
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    (void)now_us;
    replica *r = self;
    tether *t = &r->tether;
    if (t->ending.status != GKV_OK)
        return (*err = t->ending).status;
    if (frame_queue_take(&t->urgent, f, payload) || !t->owes_progress)
        return GKV_OK;
    uint8_t room[KIB];
    writer news = WRITER_ON(room);
    put_progress(r, &news);
    bool ok = !news.failed && slice_copy(r->pool, news.data, news.len, payload);
    *f = (frame){FRAME_PROGRESS, .len_bytes = (uint32_t)payload->len,
                 .flags = t->progress | t->troubles};
    writer_fini(&news);
    return ok ? GKV_OK : fault_no_memory(err);
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    (void)now_us;
    replica *r = self;
    bool is_whole = r->tether.progress & HAS_MARK && r->tether.ending.status == GKV_OK;
    r->tether.connected = false;
    if (r->standing.role == ROLE_FOLLOWING) {
        r->standing.role = is_whole ? ROLE_ORPHANED : ROLE_BROKEN;
        r->standing.trouble = *why;
    }
    replica_stir(r);
}

endpoint replica_follow(replica *r, void (*wake)(void *arg), void *wake_arg)
{
    static const endpoint_ops ops = {.receive = receive, .next = next, .closed = closed};
    r->tether = (tether){true, wake, wake_arg};
    r->files.under_way = true;
    return (endpoint){&ops, r, "its primary"};
}

void replica_promote(replica *r, uint64_t now_us)
{
    uint64_t last_event_us = r->now_us;
    replica_set_time(r, now_us);
    tether_clear(&r->tether);
    r->standing = (replica_standing){ROLE_PRIMARY};
    r->log = *r->config.log;
    r->collecting = true;
    shard_forgive(r->shard, r->now_us - last_event_us, r->now_us);
    LIST_EACH (session, s, &r->sessions, link) {
        s->absent_since_us = r->now_us;
        s->sent_outputs = s->acked_outputs;
        s->unsent = s->first_output;
        s->unsent_bytes = s->kept_bytes;
        session_release(s);
    }
    primary_settle(r);
    replica_stir(r);
}

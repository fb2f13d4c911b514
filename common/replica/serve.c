/* A primary's side of its sessions. */
#include "replica/state.h"

#include "base/text.h"
#include "shard/carry.h"

/* What is taken from the shard can no longer be overtaken, so it is little more than the way to the
 * backup and back holds. */
#define MOST_UNSENT_BYTES (2 * MIB)
#define MOST_KEPT_BYTES (256 * MIB)

/* A client notices a silent server after its timeout, and may then try that one once more. */
static uint64_t patience_us(const session *s)
{
    return 2 * s->timeout_us + 2000000;
}

void session_wake(session *s)
{
    if (s->wake)
        s->wake(s->wake_arg);
}

void session_release(session *s)
{
    s->owes_ack |= s->free_inputs != s->inputs;
    s->safe_inputs = s->free_inputs = s->inputs;
    s->safe_outputs = s->outputs;
    writer_fini(&s->settled);
    session_wake(s);
}

static void close_session(session *s, const fault *reason)
{
    carrier c;
    replica *r = s->replica;
    fault why = *reason;
    uint64_t id = s->id;
    session_close(s, &why);
    if (log_begin(r, LOG_CLOSE, &c)) {
        carry_number(&c, id);
        carry_fault(&c, &why);
        log_end(r, &c);
    }
}

/* One that has a connection is closed when that has ended. */
static void end_session(session *s, const fault *why)
{
    if (s->ending.status == GKV_OK)
        s->ending = *why;
    if (s->presence != SESSION_ABSENT)
        session_wake(s);
    else if (!s->replica->collecting)
        close_session(s, why);
}

/* ---- After each event ---- */

static void take_outputs(session *s)
{
    replica *r = s->replica;
    while (s->unsent_bytes < MOST_UNSENT_BYTES && s->kept_bytes < MOST_KEPT_BYTES &&
           s->ending.status == GKV_OK) {
        const output *o;
        carrier c;
        fault why;
        if (session_take_output(s, &o, &why) != GKV_OK) {
            end_session(s, &why);
            return;
        }
        if (!o)
            break;
        s->unsent = s->unsent ? s->unsent : s->last_output;
        s->unsent_bytes += FRAME_HEADER_BYTES + o->payload.len;
        if (log_begin(r, LOG_OUTPUT, &c)) {
            carry_number(&c, s->id);
            carry_number(&c, output_digest(o));
            log_end(r, &c);
        }
    }
    if (!answers_wait(r))
        session_release(s);
}

/* True once nothing is owed any more. */
static bool finish_collecting(replica *r)
{
    if (r->debt_count > 0 && debts_can_be_paid(r))
        return false;
    r->collecting = false;
    if (r->debt_count > 0)
        shard_default(r->shard, &(fault){GKV_E_LOST, "a server was lost in the middle of a round, "
                                                     "and so was a rank that had pushed to it"});
    LIST_EACH (session, s, &r->sessions, link) {
        session_make_eager(s);
        if (s->ending.status != GKV_OK)
            end_session(s, &s->ending);
    }
    replica_stir(r);
    return true;
}

void primary_settle(replica *r)
{
    if (r->standing.role != ROLE_PRIMARY || (r->collecting && !finish_collecting(r)))
        return;
    errands_settle(r);
    for (session *s; (s = LIST_POP(&r->eager, session, in_eager));)
        take_outputs(s);
    seed_if_due(r);
}

void sessions_end_views(replica *r)
{
    fault why = {GKV_E_LOST,
                 "the slot is being copied to another server: read the checkpoint again"};
    LIST_EACH (session, s, &r->sessions, link)
        if (endpoint_is_viewing(s->shard_end))
            end_session(s, &why);
}

/* A primary that cannot write its backup out of the map may have been replaced. Its heartbeats
 * would keep its clients from finding that out. */
static void mind_doubt(session *s)
{
    replica *r = s->replica;
    s->absent_since_us = r->now_us;
    if (s->presence == SESSION_ABSENT || s->presence == SESSION_DISMISSED ||
        r->now_us - r->tether.lost_us < s->timeout_us / 2)
        return;
    s->presence = SESSION_DISMISSED;
    s->has_spoken = false;
    s->owes_farewell = true;
    session_wake(s);
}

void sessions_mind_absence(replica *r)
{
    LIST_EACH (session, s, &r->sessions, link) {
        if (r->standing.backing == BACKING_LOST)
            mind_doubt(s);
        if (s->has_spoken || r->now_us - s->absent_since_us < patience_us(s))
            continue;
        fault why;
        fault_format(&why, GKV_E_TIMEOUT, "it did not come within %s of a change of server",
                     text_duration(patience_us(s)).text);
        end_session(s, &why);
    }
}

/* ---- The end of a client's connection ---- */

static gkv_status take_ack(session *s, uint64_t received, fault *err)
{
    carrier c;
    if (received > s->sent_outputs)
        return fault_protocol(err, "an acknowledgement of frames that were not sent");
    if (received <= s->acked_outputs)
        return GKV_OK;
    session_trim(s, received);
    if (log_begin(s->replica, LOG_TRIM, &c)) {
        carry_number(&c, s->id);
        carry_number(&c, received);
        log_end(s->replica, &c);
    }
    return GKV_OK;
}

/* The reference that the log needs also keeps the shard from writing into the payload. */
static gkv_status take_input(session *s, const frame *f, slice *payload, fault *err)
{
    replica *r = s->replica;
    frame header = *f;
    slice kept = r->tether.seeded ? slice_ref(*payload) : (slice){0};
    gkv_status status = session_take_input(s, f, payload, err);
    carrier c;
    if (log_begin(r, LOG_INPUT, &c)) {
        carry_number(&c, s->id);
        carry_frame(&c, &header);
        bool becomes_debt =
            status == GKV_OK && r->input.summed && r->tether.holds && may_become_debt(f);
        if (!carry_number(&c, becomes_debt))
            carry_slice(&c, &kept);
        log_end(r, &c);
    }
    slice_drop(&kept);
    return status;
}

static gkv_status take_frame(session *s, const frame *f, slice *payload, fault *err)
{
    if (f->type == FRAME_ACK)
        return take_ack(s, f->count, err);
    if (f->type == FRAME_FILL)
        return debt_pay(s, f->count, *payload, err);
    if (s->presence == SESSION_OPEN)
        return take_input(s, f, payload, err);
    if (f->type != FRAME_FAIL)
        return fault_protocol(err, "a frame of type %u before the session was resumed", f->type);
    reader body = reader_of(payload->data, payload->len);
    get_farewell(f, &body, s->who.name, err);
    return err->status;
}

static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    session *s = self;
    replica *r = s->replica;
    if (r->stopped || s->ending.status != GKV_OK || s->presence == SESSION_DISMISSED)
        return GKV_OK;
    replica_set_time(r, now_us);
    if (s->presence == SESSION_WELCOMED)
        session_wake(s); /* it is due its resumption */
    s->has_spoken = true;
    gkv_status status = take_frame(s, f, payload, err);
    if (status != GKV_OK)
        s->ending = *err;
    session_make_eager(s);
    primary_settle(r);
    return status;
}

static gkv_status give_ack(session *s, frame *f, slice *payload, fault *err)
{
    size_t bytes = min_u64(s->settled.len, FRAME_MAX_PAYLOAD_BYTES);
    if (s->settled.failed ||
        (bytes > 0 &&
         !slice_copy(s->replica->pool, s->settled.data + s->settled.len - bytes, bytes, payload)))
        return fault_no_memory(err);
    s->settled.len -= bytes;
    s->owes_ack = s->settled.len > 0;
    *f = (frame){FRAME_ACK, .len_bytes = (uint32_t)bytes, .offset = s->free_inputs,
                 .count = s->safe_inputs};
    return GKV_OK;
}

/* First the client is asked for its debts, and when all have paid it is told to go on. It then lets
 * go of the frames that the count covers, so those must be safe. */
static void give_resumption(session *s, frame *f)
{
    bool collecting = s->replica->collecting;
    if (!s->has_spoken || (collecting ? s->presence == SESSION_PAYING : s->safe_inputs < s->inputs))
        return;
    s->presence = collecting ? SESSION_PAYING : SESSION_OPEN;
    *f = (frame){FRAME_RESUME, .flags = collecting ? 0 : FLAG_LAST, .count = s->inputs};
}

static gkv_status give_farewell(session *s, frame *f, slice *payload, fault *err)
{
    if (!s->owes_farewell)
        return GKV_OK;
    s->owes_farewell = false;
    writer body = {0};
    put_fault(&body, &(fault){GKV_E_LOST, "has lost both the slot's backup and etcd"});
    bool ok = !body.failed && slice_copy(s->replica->pool, body.data, body.len, payload);
    if (ok)
        *f = (frame){FRAME_FAIL, .len_bytes = (uint32_t)body.len, .flags = FLAG_UNSIGNED};
    writer_fini(&body);
    return ok ? GKV_OK : fault_no_memory(err);
}

static void give_output(session *s, frame *f, slice *payload)
{
    const output *o = s->unsent;
    *f = o->frame;
    *payload = slice_ref(o->payload);
    bool was_full = s->unsent_bytes >= MOST_UNSENT_BYTES;
    s->unsent = o->next;
    s->unsent_bytes -= FRAME_HEADER_BYTES + o->payload.len;
    s->sent_outputs++;
    if (was_full && s->unsent_bytes < MOST_UNSENT_BYTES && !s->replica->stopped) {
        session_make_eager(s);
        primary_settle(s->replica);
    }
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    (void)now_us;
    session *s = self;
    if (s->ending.status != GKV_OK)
        return (*err = s->ending).status;
    if (s->presence == SESSION_DISMISSED)
        return give_farewell(s, f, payload, err);
    if (s->presence != SESSION_OPEN)
        give_resumption(s, f);
    else if (s->owes_ack)
        return give_ack(s, f, payload, err);
    else if (s->sent_outputs < s->safe_outputs)
        give_output(s, f, payload);
    return GKV_OK;
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    session *s = self;
    replica *r = s->replica;
    s->presence = SESSION_ABSENT;
    s->wake = NULL;
    if (r->stopped || (!s->has_spoken && s->ending.status == GKV_OK))
        return;
    replica_set_time(r, now_us);
    end_session(s, why);
    primary_settle(r);
}

/* ---- Connecting ---- */

static gkv_status begin_session(replica *r, const visitor *client, session **out, fault *err)
{
    const hello *greeting = client->greeting;
    session like = {.id = greeting->errand.id,
                    greeting->who,
                    *client->rights,
                    .timeout_us = greeting->timeout_us};
    text_copy(like.address, sizeof like.address, client->address);
    if (!(*out = session_new(r, &like)))
        return fault_no_memory(err);
    (*out)->absent_since_us = r->now_us;
    carrier c;
    if (log_begin(r, LOG_CONNECT, &c)) {
        session_carry_visitor(&c, *out);
        log_end(r, &c);
    }
    return GKV_OK;
}

static gkv_status rewind_to(session *s, uint64_t received, fault *err)
{
    if (received < s->acked_outputs || received > s->safe_outputs)
        return fault_set(err, GKV_E_DATA,
                         "the slot does not have the answers that the client lacks");
    s->sent_outputs = s->acked_outputs;
    s->unsent_bytes = s->kept_bytes;
    for (s->unsent = s->first_output; s->sent_outputs < received; s->sent_outputs++) {
        s->unsent_bytes -= FRAME_HEADER_BYTES + s->unsent->payload.len;
        s->unsent = s->unsent->next;
    }
    return GKV_OK;
}

gkv_status replica_admit(replica *r, const visitor *client, uint64_t now_us, fault *err)
{
    const errand *e = &client->greeting->errand;
    session *s = map_get(&r->by_id, e->id);
    if (r->stopped || r->standing.role != ROLE_PRIMARY || r->standing.backing == BACKING_LOST ||
        (s && s->presence != SESSION_ABSENT))
        return fault_set(err, GKV_E_BUSY, "the slot is changing hands");
    replica_set_time(r, now_us);
    if (!s && e->is_new)
        TRY(begin_session(r, client, &s, err));
    if (!s || s->ending.status != GKV_OK || strcmp(s->rights.name, client->rights->name) != 0)
        return fault_set(err, GKV_E_NOT_FOUND, "the slot no longer knows this client");
    return rewind_to(s, e->received, err);
}

endpoint replica_connect(replica *r, uint64_t session_id, void (*wake)(void *arg), void *wake_arg)
{
    static const endpoint_ops ops = {.receive = receive, .next = next, .closed = closed};
    session *s = map_get(&r->by_id, session_id);
    s->presence = SESSION_WELCOMED;
    s->wake = wake;
    s->wake_arg = wake_arg;
    return (endpoint){&ops, s, s->who.name};
}

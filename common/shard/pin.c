#include "shard/pin.h"
#include "shard/carry.h"

typedef enum pin_state { PIN_FILLING, PIN_KEPT, PIN_STREAMING } pin_state;

struct pin {
    peer *reader;
    uint64_t id;
    frame asked;
    pin_state state;
    list frames;
    uint64_t value_bytes, paid_bytes;
    size_t element_bytes;

    list in_reader, in_stream;
    list in_owner; /* of the part whose pages it shares, or else of the shard if it borrows */
};

typedef struct pinned_frame {
    list link;
    frame frame;
    slice values;
    packing how;
} pinned_frame;

static gkv_status pay(pin *n, uint64_t bytes, fault *err)
{
    TRY(account_reserve(peer_account(n->reader), MEMORY_WORKING, bytes, err));
    n->paid_bytes = bytes;
    if (n->reader->observer)
        list_append(&n->reader->shard->pinning, &n->in_owner);
    return GKV_OK;
}

static void pin_init(pin *n, peer *to)
{
    n->reader = to;
    list_init(&n->frames);
    list_init(&n->in_stream);
    list_init(&n->in_owner);
    list_append(&to->pins.all, &n->in_reader);
    to->pins.own_bytes += sizeof *n;
}

gkv_status pin_new(peer *to, part *p, const frame *asked, uint64_t copied_bytes, pin **out,
                   fault *err)
{
    pin *n = pool_alloc(to->shard->tools.pool, sizeof *n);
    if (!n)
        return fault_no_memory(err);
    *n = (pin){to, ++to->shard->next_pin, *asked, .element_bytes = dtype_size(p->data->spec.dtype)};
    pin_init(n, to);
    gkv_status status = copied_bytes ? pay(n, copied_bytes, err) : GKV_OK;
    if (status == GKV_OK && asked->flags & FLAG_PIN && !map_put(&to->pins.by_id, n->id, n))
        status = fault_no_memory(err);
    if (status != GKV_OK) {
        pin_free(n);
        return status;
    }
    if (!copied_bytes)
        list_append(&p->pins, &n->in_owner);
    *out = n;
    return GKV_OK;
}

/* The caller gets the reference to its values. */
static pinned_frame take_first(pin *n)
{
    pinned_frame *first = LIST_POP(&n->frames, pinned_frame, link), copy = *first;
    uint64_t repaid = min_u64(n->paid_bytes, copy.values.len);
    account_release(peer_account(n->reader), MEMORY_WORKING, repaid);
    n->paid_bytes -= repaid;
    n->value_bytes -= copy.values.len;
    n->reader->pins.own_bytes -= sizeof *first;
    pool_release(first);
    return copy;
}

void pin_free(pin *n)
{
    if (!n)
        return;
    while (!list_empty(&n->frames))
        buffer_unref(take_first(n).values.owner);
    account_release(peer_account(n->reader), MEMORY_WORKING, n->paid_bytes);
    map_remove(&n->reader->pins.by_id, n->id);
    n->reader->pins.own_bytes -= sizeof *n;
    list_remove(&n->in_reader);
    list_remove(&n->in_stream);
    list_remove(&n->in_owner);
    pool_release(n);
}

void pins_forget(peer *p)
{
    LIST_EACH (pin, n, &p->pins.all, in_reader)
        pin_free(n);
}

void pin_add(pin *n, const frame *f, slice values, packing how)
{
    pinned_frame *next = pool_alloc(n->reader->shard->tools.pool, sizeof *next);
    if (!next) {
        slice_drop(&values);
        n->reader->out.broken = true;
        return;
    }
    *next = (pinned_frame){.frame = *f, .values = values, .how = how};
    list_append(&n->frames, &next->link);
    n->value_bytes += values.len;
    n->reader->pins.own_bytes += sizeof *next;
}

/* ---- Sending ---- */

static void stream(pin *n)
{
    peer *p = n->reader;
    list *before = &p->pins.streaming;
    while (before->prev != &p->pins.streaming &&
           CONTAINER_OF(before->prev, pin, in_stream)->asked.priority < n->asked.priority)
        before = before->prev;
    list_append(before, &n->in_stream);
    n->state = PIN_STREAMING;
    p->out.wake(p->out.wake_arg);
}

void pin_finish(pin *n, frame header)
{
    if (!(n->asked.flags & FLAG_PIN)) {
        stream(n);
        return;
    }
    n->state = PIN_KEPT;
    header.flags |= FLAG_LAST | FLAG_PIN;
    header.pin = n->id;
    outbox_add(&n->reader->out, &header, NULL);
}

void pins_feed(peer *p)
{
    pin *n = LIST_HEAD_OF(&p->pins.streaming, pin, in_stream);
    if (!n || p->out.broken || !outbox_yields_to(&p->out, n->asked.priority))
        return;
    pinned_frame next = take_first(n);
    p->job->stats.plain_bytes_out += next.frame.len_elems * n->element_bytes;
    outbox_add_values(&p->out, &next.frame, next.values, next.how);
    if (list_empty(&n->frames))
        pin_free(n);
}

static gkv_status refuse_revoked(fault *err)
{
    return fault_set(err, GKV_E_MEMORY,
                     "the job went on while it was read, and --max-memory has no room for a copy: "
                     "read fewer keys at once, or a checkpoint (checkpoint=latest)");
}

gkv_status handle_fetch(message *m, fault *err)
{
    pin *n = map_get(&m->from->pins.by_id, m->frame->pin);
    if (!n)
        return refuse_revoked(err);
    if (n->state != PIN_KEPT || n->asked.key != m->frame->key)
        return fault_protocol(err, "a fetch of what is not kept");
    stream(n);
    return GKV_OK;
}

gkv_status handle_unpin(message *m, fault *err)
{
    (void)err;
    pin *n = map_get(&m->from->pins.by_id, m->frame->pin);
    if (n && n->state == PIN_KEPT)
        pin_free(n);
    return GKV_OK;
}

/* ---- Giving way ---- */

/* The reader of one that is only kept hears of it when it fetches. */
static void revoke(pin *n)
{
    fault why;
    if (n->state == PIN_STREAMING && refuse_revoked(&why))
        peer_refuse(n->reader, &n->asked, &why);
    pin_free(n);
}

void pins_detach(part *p)
{
    fault ignored;
    for (pin *n; (n = LIST_POP(&p->pins, pin, in_owner));)
        if (pay(n, n->value_bytes, &ignored) != GKV_OK)
            revoke(n);
}

void pins_give_way(shard *s)
{
    LIST_EACH (pin, n, &s->pinning, in_owner) {
        const account *debts = &n->reader->memory;
        if (n->state != PIN_FILLING && debts->kept_bytes > 0 && budget_is_overdrawn(debts->budget))
            revoke(n);
    }
}

/* ---- To another process ---- */

static bool shares_pages(const pin *n, const part *p)
{
    LIST_EACH (pin, other, &p->pins, in_owner)
        if (other == n)
            return true;
    return false;
}

static void carry_pinned_frames(carrier *c, pin *n)
{
    CARRY_EACH (c, pinned_frame, kept, &n->frames, link) {
        pinned_frame told = kept ? *kept : (pinned_frame){0};
        carry_frame(c, &told.frame);
        carry_slice(c, &told.values);
        CARRY(c, told.how.cast);
        CARRY(c, told.how.zstd);
        if (!kept)
            pin_add(n, &told.frame, told.values, told.how);
    }
}

static void carry_pin(const shard_carrier *s, peer *to, pin *n)
{
    carrier *c = s->c;
    if (!n && (n = pool_alloc(c->pool, sizeof *n)))
        pin_init(n, to);
    if ((c->failed |= !n))
        return;
    CARRY(c, n->id);
    carry_frame(c, &n->asked);
    CARRY(c, n->state);
    CARRY(c, n->paid_bytes);
    CARRY(c, n->element_bytes);
    carry_pinned_frames(c, n);
    part *p = map_get(&s->job->parts, n->asked.key);
    bool shares = carry_number(c, p && shares_pages(n, p));
    list_remove(&n->in_owner); /* at the sender too, so that they give way in the same order */
    if (shares && p)
        list_append(&p->pins, &n->in_owner);
    else if (to->observer)
        list_append(&to->shard->pinning, &n->in_owner);
    if (!c->reads)
        return;
    if (n->state == PIN_STREAMING)
        list_append(&to->pins.streaming, &n->in_stream);
    c->failed |= n->asked.flags & FLAG_PIN && !map_put(&to->pins.by_id, n->id, n);
}

void pins_carry(const shard_carrier *s, peer *p)
{
    CARRY_EACH (s->c, pin, n, &p->pins.streaming, in_stream)
        carry_pin(s, p, n);
    CARRY_EACH (s->c, pin, n, &p->pins.all, in_reader)
        if (carry_number(s->c, n && n->state != PIN_STREAMING))
            carry_pin(s, p, n);
}

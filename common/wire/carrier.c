#include "wire/carrier.h"

#define LEAST_BLOB_BYTES (2 * KIB)

typedef struct queued_frame {
    struct queued_frame *next;
    frame frame;
    slice payload;
} queued_frame;

bool frame_queue_add(frame_queue *q, pool *from, const frame *f, slice payload)
{
    queued_frame *item = pool_alloc(from, sizeof *item);
    if (!item) {
        slice_drop(&payload);
        return false;
    }
    *item = (queued_frame){NULL, *f, payload};
    item->frame.len_bytes = (uint32_t)payload.len;
    *(q->first ? &q->last->next : &q->first) = item;
    q->last = item;
    q->bytes += FRAME_HEADER_BYTES + payload.len;
    return true;
}

bool frame_queue_take(frame_queue *q, frame *f, slice *payload)
{
    queued_frame *item = q->first;
    if (!item)
        return false;
    q->first = item->next;
    q->bytes -= FRAME_HEADER_BYTES + item->payload.len;
    *f = item->frame;
    *payload = item->payload;
    pool_release(item);
    return true;
}

void frame_queue_clear(frame_queue *q)
{
    frame f;
    for (slice payload; frame_queue_take(q, &f, &payload);)
        slice_drop(&payload);
}

/* Seven bits to a byte, since most fields are small. */
uint64_t carry_number(carrier *c, uint64_t value)
{
    enum { GOES_ON = 0x80 };
    if (!c->reads) {
        uint64_t rest = value;
        for (; rest >= GOES_ON; rest >>= 7)
            put_u8(c->out, (uint8_t)(rest | GOES_ON));
        put_u8(c->out, (uint8_t)rest);
        return value;
    }
    value = 0;
    for (unsigned shift = 0, byte = GOES_ON; byte & GOES_ON && shift < 64; shift += 7) {
        byte = get_u8(&c->in);
        value |= (uint64_t)(byte % GOES_ON) << shift;
    }
    return value;
}

double carry_real(carrier *c, double value)
{
    if (c->reads)
        return get_f64(&c->in);
    put_f64(c->out, value);
    return value;
}

uint64_t carry_count(carrier *c, uint64_t count)
{
    count = carry_number(c, count);
    c->failed |= c->reads && count > c->in.len;
    return carrier_is_well(c) ? count : 0;
}

bool carry_step(carrier *c, const list *head, list **at)
{
    bool has_more = carry_number(c, *at != head) && carrier_is_well(c);
    if (has_more && !c->reads)
        *at = (*at)->next;
    return has_more;
}

void carry_text(carrier *c, char *text, size_t room_bytes)
{
    size_t len = carry_number(c, c->reads ? 0 : strlen(text));
    c->failed |= len >= room_bytes;
    len = c->failed ? 0 : len;
    carry_memory(c, text, len, NULL);
    if (c->reads)
        text[len] = '\0';
}

void carry_fault(carrier *c, fault *why)
{
    if (CARRY(c, why->status) != GKV_OK)
        CARRY_TEXT(c, why->message);
}

void carry_frame(carrier *c, frame *f)
{
    CARRY(c, f->type);
    CARRY(c, f->dtype);
    CARRY(c, f->codec);
    CARRY(c, f->epoch);
    CARRY(c, f->len_bytes);
    CARRY(c, f->flags);
    CARRY(c, f->len_elems);
    CARRY(c, f->key);
    CARRY(c, f->offset);
    CARRY(c, f->version);
    CARRY(c, f->batch);
    CARRY_REAL(c, f->weight);
    CARRY(c, f->round);
    CARRY(c, f->birth);
    CARRY(c, f->call);
    CARRY(c, f->priority);
    c->failed |= f->type >= FRAME_TYPE_LIMIT;
}

static void send_piece(carrier *c, slice piece)
{
    if (piece.len < LEAST_BLOB_BYTES) {
        put_bytes(c->out, piece.data, piece.len);
        return;
    }
    slice kept = slice_ref(piece);
    c->failed |= (!piece.owner && !slice_copy(c->pool, piece.data, piece.len, &kept)) ||
                 !frame_queue_add(c->blobs, c->pool, &(frame){FRAME_BLOB}, kept);
}

/* It has no owner if it lies in the text, and no length after a failure. */
static slice receive_piece(carrier *c, size_t len)
{
    slice piece = {0};
    if (len >= LEAST_BLOB_BYTES)
        frame_queue_take(c->blobs, &(frame){0}, &piece);
    else if ((piece.data = (uint8_t *)get_bytes(&c->in, len)))
        piece.len = len;
    if (piece.len != len) {
        slice_drop(&piece);
        c->failed = true;
    }
    return piece;
}

void carry_slice(carrier *c, slice *values)
{
    size_t len = carry_number(c, values->len);
    if (!c->reads) {
        send_piece(c, *values);
        return;
    }
    slice piece = *values = receive_piece(c, len);
    if (!piece.owner)
        c->failed |= !slice_copy(c->pool, piece.data, piece.len, values);
}

void carry_memory(carrier *c, void *data, size_t bytes, buffer *owner)
{
    for (size_t at = 0; at < bytes && carrier_is_well(c); at += FRAME_MAX_PAYLOAD_BYTES) {
        slice own = {owner, (uint8_t *)data + at, min_u64(bytes - at, FRAME_MAX_PAYLOAD_BYTES)};
        if (!c->reads) {
            send_piece(c, own);
            continue;
        }
        slice piece = receive_piece(c, own.len);
        if (piece.len > 0)
            memcpy(own.data, piece.data, piece.len);
        slice_drop(&piece);
    }
}

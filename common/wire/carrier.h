/* Carries state from one process to another by one piece of code, which names each field once: at
 * the sender it is written, and at the receiver it is read.
 *
 * Large values stay out of the text. They travel as *blobs*, ahead of it, and need no copy. */
#pragma once

#include "base/buffer.h"
#include "base/bytes.h"
#include "base/fault.h"
#include "base/list.h"
#include "wire/frame.h"

/* Frames in the order in which they go, or have come. Zeroed, it is empty. */
typedef struct frame_queue {
    struct queued_frame *first, *last;
    uint64_t bytes;
} frame_queue;

/* Takes the payload's reference. False when out of memory. */
bool frame_queue_add(frame_queue *q, pool *from, const frame *f, slice payload);
bool frame_queue_take(frame_queue *q, frame *f, slice *payload); /* false if it is empty */
void frame_queue_clear(frame_queue *q);

typedef struct carrier {
    bool reads;
    writer *out;
    reader in;
    frame_queue *blobs;
    pool *pool;
    bool failed; /* for want of memory, or by what was read */
} carrier;

static inline bool carrier_is_well(const carrier *c)
{
    return !c->failed && !(c->reads ? c->in.failed : c->out->failed);
}

/* At the sender each gives the value back. */
uint64_t carry_number(carrier *c, uint64_t value);
double carry_real(carrier *c, double value);

#define CARRY(c, field) ((field) = (__typeof__(field))carry_number(c, (uint64_t)(field)))
#define CARRY_REAL(c, field) ((field) = carry_real(c, field))

/* A count of things that follow in the text, which the receiver can trust not to exceed that. */
uint64_t carry_count(carrier *c, uint64_t count);

void carry_text(carrier *c, char *text, size_t room_bytes);
#define CARRY_TEXT(c, array) carry_text(c, array, sizeof(array))

void carry_fault(carrier *c, fault *why);
void carry_frame(carrier *c, frame *f);

/* Values that will not change. The receiver gets a buffer of its own, from its start. */
void carry_slice(carrier *c, slice *values);

/* Memory of any size that the receiver has allocated. With an `owner`, it will not change. */
void carry_memory(carrier *c, void *data, size_t bytes, buffer *owner);

/* The body runs once for each item of a list. At the receiver `item` is NULL, for the body to make.
 */
#define CARRY_EACH(c, type, item, head, member)                                                    \
    for (list *item##_at = (head)->next; item##_at; item##_at = NULL)                              \
        for (type * item;                                                                          \
             carry_step(c, head, &item##_at) &&                                                    \
             (item = (c)->reads ? NULL : CONTAINER_OF(item##_at->prev, type, member), true);)

/* For that: whether there is another item, past which the sender's `*at` moves. */
bool carry_step(carrier *c, const list *head, list **at);

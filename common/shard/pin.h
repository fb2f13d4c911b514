/* Pins: the answer to a pull, as it was at one instant, until its reader has taken it.
 *
 * An observer first pins on every shard, compares what it is told, and only then fetches. A pin of
 * a tensor costs nothing until the key is written. From then on its pages are its reader's, who
 * borrows the memory, and if there is none, or a job comes to need it, the pin is revoked. So a
 * reader costs a job neither time nor room. */
#pragma once

#include "shard/part.h"

typedef struct pin pin;

/* For the answer to this pull. `copied_bytes` are paid for at once, and 0 says that it only refers
 * to the part's pages. */
gkv_status pin_new(peer *to, part *p, const frame *asked, uint64_t copied_bytes, pin **out,
                   fault *err);
void pin_free(pin *n); /* accepts NULL */

/* Takes the reference to the values. */
void pin_add(pin *n, const frame *f, slice values, packing how);

/* It has all its frames. Tells the reader so, with `header`, or if that has not asked to be told
 * sends them. */
void pin_finish(pin *n, frame header);

gkv_status handle_fetch(message *m, fault *err);
gkv_status handle_unpin(message *m, fault *err);

/* Gives the outbox the next frame of a pin, if that would be the next to go. */
void pins_feed(peer *p);

/* Before the part's pages are written or freed. */
void pins_detach(part *p);

/* Revokes pins whose memory a job has come to need. */
void pins_give_way(shard *s);

void pins_forget(peer *p);

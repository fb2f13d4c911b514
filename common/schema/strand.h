/* Strands: how a part is dealt out to several relays.
 *
 * The part is cut into stripes, and strand i has every count-th from the i-th on. So all strands
 * get on together, and the part closes from its beginning while they do. A strand's own elements
 * are numbered from 0 without gaps. */
#pragma once

#include "base/util.h"
#include "schema/placement.h"

typedef struct strand {
    uint64_t part_len;
    uint32_t index, count;
    uint32_t stripe; /* in elements: whole chunks, and a divisor of a page */
} strand;

/* So many can each have something of a part. */
uint32_t strands_most(uint64_t part_len);
strand strand_of(uint64_t part_len, uint32_t index, uint32_t count);
uint64_t strand_len(const strand *s);

/* Where its n-th element is in the part. After its last, that is the part's end. */
static inline uint64_t strand_at(const strand *s, uint64_t n)
{
    if (s->count == 1)
        return n;
    return min_u64((n / s->stripe * s->count + s->index) * s->stripe + n % s->stripe, s->part_len);
}

/* Where the stripe ends that has the part's element `at`. */
static inline uint64_t stripe_end(const strand *s, uint64_t at)
{
    return min_u64((at / s->stripe + 1) * s->stripe, s->part_len);
}

/* How many elements a frame can take, from its n-th on. */
static inline uint64_t strand_run(const strand *s, uint64_t n)
{
    uint64_t at = strand_at(s, n);
    return stripe_end(s, at) - at;
}

static inline bool strand_has(const strand *s, uint64_t at)
{
    return at / s->stripe % s->count == s->index;
}

/* Whether so many elements are `lead` ahead of so many results. Only a result beyond its first
 * stripe shows that every strand has begun, and that it is safe to wait for them. */
static inline bool strand_runs_ahead(const strand *s, uint64_t sent, uint64_t received,
                                     uint64_t lead)
{
    return s->count == 1 ? received > 0 && sent >= received + lead
                         : received > s->stripe && sent >= received + lead + s->stripe;
}

static inline strand strand_whole(uint64_t part_len)
{
    return (strand){part_len, 0, 1, PAGE_ELEMS};
}

#include "schema/strand.h"

#include "codec/codec.h"

/* The first and the last stripe are not overlapped with others, so a strand should have many. */
#define LEAST_STRIPES 32

uint32_t strands_most(uint64_t part_len)
{
    return (uint32_t)min_u64(ceil_div(part_len, CODEC_CHUNK_ELEMS), GKV_MAX_RANKS);
}

strand strand_of(uint64_t part_len, uint32_t index, uint32_t count)
{
    uint32_t stripe = PAGE_ELEMS;
    while (count > 1 && stripe > CODEC_CHUNK_ELEMS &&
           part_len / count < (uint64_t)stripe * LEAST_STRIPES)
        stripe /= 2;
    return (strand){part_len, index, count, stripe};
}

uint64_t strand_len(const strand *s)
{
    uint64_t row = (uint64_t)s->stripe * s->count, before = (uint64_t)s->stripe * s->index;
    uint64_t rest = s->part_len % row;
    return s->part_len / row * s->stripe + min_u64(rest - min_u64(rest, before), s->stripe);
}

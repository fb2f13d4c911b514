#include "schema/placement.h"

#include "base/hash.h"
#include "base/util.h"
#include "codec/codec.h"
#include <math.h>

/* Links are scarce, so keys spread over servers early. Lanes only pay from a page's worth on. */
enum { MIN_CHUNKS_PER_SERVER = 2, MIN_CHUNKS_PER_LANE = 16 };

uint64_t key_id(const char *name)
{
    return hash_text(name, 0);
}

uint64_t collective_id(const char *name)
{
    return hash_text(name, 1);
}

static uint32_t count_cuts(uint64_t len, uint32_t places, uint64_t min_chunks)
{
    return (uint32_t)max_u64(1, min_u64(places, ceil_div(len, CODEC_CHUNK_ELEMS) / min_chunks));
}

static span cut(span whole, uint32_t index, uint32_t count)
{
    uint64_t chunks = ceil_div(whole.len, CODEC_CHUNK_ELEMS);
    uint64_t from = chunks * index / count * CODEC_CHUNK_ELEMS;
    uint64_t to = min_u64(whole.len, chunks * (index + 1) / count * CODEC_CHUNK_ELEMS);
    return (span){.first = whole.first + from, .len = to - from};
}

static uint32_t home_server(uint64_t id, uint32_t servers)
{
    return (uint32_t)id % servers;
}

static uint32_t home_lane(uint64_t id, uint32_t lanes)
{
    return (uint32_t)(id >> 32) % lanes;
}

uint32_t place_home(const layout *l, uint64_t id)
{
    const uint32_t *first = &l->first_shard[home_server(id, l->servers)];
    return first[0] + home_lane(id, first[1] - first[0]);
}

size_t place_key(const layout *l, uint64_t id, uint64_t len, span *out)
{
    size_t count = 0;
    uint32_t servers = count_cuts(len, l->servers, MIN_CHUNKS_PER_SERVER);
    for (uint32_t i = 0; i < servers; i++) {
        span share = cut((span){.len = len}, i, servers);
        const uint32_t *first = &l->first_shard[(home_server(id, l->servers) + i) % l->servers];
        uint32_t lanes = first[1] - first[0];
        uint32_t parts = count_cuts(share.len, lanes, MIN_CHUNKS_PER_LANE);
        for (uint32_t j = 0; j < parts; j++) {
            out[count] = cut(share, j, parts);
            out[count++].shard = first[0] + (home_lane(id, lanes) + j) % lanes;
        }
    }
    return count;
}

size_t place_portions(const portion *all, uint32_t count, uint64_t id, uint64_t len, span *out)
{
    uint32_t home = home_server(id, count), cuts = count_cuts(len, count, MIN_CHUNKS_PER_SERVER);
    double total = 0, so_far = 0;
    for (uint32_t i = 0; i < cuts; i++)
        total += all[(home + i) % count].weight;

    size_t parts = 0;
    uint64_t chunks = ceil_div(len, CODEC_CHUNK_ELEMS), from = 0;
    for (uint32_t i = 0; i < cuts; i++) {
        const portion *next = &all[(home + i) % count];
        so_far += next->weight;
        uint64_t upto = max_u64(1, (uint64_t)llround(so_far / total * (double)chunks));
        uint64_t to = min_u64(len, upto * CODEC_CHUNK_ELEMS);
        if (to > from || i == 0)
            out[parts++] = (span){next->shard, from, to - from};
        from = to;
    }
    return parts;
}

bool place_at(const seat *at, uint64_t id, uint64_t len, span *out)
{
    uint32_t i = (at->server + at->servers - home_server(id, at->servers)) % at->servers;
    uint32_t j = (at->lane + at->lanes - home_lane(id, at->lanes)) % at->lanes;
    uint32_t servers = count_cuts(len, at->servers, MIN_CHUNKS_PER_SERVER);
    if (i >= servers)
        return false;
    span share = cut((span){.len = len}, i, servers);
    uint32_t parts = count_cuts(share.len, at->lanes, MIN_CHUNKS_PER_LANE);
    if (j >= parts)
        return false;
    *out = cut(share, j, parts);
    return true;
}

size_t place_table(const layout *l, uint64_t id, span *out)
{
    uint32_t home = place_home(l, id), count = layout_shards(l);
    for (uint32_t i = 0; i < count; i++)
        out[i] = (span){.shard = (home + i) % count};
    return count;
}

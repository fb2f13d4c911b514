/* Where a key's elements live. Every client works this out alike from the key's name and length.
 *
 * A key is cut at chunk boundaries into one run of elements per server, and each run into one part
 * per lane. So a server's share does not depend on anyone's lanes. Small keys use fewer servers and
 * lanes, starting from the key's home, which depends on its name alone. */
#pragma once

#include "math/random.h"
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_SERVERS 4096

/* A part is stored in pages, counted from its first element. No frame crosses a page's end. */
#define PAGE_ELEMS 65536

/* Keys and collectives are known on the wire by a hash of their names, each kind apart. */
uint64_t key_id(const char *name);
uint64_t collective_id(const char *name);

/* The id of barriers and drains, which have no name. */
#define FENCE_ID 1

/* Shards are numbered server by server: server i has those from first_shard[i] to first_shard[i+1].
 */
typedef struct layout {
    uint32_t servers;
    uint32_t *first_shard;
} layout;

static inline uint32_t layout_shards(const layout *l)
{
    return l->first_shard[l->servers];
}

typedef struct span {
    uint32_t shard;
    uint64_t first, len;
} span;

/* Fills `out`, which has room for a span per shard, in the order of the elements. Returns how many
 * there are: at least one, and the first is at home. */
size_t place_key(const layout *l, uint64_t id, uint64_t len, span *out);

uint32_t place_home(const layout *l, uint64_t id);

/* A collective stores nothing, so it can be cut in any proportions. */
typedef struct portion {
    uint32_t shard;
    double weight; /* above 0 */
} portion;

/* As place_key(), over some of `count` portions. */
size_t place_portions(const portion *all, uint32_t count, uint64_t id, uint64_t len, span *out);

/* One shard's position among the others. */
typedef struct seat {
    uint32_t server, servers;
    uint32_t lane, lanes;
} seat;

/* The same from one shard's side. False if it has no part of the key. */
bool place_at(const seat *at, uint64_t id, uint64_t len, span *out);

/* A row's server depends on its id and the number of servers, and on nobody's lanes. */
static inline uint32_t row_server(uint64_t id, uint32_t servers)
{
    return (uint32_t)((random_mix(id) >> 32) * servers >> 32);
}

static inline uint32_t row_lane(uint64_t id, uint32_t lanes)
{
    return (uint32_t)((random_mix(id) & UINT32_MAX) * lanes >> 32);
}

static inline uint32_t place_row(const layout *l, uint64_t id)
{
    const uint32_t *first = &l->first_shard[row_server(id, l->servers)];
    return first[0] + row_lane(id, first[1] - first[0]);
}

/* A table has a part on every shard. Fills `out` with an empty span for each, the home first. */
size_t place_table(const layout *l, uint64_t id, span *out);

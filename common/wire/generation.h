/* The names of checkpoints, and what a server tells of those that it holds. */
#pragma once

#include "base/text.h"
#include "wire/frame.h"

/* Keys under this prefix carry the workers' own state into a checkpoint and out of it. They are not
 * listed or counted, and last only until the next checkpoint or the end of the run. */
#define STATE_PREFIX ".gradkv/"

static inline bool is_state_key(const char *name)
{
    return strncmp(name, STATE_PREFIX, sizeof STATE_PREFIX - 1) == 0;
}

#define MAX_GENERATIONS 4096

/* All zero, it stands for what a daemon saves when it stops, which is no checkpoint. */
typedef struct generation {
    uint64_t run;
    uint32_t sequence; /* from 1 */
} generation;

int generation_compare(generation a, generation b); /* negative if `a` is older */

static inline bool generation_equal(generation a, generation b)
{
    return generation_compare(a, b) == 0;
}

typedef struct generation_range {
    generation after, last;
} generation_range;

static inline bool generation_within(generation g, generation_range range)
{
    return generation_compare(range.after, g) < 0 && generation_compare(g, range.last) <= 0;
}

short_text generation_text(generation g); /* "0006480d7a9c21f3-000012" */
bool generation_parse(const char *text, generation *out);

void put_generation(writer *w, generation g);
generation get_generation(reader *r);

/* Each record of the reply to CATALOG. */
typedef struct holding {
    generation generation;
    uint32_t server, servers; /* this server's place when it was written */
    uint64_t bytes;
    uint64_t written_s; /* since 1970 */
    bool complete;      /* every lane's file is here */
    bool confirmed;     /* a worker has seen it whole on all servers */
} holding;

void put_holding(writer *w, const holding *h);
bool get_holding(reader *r, holding *h); /* false at the end, or when the reader has failed */

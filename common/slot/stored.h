/* What is stored of one part: the run of a key's elements that one lane holds, or its share of a
 * table's rows. A collective has one too while it lasts, for its codec's residual.
 *
 * It belongs to a slot or to a snapshot. Offsets named `at` count from its first element. */
#pragma once

#include "base/list.h"
#include "slot/account.h"
#include "slot/array.h"
#include "wire/messages.h"

/* These numbers go into checkpoints. */
typedef enum row_set {
    ROWS_STORED,    /* each with its weights, and then each state of its optimizer */
    ROWS_CANDIDATE, /* under admit_after: ids, each with how often it has been pushed */
    ROW_SET_COUNT,
} row_set;

typedef struct row_counts {
    uint64_t of[ROW_SET_COUNT];
} row_counts;

/* What a part has in a checkpoint's files, where its contents have been left. */
typedef struct filing {
    uint8_t arrays; /* bit i: gkv_array i. It is 0 for a part that is in memory. */
    row_counts rows;
} filing;

typedef struct stored {
    list link;
    uint64_t id;
    uint32_t birth;
    bool home;
    bool ready; /* it has its first value, and the other parts have theirs */
    uint64_t first, len;

    uint64_t version, steps, batch;
    tear torn;
    bool loose;   /* made by a set, so the first declaration may give it options */
    bool adopted; /* and one has */
    bool exact;   /* the value comes from an init or a set */

    struct table *table; /* NULL unless it is a table's */
    filing filed;

    /* The value is exactly what every reader gets, even through a lossy pull_codec. */
    array arrays[ARRAY_COUNT];

    key_spec spec;             /* as declared */
    double hyper[HYPER_COUNT]; /* as configured */
    int64_t max_rows;          /* likewise */
    collective collective;     /* its kind is 0 for a key */
    uint64_t reserved_bytes;
    char name[];
} stored;

/* All of a part but its contents. */
typedef struct definition {
    uint64_t id;
    bool home;
    part_info info;
    collective collective;
} definition;

/* These two give NULL when out of memory. A share refers to the original's pages and rows, and
 * another thread may read it. */
stored *stored_new(pool *from, const definition *d);
stored *stored_share(pool *from, const stored *original);
void stored_free(stored *p);

/* Makes it, and its pages, another pool's. */
void stored_move(stored *p, pool *to);

void stored_describe(const stored *p, part_info *out);

static inline bool stored_is_key(const stored *p)
{
    return p->collective.kind == 0;
}

/* Whether it is worth keeping between rounds, and so in a checkpoint. */
static inline bool stored_lasts(const stored *p)
{
    return stored_is_key(p) || p->arrays[GKV_ARRAY_RESIDUAL].pages;
}

static inline gkv_status stored_no_memory(const stored *p, fault *err)
{
    return fault_set(err, GKV_E_MEMORY, "a server ran out of memory for '%s'", p->name);
}

/* The type in which it is summed. */
gkv_dtype stored_accumulator(const stored *p);
bool stored_has_master(const stored *p);

/* The most memory that it can come to need, with one round's sums and without a table's rows. */
uint64_t stored_bytes(const stored *p);

/* The same with its rows, for one that is filed: counted so roughly that whatever any version could
 * hold under a limit, it can load under it too. */
uint64_t stored_bytes_to_load(const stored *p);

memory_use stored_use(const stored *p);
uint64_t stored_rows(const stored *p);

/* What a snapshot of it refers to. */
uint64_t stored_shared_bytes(const stored *p);

/* Shows the values of these elements. A table's are the weights of its cells, as one array. */
typedef void (*value_visitor)(void *arg, const void *values, size_t len);
void stored_visit(const stored *p, uint64_t at, uint64_t len, value_visitor visit, void *arg);

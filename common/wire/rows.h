/* How the rows of tables travel.
 *
 * The payload of a frame of rows is `id_count` ids, and then, for a push or a set, their
 * `len_elems` values. The results of a pull are values alone, in the order of its ids. A pull
 * carries its request in the header, whose `version` is its aim. */
#pragma once

#include "math/random.h"
#include "schema/placement.h"
#include "schema/spec.h"
#include "wire/payload.h"

/* The positions of a list of ids, grouped by id. */
typedef struct id_groups {
    size_t count;
    uint32_t *first; /* per group, in the order of first appearance */
    uint32_t *next;  /* per position: the next one with its id, or 0 */

    size_t added, cleared, capacity;
    uint32_t *latest; /* a hash table of 1 + an id's latest position */
    size_t cells;
    buffer *memory;
} id_groups;

/* Makes room for `count` ids. False when out of memory. */
bool id_groups_init(id_groups *g, pool *from, size_t count);

/* Groups the list, in steps that take about as long as `most` ids. True when all of it is done. */
bool id_groups_add(id_groups *g, const uint64_t *ids, size_t most);
void id_groups_fini(id_groups *g);

/* The most rows in one frame. */
static inline size_t rows_per_frame(const key_spec *spec)
{
    return PAGE_ELEMS / (size_t)spec->dim;
}

/* Replaces `*values`, the rows that `f` describes, with their encoding, and marks `f`. int8 scales
 * each row on its own. Without the memory or the range to encode them, they go as they are. */
void rows_encode(scratch *tools, frame *f, slice *values, size_t dim, codec_id codec, bool zstd);

/* Gives a reference to the frame's values, which are whole rows of f32. */
gkv_status rows_decode(scratch *tools, const frame *f, slice payload, size_t dim, slice *values,
                       fault *err);

/* The reply to SCAN begins with this. Then come `count` ids, and their rows if they were wanted. */
typedef struct scan_page {
    uint64_t rows;  /* in the whole part */
    uint64_t cells; /* the scan is over when `next` gets here */
    uint64_t next;
    uint32_t count;
} scan_page;

/* The most rows that the reply to this SCAN has. */
static inline uint64_t scan_page_rows(const frame *f, size_t row_bytes)
{
    return min_u64(f->len_elems, 512 * KIB / (sizeof(uint64_t) + row_bytes));
}

void put_scan_page(writer *w, const scan_page *page);
void get_scan_page(reader *r, scan_page *page);

/* The `array` of a CHANGES. */
enum { CHANGES_WRITTEN, CHANGES_REMOVED };

/* The reply to CHANGES begins with this. If there is a journal, it goes on as that to SCAN. */
typedef struct journal_mark {
    uint64_t table; /* differs once the part has been restored */
    uint64_t version;
    uint64_t journal;   /* its id, or 0 if there is none */
    uint64_t forgotten; /* it lacks some of the removals up to this version */
    uint64_t events;    /* counts the writes and removals that it has seen */
} journal_mark;

void put_journal_mark(writer *w, const journal_mark *mark);
void get_journal_mark(reader *r, journal_mark *mark);

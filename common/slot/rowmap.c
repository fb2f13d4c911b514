#include "slot/rowmap.h"

#include "base/prefetch.h"
#include "math/random.h"
#include "wire/carrier.h"

#include <stdlib.h>
#include <string.h>

/* Small slabs make a copy on write cheap, and enough rows in each make its header cheap. */
enum { SLAB_BYTES = 64 * 1024, LEAST_SLAB_SHIFT = 5, MALLOC_BYTES = 16 };
enum { SEGMENT_CELLS = 2048, SPLITS_AHEAD = 32 };

typedef struct entry {
    uint32_t hash;  /* of the cell's id */
    uint32_t chain; /* the next cell in its bucket, or among the free ones */
} entry;

typedef struct segment {
    uint32_t buckets[SEGMENT_CELLS];
    entry entries[SEGMENT_CELLS];
} segment;

static size_t slab_bytes(const row_slabs *s)
{
    return row_stride(s) << s->slab_shift;
}

void rowmap_init(rowmap *m, uint32_t width, bool ordered)
{
    *m = (rowmap){.first_free = NO_CELL, .buckets = 1};
    m->rows = (row_slabs){.slab_shift = LEAST_SLAB_SHIFT,
                          .width = width,
                          .ordered = ordered,
                          .oldest = NO_CELL,
                          .newest = NO_CELL};
    while (2 * slab_bytes(&m->rows) <= SLAB_BYTES)
        m->rows.slab_shift++;
}

void row_slabs_fini(row_slabs *s)
{
    for (size_t i = 0; i < s->slab_count; i++)
        buffer_unref(s->slabs[i]);
    free(s->slabs);
    *s = (row_slabs){0};
}

void rowmap_fini(rowmap *m)
{
    row_slabs_fini(&m->rows);
    for (size_t i = 0; i < m->segment_count; i++)
        free(m->segments[i]);
    free(m->segments);
}

/* ---- Memory ---- */

static void slab_free(buffer *slab)
{
    free(slab);
}

/* Not from the pool, whose rounding of sizes could cost a row more than its index does. */
static buffer *slab_new(const row_slabs *s)
{
    buffer *slab = malloc(sizeof *slab + slab_bytes(s));
    if (slab)
        *slab = (buffer){.data = (uint8_t *)(slab + 1), .refs = 1, .returned = slab_free};
    return slab;
}

static size_t slabs_for(const rowmap *m, uint64_t more)
{
    return max_u64(m->rows.slab_count, ceil_div(m->rows.count + more, 1U << m->rows.slab_shift));
}

/* There are never more buckets than cells. */
static size_t segments_for(const rowmap *m, size_t slabs)
{
    return ceil_div(slabs << m->rows.slab_shift, SEGMENT_CELLS);
}

uint64_t rowmap_bytes(const rowmap *m, uint64_t more)
{
    size_t slabs = slabs_for(m, more);
    return slabs * (slab_bytes(&m->rows) + sizeof(buffer) + MALLOC_BYTES + sizeof(buffer *)) +
           segments_for(m, slabs) * sizeof(segment);
}

uint64_t rowmap_room(const rowmap *m)
{
    return min_u64(m->rows.slab_count << m->rows.slab_shift, ROWMAP_MAX_CELLS) - m->rows.count;
}

static bool grow_directory(void *directory, size_t *capacity, size_t needed)
{
    if (needed <= *capacity)
        return true;
    void *bigger = realloc(*(void **)directory, (needed + needed / 4) * sizeof(void *));
    if (!bigger)
        return false;
    *(void **)directory = bigger;
    *capacity = needed + needed / 4;
    return true;
}

static bool grow(rowmap *m)
{
    row_slabs *s = &m->rows;
    size_t slabs = slabs_for(m, 1), segments = segments_for(m, slabs);
    if (s->count == ROWMAP_MAX_CELLS || !grow_directory(&s->slabs, &m->slab_capacity, slabs) ||
        !grow_directory(&m->segments, &m->segment_capacity, segments))
        return false;
    for (; m->segment_count < segments; m->segment_count++) {
        segment *next = malloc(sizeof *next);
        if (!next)
            return false;
        memset(next->buckets, 0xff, sizeof next->buckets);
        m->segments[m->segment_count] = next;
    }
    for (; s->slab_count < slabs; s->slab_count++)
        if (!(s->slabs[s->slab_count] = slab_new(s)))
            return false;
    return true;
}

bool rowmap_lend(rowmap *m, row_slabs *out)
{
    buffer **slabs = malloc((m->rows.slab_count + 1) * sizeof(buffer *));
    if (!slabs)
        return false;
    for (size_t i = 0; i < m->rows.slab_count; i++)
        slabs[i] = buffer_ref(m->rows.slabs[i]);
    *out = m->rows;
    out->slabs = slabs;
    m->lent = true;
    return true;
}

/* Makes sure that nobody else refers to the cell's slab. */
static bool unshare(rowmap *m, uint32_t cell)
{
    if (!m->lent || cell == NO_CELL)
        return true;
    buffer **slab = &m->rows.slabs[cell >> m->rows.slab_shift];
    if ((*slab)->refs == 1)
        return true;
    buffer *copy = slab_new(&m->rows);
    if (!copy)
        return false;
    memcpy(copy->data, (*slab)->data, slab_bytes(&m->rows));
    buffer_unref(*slab);
    *slab = copy;
    return true;
}

/* ---- The index ---- */

/* Unlike the hash that places a row, on which all the rows of a shard partly agree. */
static uint32_t hash_of(uint64_t id)
{
    return (uint32_t)random_mix(~id);
}

static uint32_t *bucket_at(const rowmap *m, uint64_t index)
{
    return &m->segments[index / SEGMENT_CELLS]->buckets[index % SEGMENT_CELLS];
}

static uint32_t *bucket_of(const rowmap *m, uint32_t hash)
{
    uint64_t index = hash & m->mask;
    return bucket_at(m, index < m->buckets ? index : index & m->mask >> 1);
}

static entry *entry_at(const rowmap *m, uint32_t cell)
{
    return &m->segments[cell / SEGMENT_CELLS]->entries[cell % SEGMENT_CELLS];
}

uint32_t rowmap_find(const rowmap *m, uint64_t id)
{
    uint32_t hash = hash_of(id), cell = m->rows.count ? *bucket_of(m, hash) : NO_CELL;
    while (cell != NO_CELL && (entry_at(m, cell)->hash != hash || row_at(&m->rows, cell)->id != id))
        cell = entry_at(m, cell)->chain;
    return cell;
}

/* Gives each id the first cell with its hash. It takes one step along every id's chain in turn, so
 * that their misses overlap. */
static void guess_cells(const rowmap *m, const uint64_t *ids, size_t count,
                        uint32_t *restrict cells)
{
    uint32_t hashes[ROWMAP_PREFETCH_IDS];
    const uint32_t *buckets[ROWMAP_PREFETCH_IDS];
    const entry *entries[ROWMAP_PREFETCH_IDS];
    size_t sought[ROWMAP_PREFETCH_IDS], left = 0;
    for (size_t i = 0; i < count; i++) {
        hashes[i] = hash_of(ids[i]);
        buckets[i] = bucket_of(m, hashes[i]);
        __builtin_prefetch(buckets[i]);
    }
    for (size_t i = 0; i < count; i++) {
        if ((cells[i] = *buckets[i]) == NO_CELL)
            continue;
        entries[i] = entry_at(m, cells[i]);
        __builtin_prefetch(entries[i]);
        sought[left++] = i;
    }
    while ((count = left) > 0) {
        left = 0;
        for (size_t n = 0; n < count; n++) {
            size_t i = sought[n];
            if (entries[i]->hash == hashes[i] || (cells[i] = entries[i]->chain) == NO_CELL)
                continue;
            entries[i] = entry_at(m, cells[i]);
            __builtin_prefetch(entries[i]);
            sought[left++] = i;
        }
    }
}

/* Gives the guesses for the first few ids, and says how many those are. */
static size_t prefetch_rows(const rowmap *m, const uint64_t *ids, size_t count, size_t width,
                            uint32_t *cells)
{
    size_t found = 0;
    const row *rows[ROWMAP_PREFETCH_IDS];
    count = m->rows.count ? min_u64(count, ROWMAP_PREFETCH_IDS) : 0;
    guess_cells(m, ids, count, cells);
    for (size_t i = 0; i < count; i++) { /* first one line of each, to overlap the page walks */
        if (cells[i] == NO_CELL)
            continue;
        rows[found] = row_at(&m->rows, cells[i]);
        __builtin_prefetch(rows[found++]);
    }
    for (size_t i = 0; i < found; i++)
        prefetch_start(rows[i], sizeof(row) + width * sizeof(float));
    return count;
}

void rowmap_prefetch(const rowmap *m, const uint64_t *ids, size_t count, size_t width)
{
    uint32_t unused[ROWMAP_PREFETCH_IDS];
    prefetch_rows(m, ids, count, width, unused);
}

void rowmap_find_some(const rowmap *m, const uint64_t *ids, size_t count, size_t width,
                      uint32_t cells[ROWMAP_PREFETCH_IDS])
{
    memset(cells, 0xff, ROWMAP_PREFETCH_IDS * sizeof *cells);
    count = prefetch_rows(m, ids, count, width, cells);
    for (size_t i = 0; i < count; i++)
        if (cells[i] != NO_CELL && row_at(&m->rows, cells[i])->id != ids[i])
            cells[i] = rowmap_find(m, ids[i]);
}

static void chain_in(rowmap *m, uint32_t cell)
{
    entry *e = entry_at(m, cell);
    uint32_t *bucket = bucket_of(m, e->hash);
    e->chain = *bucket;
    *bucket = cell;
}

/* Brings in the chains of the buckets that are split next, as guess_cells() does. */
static void prefetch_chains(const rowmap *m, uint64_t first)
{
    uint32_t cells[SPLITS_AHEAD];
    size_t count = min_u64(SPLITS_AHEAD, m->buckets - first);
    for (size_t i = 0; i < count; i++)
        cells[i] = *bucket_at(m, first + i);
    while (count > 0) {
        size_t left = 0;
        for (size_t i = 0; i < count; i++)
            if (cells[i] != NO_CELL)
                __builtin_prefetch(entry_at(m, cells[left++] = cells[i]));
        for (size_t i = 0; i < left; i++)
            cells[i] = entry_at(m, cells[i])->chain;
        count = left;
    }
}

static void split_bucket(rowmap *m)
{
    if (m->buckets > m->mask)
        m->mask = 2 * m->mask + 1;
    uint64_t index = m->buckets++ & m->mask >> 1;
    if (index % SPLITS_AHEAD == 0)
        prefetch_chains(m, index);
    uint32_t cell = *bucket_at(m, index);
    *bucket_at(m, index) = NO_CELL;
    for (uint32_t next; cell != NO_CELL; cell = next) {
        next = entry_at(m, cell)->chain;
        chain_in(m, cell);
    }
}

/* ---- The order of writing ---- */

static bool unshare_with_neighbours(rowmap *m, uint32_t cell)
{
    if (!unshare(m, cell))
        return false;
    const row *r = row_at(&m->rows, cell);
    return unshare(m, r->older) && unshare(m, r->newer) && unshare(m, m->rows.newest);
}

static void leave_order(row_slabs *s, uint32_t cell)
{
    const row *r = row_at(s, cell);
    if (!s->ordered)
        return;
    *(r->older == NO_CELL ? &s->oldest : &row_at(s, r->older)->newer) = r->newer;
    *(r->newer == NO_CELL ? &s->newest : &row_at(s, r->newer)->older) = r->older;
}

static row *become_newest(row_slabs *s, uint32_t cell)
{
    row *r = row_at(s, cell);
    r->older = s->newest;
    r->newer = NO_CELL;
    if (s->ordered) {
        *(s->newest == NO_CELL ? &s->oldest : &row_at(s, s->newest)->newer) = cell;
        s->newest = cell;
    }
    return r;
}

row *rowmap_add(rowmap *m, uint64_t id)
{
    if (rowmap_room(m) == 0 && !grow(m))
        return NULL;
    row_slabs *s = &m->rows;
    uint32_t cell = m->first_free != NO_CELL ? m->first_free : s->cells;
    if (!unshare(m, cell) || !unshare(m, s->newest))
        return NULL;
    if (cell == s->cells)
        s->cells++;
    else
        m->first_free = entry_at(m, cell)->chain;
    if (++s->count > m->buckets)
        split_bucket(m);
    row_at(s, cell)->id = id;
    entry_at(m, cell)->hash = hash_of(id);
    chain_in(m, cell);
    return become_newest(s, cell);
}

row *rowmap_update(rowmap *m, uint32_t cell)
{
    if (!unshare_with_neighbours(m, cell))
        return NULL;
    leave_order(&m->rows, cell);
    return become_newest(&m->rows, cell);
}

void rowmap_begin_order(rowmap *m)
{
    if (!m->rows.ordered)
        m->unordered = m->rows.cells;
    m->rows.ordered = true;
}

bool rowmap_order_some(rowmap *m, uint64_t most)
{
    for (; m->unordered > 0 && most > 0; m->unordered--, most--) {
        uint32_t cell = m->rows.cells - m->unordered;
        if (cell_is_free(&m->rows, cell))
            continue;
        if (!unshare(m, cell) || !unshare(m, m->rows.newest))
            return false;
        become_newest(&m->rows, cell);
    }
    return true;
}

void rowmap_interleave(rowmap *m, uint32_t first)
{
    uint64_t earlier = first, later = m->rows.count - first;
    if (!m->rows.ordered || earlier == 0 || later == 0)
        return;
    for (uint64_t i = 0, j = 0; i < earlier || j < later;) {
        bool earlier_is_due = j == later || (i < earlier && (i + 1) * later <= (j + 1) * earlier);
        rowmap_update(m, earlier_is_due ? m->rows.oldest : (uint32_t)(first + j));
        *(earlier_is_due ? &i : &j) += 1;
    }
}

static uint32_t next_in_use(const row_slabs *s, uint32_t cell)
{
    while (cell < s->cells && cell_is_free(s, cell))
        cell++;
    return cell < s->cells ? cell : NO_CELL;
}

uint32_t cell_first(const row_slabs *s)
{
    return s->ordered ? s->oldest : next_in_use(s, 0);
}

uint32_t cell_after(const row_slabs *s, uint32_t cell)
{
    return s->ordered ? row_at(s, cell)->newer : next_in_use(s, cell + 1);
}

bool rowmap_remove(rowmap *m, uint32_t cell)
{
    row_slabs *s = &m->rows;
    if (!unshare_with_neighbours(m, cell))
        return false;
    entry *e = entry_at(m, cell);
    uint32_t *link = bucket_of(m, e->hash);
    while (*link != cell)
        link = &entry_at(m, *link)->chain;
    *link = e->chain;
    leave_order(s, cell);
    row_at(s, cell)->older = cell;
    e->chain = m->first_free;
    m->first_free = cell;
    s->count--;
    return true;
}

/* ---- To another process ---- */

static bool add_slab(rowmap *m)
{
    row_slabs *s = &m->rows;
    if (!grow_directory(&s->slabs, &m->slab_capacity, s->slab_count + 1))
        return false;
    s->slabs[s->slab_count] = slab_new(s);
    return s->slabs[s->slab_count] && ++s->slab_count;
}

static bool add_segment(rowmap *m)
{
    if (!grow_directory(&m->segments, &m->segment_capacity, m->segment_count + 1))
        return false;
    m->segments[m->segment_count] = calloc(1, sizeof(segment)); /* a seed sends all of it */
    return m->segments[m->segment_count] && ++m->segment_count;
}

static bool is_link(const rowmap *m, uint32_t cell)
{
    return cell == NO_CELL || cell < m->rows.cells;
}

/* Whether nothing in it points outside it. */
static bool is_within_bounds(const rowmap *m)
{
    const row_slabs *s = &m->rows;
    bool ok = s->cells <= (uint64_t)s->slab_count << s->slab_shift && s->cells != NO_CELL &&
              s->count <= s->cells && m->unordered <= s->cells &&
              m->segment_count >= segments_for(m, s->slab_count) &&
              m->buckets <= max_u64(s->cells, 1) && (m->mask & (m->mask + 1)) == 0 &&
              m->buckets > m->mask / 2 && m->buckets - 1 <= m->mask && is_link(m, s->oldest) &&
              is_link(m, s->newest) && is_link(m, m->first_free) &&
              (m->first_free == NO_CELL) == (s->count == s->cells);
    for (uint64_t i = 0; ok && i < m->segment_count * SEGMENT_CELLS; i++)
        ok = is_link(m, *bucket_at(m, i));
    for (uint32_t cell = 0; ok && cell < s->cells; cell++)
        ok = is_link(m, entry_at(m, cell)->chain) && is_link(m, row_at(s, cell)->older) &&
             is_link(m, row_at(s, cell)->newer);
    return ok;
}

/* Every row keeps its cell, and so its place in a scan. */
void rowmap_carry(carrier *c, rowmap *m)
{
    row_slabs *s = &m->rows;
    CARRY(c, s->cells);
    CARRY(c, s->count);
    CARRY(c, s->ordered);
    CARRY(c, s->oldest);
    CARRY(c, s->newest);
    CARRY(c, m->first_free);
    CARRY(c, m->unordered);
    CARRY(c, m->buckets);
    CARRY(c, m->mask);
    m->lent |= !c->reads;
    size_t slabs = carry_number(c, s->slab_count), segments = carry_number(c, m->segment_count);
    for (size_t i = 0; i < slabs && carrier_is_well(c); i++) {
        uint64_t first = (uint64_t)i << s->slab_shift;
        uint64_t used = min_u64(s->cells - min_u64(s->cells, first), 1U << s->slab_shift);
        if (!(c->failed = c->reads && !add_slab(m)))
            carry_memory(c, s->slabs[i]->data, used * row_stride(s), s->slabs[i]);
    }
    for (size_t i = 0; i < segments && carrier_is_well(c); i++)
        if (!(c->failed = c->reads && !add_segment(m)))
            carry_memory(c, m->segments[i], sizeof(segment), NULL);
    c->failed |= c->reads && carrier_is_well(c) && !is_within_bounds(m);
}

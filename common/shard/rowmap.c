#include "shard/rowmap.h"

#include "math/random.h"

#include <stdlib.h>
#include <string.h>

/* Small slabs make a copy on write cheap, and enough rows in each make its header cheap. */
enum { SLAB_BYTES = 64 * 1024, LEAST_SLAB_SHIFT = 5, MALLOC_BYTES = 16 };
enum { SEGMENT_SLOTS = 2048, SPLITS_AHEAD = 32, LINE_BYTES = 64, MOST_PREFETCHED_BYTES = 1024 };

typedef struct entry {
    uint32_t hash;  /* of the slot's id */
    uint32_t chain; /* the next slot in its bucket, or among the free ones */
} entry;

typedef struct segment {
    uint32_t buckets[SEGMENT_SLOTS];
    entry entries[SEGMENT_SLOTS];
} segment;

static size_t slab_bytes(const row_slabs *s)
{
    return row_stride(s) << s->slab_shift;
}

void rowmap_init(rowmap *m, uint32_t width, bool ordered)
{
    *m = (rowmap){.first_free = NO_SLOT, .buckets = 1};
    m->rows = (row_slabs){.slab_shift = LEAST_SLAB_SHIFT,
                          .width = width,
                          .ordered = ordered,
                          .oldest = NO_SLOT,
                          .newest = NO_SLOT};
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

/* There are never more buckets than slots. */
static size_t segments_for(const rowmap *m, size_t slabs)
{
    return ceil_div(slabs << m->rows.slab_shift, SEGMENT_SLOTS);
}

uint64_t rowmap_bytes(const rowmap *m, uint64_t more)
{
    size_t slabs = slabs_for(m, more);
    return slabs * (slab_bytes(&m->rows) + sizeof(buffer) + MALLOC_BYTES + sizeof(buffer *)) +
           segments_for(m, slabs) * sizeof(segment);
}

uint64_t rowmap_room(const rowmap *m)
{
    return min_u64(m->rows.slab_count << m->rows.slab_shift, ROWMAP_MAX_SLOTS) - m->rows.count;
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

bool rowmap_make_room(rowmap *m, uint64_t more)
{
    row_slabs *s = &m->rows;
    size_t slabs = slabs_for(m, more), segments = segments_for(m, slabs);
    if (s->count + more > ROWMAP_MAX_SLOTS ||
        !grow_directory(&s->slabs, &m->slab_capacity, slabs) ||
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

/* Makes sure that nobody else refers to the slot's slab. */
static bool unshare(rowmap *m, uint32_t slot)
{
    if (!m->lent || slot == NO_SLOT)
        return true;
    buffer **slab = &m->rows.slabs[slot >> m->rows.slab_shift];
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
    return &m->segments[index / SEGMENT_SLOTS]->buckets[index % SEGMENT_SLOTS];
}

static uint32_t *bucket_of(const rowmap *m, uint32_t hash)
{
    uint64_t index = hash & m->mask;
    return bucket_at(m, index < m->buckets ? index : index & m->mask >> 1);
}

static entry *entry_at(const rowmap *m, uint32_t slot)
{
    return &m->segments[slot / SEGMENT_SLOTS]->entries[slot % SEGMENT_SLOTS];
}

uint32_t rowmap_find(const rowmap *m, uint64_t id)
{
    uint32_t hash = hash_of(id), slot = m->rows.count ? *bucket_of(m, hash) : NO_SLOT;
    while (slot != NO_SLOT && (entry_at(m, slot)->hash != hash || row_at(&m->rows, slot)->id != id))
        slot = entry_at(m, slot)->chain;
    return slot;
}

static void prefetch(const void *data, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += LINE_BYTES)
        __builtin_prefetch((const char *)data + at);
    __builtin_prefetch((const char *)data + bytes - 1);
}

/* Takes one step along every id's chain in turn, so that their misses overlap. */
void rowmap_prefetch(const rowmap *m, const uint64_t *ids, size_t count, size_t width)
{
    size_t bytes = min_u64(sizeof(row) + width * sizeof(float), MOST_PREFETCHED_BYTES), found = 0;
    uint32_t sought[ROWMAP_PREFETCH_IDS];
    const uint32_t *links[ROWMAP_PREFETCH_IDS];
    const row *rows[ROWMAP_PREFETCH_IDS];
    count = m->rows.count ? min_u64(count, ROWMAP_PREFETCH_IDS) : 0;
    for (size_t i = 0; i < count; i++) {
        sought[i] = hash_of(ids[i]);
        links[i] = bucket_of(m, sought[i]);
        __builtin_prefetch(links[i]);
    }
    while (count > 0) {
        for (size_t i = 0; i < count; i++)
            if (*links[i] != NO_SLOT)
                __builtin_prefetch(entry_at(m, *links[i]));
        size_t left = 0;
        for (size_t i = 0; i < count; i++) {
            const entry *e = *links[i] == NO_SLOT ? NULL : entry_at(m, *links[i]);
            if (e && e->hash == sought[i]) {
                rows[found++] = row_at(&m->rows, *links[i]);
            } else if (e) {
                sought[left] = sought[i];
                links[left++] = &e->chain;
            }
        }
        count = left;
    }
    for (size_t i = 0; i < found; i++) /* first one line of each, to overlap the page walks */
        __builtin_prefetch(rows[i]);
    for (size_t i = 0; i < found; i++)
        prefetch(rows[i], bytes);
}

static void chain_in(rowmap *m, uint32_t slot)
{
    entry *e = entry_at(m, slot);
    uint32_t *bucket = bucket_of(m, e->hash);
    e->chain = *bucket;
    *bucket = slot;
}

/* Brings in the chains of the buckets that are split next, as rowmap_prefetch() does. */
static void prefetch_chains(const rowmap *m, uint64_t first)
{
    uint32_t slots[SPLITS_AHEAD];
    size_t count = min_u64(SPLITS_AHEAD, m->buckets - first);
    for (size_t i = 0; i < count; i++)
        slots[i] = *bucket_at(m, first + i);
    while (count > 0) {
        size_t left = 0;
        for (size_t i = 0; i < count; i++)
            if (slots[i] != NO_SLOT)
                __builtin_prefetch(entry_at(m, slots[left++] = slots[i]));
        for (size_t i = 0; i < left; i++)
            slots[i] = entry_at(m, slots[i])->chain;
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
    uint32_t slot = *bucket_at(m, index);
    *bucket_at(m, index) = NO_SLOT;
    for (uint32_t next; slot != NO_SLOT; slot = next) {
        next = entry_at(m, slot)->chain;
        chain_in(m, slot);
    }
}

/* ---- The order of writing ---- */

static bool unshare_with_neighbours(rowmap *m, uint32_t slot)
{
    if (!unshare(m, slot))
        return false;
    const row *r = row_at(&m->rows, slot);
    return unshare(m, r->older) && unshare(m, r->newer) && unshare(m, m->rows.newest);
}

static void leave_order(row_slabs *s, uint32_t slot)
{
    const row *r = row_at(s, slot);
    if (!s->ordered)
        return;
    *(r->older == NO_SLOT ? &s->oldest : &row_at(s, r->older)->newer) = r->newer;
    *(r->newer == NO_SLOT ? &s->newest : &row_at(s, r->newer)->older) = r->older;
}

static row *become_newest(row_slabs *s, uint32_t slot)
{
    row *r = row_at(s, slot);
    r->older = s->newest;
    r->newer = NO_SLOT;
    if (s->ordered) {
        *(s->newest == NO_SLOT ? &s->oldest : &row_at(s, s->newest)->newer) = slot;
        s->newest = slot;
    }
    return r;
}

row *rowmap_add(rowmap *m, uint64_t id)
{
    row_slabs *s = &m->rows;
    uint32_t slot = m->first_free != NO_SLOT ? m->first_free : s->slots;
    if (!unshare(m, slot) || !unshare(m, s->newest))
        return NULL;
    if (slot == s->slots)
        s->slots++;
    else
        m->first_free = entry_at(m, slot)->chain;
    if (++s->count > m->buckets)
        split_bucket(m);
    row_at(s, slot)->id = id;
    entry_at(m, slot)->hash = hash_of(id);
    chain_in(m, slot);
    return become_newest(s, slot);
}

row *rowmap_update(rowmap *m, uint32_t slot)
{
    if (!unshare_with_neighbours(m, slot))
        return NULL;
    leave_order(&m->rows, slot);
    return become_newest(&m->rows, slot);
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

static uint32_t next_in_use(const row_slabs *s, uint32_t slot)
{
    while (slot < s->slots && slot_is_free(s, slot))
        slot++;
    return slot < s->slots ? slot : NO_SLOT;
}

uint32_t slot_first(const row_slabs *s)
{
    return s->ordered ? s->oldest : next_in_use(s, 0);
}

uint32_t slot_after(const row_slabs *s, uint32_t slot)
{
    return s->ordered ? row_at(s, slot)->newer : next_in_use(s, slot + 1);
}

bool rowmap_remove(rowmap *m, uint32_t slot)
{
    row_slabs *s = &m->rows;
    if (!unshare_with_neighbours(m, slot))
        return false;
    entry *e = entry_at(m, slot);
    uint32_t *link = bucket_of(m, e->hash);
    while (*link != slot)
        link = &entry_at(m, *link)->chain;
    *link = e->chain;
    leave_order(s, slot);
    row_at(s, slot)->older = slot;
    e->chain = m->first_free;
    m->first_free = slot;
    s->count--;
    return true;
}

#include "tests/sim/shadow.h"

#include "shard/carry.h"
#include "slot/slot.h"
#include "tests/sim/census.h"
#include "tests/sim/os/kernel.h"

#include <stdlib.h>
#include <string.h>

typedef struct shadow {
    slot slot;
    account memory;
    scratch tools;
} shadow;

const char slot_takes_set;

REAL(void, slot_init, slot *s, scratch *tools, account *memory, slot_tap tap);
REAL(void, slot_fini, slot *s);

static size_t page_bytes(const array *a, uint64_t at)
{
    return (page_end(at, a->len) - at) * dtype_size(a->dtype);
}

/* ---- Comparing ---- */

static bool same_bytes(const void *a, const void *b, size_t len)
{
    return memcmp(a, b, len) == 0;
}

static bool same_array(const array *a, const array *b)
{
    for (uint64_t at = 0; at < a->len; at += PAGE_ELEMS) {
        const buffer *x = array_page(a, at), *y = array_page(b, at);
        if (x && y ? !same_bytes(x->data, y->data, page_bytes(a, at)) : x != y)
            return false;
    }
    return true;
}

static bool same_rows(const row_slabs *a, const row_slabs *b)
{
    if (a->count != b->count || a->width != b->width)
        return false;
    for (uint32_t i = cell_first(a), j = cell_first(b); i != NO_CELL;
         i = cell_after(a, i), j = cell_after(b, j)) {
        const row *x = row_at(a, i), *y = row_at(b, j);
        if (x->id != y->id || !same_bytes(row_values(x), row_values(y), a->width * sizeof(float)))
            return false;
    }
    return true;
}

#define SAME(member)                                                                               \
    REQUIRE(same_bytes(&real->member, &copy->member, sizeof real->member),                         \
            "a slot and its shadow differ in " #member)

static void compare_parts(const stored *real, const stored *copy)
{
    REQUIRE(real && copy, "only one of a slot and its shadow has a part");
    SAME(birth);
    SAME(ready);
    SAME(first);
    SAME(len);
    SAME(spec.hyper);
    SAME(spec.optimizer);
    SAME(spec.max_rows);
    SAME(max_rows);
    SAME(hyper);
    SAME(version);
    SAME(steps);
    SAME(batch);
    SAME(torn);
    SAME(loose);
    SAME(adopted);
    SAME(exact);
    for (int i = 0; i < ARRAY_COUNT; i++)
        REQUIRE(same_array(&real->arrays[i], &copy->arrays[i]),
                "array %d of '%s' differs from its shadow", i, real->name);
    for (int i = 0; real->table && i < ROW_SET_COUNT; i++)
        REQUIRE(same_rows(&real->table->sets[i].rows, &copy->table->sets[i].rows),
                "the rows of '%s' differ from their shadow", real->name);
}

static void compare_slots(const slot *real, const slot *copy)
{
    SAME(history.birth);
    SAME(history.failed);
    SAME(history.touched);
    SAME(history.incomplete);
    SAME(history.joined);
    SAME(history.witnessed);
    SAME(totals.keys);
    SAME(totals.value_bytes);
    SAME(totals.table_rows);
    SAME(totals.unfinished);
}

/* ---- Copying what a change carries, and a slot would keep or overwrite ---- */

static slice copy_bytes(pool *from, const void *data, size_t len)
{
    slice copy;
    REQUIRE(slice_copy(from, data, len, &copy), "out of memory");
    return copy;
}

static array copy_array(pool *from, const array *original)
{
    array copy = {.len = original->len, .dtype = original->dtype};
    for (uint64_t at = 0; at / PAGE_ELEMS < array_page_count(original); at += PAGE_ELEMS) {
        if (!array_page(original, at))
            continue;
        slice page = copy_bytes(from, array_at(original, at), page_bytes(original, at));
        REQUIRE(array_put(&copy, from, at, page.owner), "out of memory");
        slice_drop(&page);
    }
    return copy;
}

static void copy_rows(rowmap *to, const row_slabs *original)
{
    for (uint32_t i = cell_first(original); i != NO_CELL; i = cell_after(original, i)) {
        row *copy = rowmap_add(to, row_at(original, i)->id);
        REQUIRE(copy, "out of memory");
        memcpy(row_values(copy), row_values(row_at(original, i)), original->width * sizeof(float));
    }
}

static stored *copy_part(pool *from, const stored *original)
{
    definition d = {original->id, original->home, .collective = original->collective};
    stored_describe(original, &d.info);
    stored *copy = stored_new(from, &d);
    REQUIRE(copy, "out of memory");
    for (int i = 0; i < ARRAY_COUNT; i++)
        copy->arrays[i] = copy_array(from, &original->arrays[i]);
    for (int i = 0; original->table && i < ROW_SET_COUNT; i++)
        copy_rows(&copy->table->sets[i], &original->table->sets[i].rows);
    return copy;
}

/* ---- Promises ---- */

static struct promise {
    uint64_t key, version;
} promises[16];

static struct promise *promise_for(uint64_t key)
{
    struct promise *p = promises;
    while (p->key && p->key != key)
        p++;
    return p;
}

void shadows_promise(uint64_t key, uint64_t version)
{
    *promise_for(key) = (struct promise){key, version};
}

void shadows_forget_promises(void)
{
    memset(promises, 0, sizeof promises);
}

/* ---- Following ---- */

static void apply(shadow *s, const change *c)
{
    fault why;
    REQUIRE(slot_apply(&s->slot, c, &why) == GKV_OK, "a shadow refuses a change: %s", why.message);
}

static void apply_update(shadow *s, change c)
{
    const update *real = c.update;
    const stored *p = slot_find(&s->slot, c.key);
    uint64_t promised = promise_for(c.key)->version;
    REQUIRE(promised == 0 || p->version > promised,
            "a round of '%s' closes after a barrier that all ranks pushed it before", p->name);
    update u = {real->at, real->len, .step = real->step, .new_states = real->new_states};
    if (u.len > 0)
        u.gradient = copy_bytes(s->tools.pool, real->gradient.data,
                                u.len * dtype_size(stored_accumulator(p)));
    c.update = &u;
    apply(s, &c);
    slice_drop(&u.gradient);
    slice_drop(&u.plain);
    slice_drop(&u.packed);
}

static void apply_copy(shadow *s, change c)
{
    array values;
    row_batch rows;
    if (c.kind == CHANGE_SET) {
        values = copy_array(s->tools.pool, c.set.values);
        c.set.values = &values;
    } else if (c.kind == CHANGE_INSTALL) {
        c.installed = copy_part(s->tools.pool, c.installed);
    } else if (c.kind == CHANGE_UPDATE_ROWS) {
        rows = *c.rows;
        c.rows = &rows;
    }
    if (c.kind == CHANGE_UPDATE)
        apply_update(s, c);
    else
        apply(s, &c);
}

/* A part is compared before anything could hide a difference: a set, a count, or its deletion. */
static void follow(void *arg, const slot *real, const change *c)
{
    shadow *s = arg;
    if (real->memory->borrows) /* a view of a checkpoint, whose contents stay in the files */
        return;
    compare_slots(real, &s->slot);
    if (c->kind == CHANGE_SET || c->kind == CHANGE_COUNT || c->kind == CHANGE_MEND ||
        c->kind == CHANGE_DELETE) {
        compare_parts(slot_find(real, c->key), slot_find(&s->slot, c->key));
        census_note("judged", "a part against its shadow");
    }
    if (c->kind == CHANGE_SET)
        fibers_wake(&slot_takes_set);
    s->slot.seat = real->seat;
    apply_copy(s, *c);
}

/* This reaches the slots of ranks in allreduce mode too, whose configuration is the library's. */
STAND_IN(void, slot_init, slot *real, scratch *tools, account *memory, slot_tap tap)
{
    shadow *s = calloc(1, sizeof *s);
    REQUIRE(s && scratch_init(&s->tools, tools->kernels), "out of memory");
    real_slot_init(&s->slot, &s->tools, &s->memory, tap);
    real_slot_init(real, tools, memory, (slot_tap){follow, s});
}

STAND_IN(void, slot_fini, slot *real)
{
    shadow *s = real->tap.arg;
    if (!real->memory->borrows)
        compare_slots(real, &s->slot);
    LIST_EACH (stored, p, &s->slot.parts, link)
        compare_parts(slot_find(real, p->id), p);
    real_slot_fini(real);
    real_slot_fini(&s->slot);
    scratch_fini(&s->tools);
    free(s);
}

REAL(void, carry_shard, carrier *c, shard *s, const endpoint *ends, size_t count);

/* A slot that comes as a seed has had no changes, so its shadow begins as a copy. */
STAND_IN(void, carry_shard, carrier *c, shard *of, const endpoint *ends, size_t count)
{
    real_carry_shard(c, of, ends, count);
    const job *j = LIST_HEAD_OF(&of->jobs, job, link);
    if (!c->reads || !j)
        return;
    shadow *s = j->slot.tap.arg;
    census_note("replicas", list_empty(&j->rounds) ? "a seed between rounds" : "a seed in a round");
    if (!list_empty(&j->waiters))
        census_note("replicas", "a seed with operations that wait");
    LIST_EACH (stored, p, &j->slot.parts, link) {
        stored *copy = copy_part(s->tools.pool, p);
        apply(s, &(change){CHANGE_INSTALL, p->id, .installed = copy});
        copy->ready = p->ready;
    }
    s->slot.history = j->slot.history;
    s->slot.totals = j->slot.totals;
}

#include "slot/slot.h"

#include "wire/generation.h"

#include <string.h>

/* A change in the making. */
typedef struct edit {
    slot *slot;
    stored *part; /* NULL until a new one has been made */
    const change *change;
} edit;

void slot_init(slot *s, scratch *tools, account *memory, slot_tap tap)
{
    *s = (slot){tools, memory, tap, .journals.budget = memory->budget};
    list_init(&s->parts);
}

/* Adds a part to the totals, or with -1 takes it off. */
static void count(slot *s, const stored *p, int sign)
{
    if (!p->ready || !stored_is_key(p) || is_state_key(p->name))
        return;
    uint64_t rows = stored_rows(p), times = (uint64_t)sign;
    s->totals.unfinished += times * (p->torn == TORN_BY_OBSERVER);
    s->totals.keys += times * p->home;
    s->totals.table_rows += times * rows;
    s->totals.value_bytes +=
        times * (p->len + rows * (uint64_t)p->spec.dim) * dtype_size(p->spec.dtype);
}

static void release(slot *s, stored *p)
{
    account_release(s->memory, stored_use(p),
                    p->reserved_bytes + (p->table ? p->table->reserved_bytes : 0));
}

static void discard(slot *s, stored *p)
{
    release(s, p);
    map_remove(&s->by_id, p->id);
    stored_free(p);
}

void slot_fini(slot *s)
{
    LIST_EACH (stored, p, &s->parts, link)
        discard(s, p);
    map_fini(&s->by_id);
}

static gkv_status reserve(slot *s, stored *p, fault *err)
{
    return account_resize(s->memory, stored_use(p), &p->reserved_bytes, stored_bytes(p), err);
}

gkv_status slot_reserve_rows(slot *s, const stored *p, row_counts more, fault *err)
{
    table *t = p->table;
    uint64_t needed = max_u64(t->reserved_bytes, table_bytes(t, more));
    if (account_resize(s->memory, stored_use(p), &t->reserved_bytes, needed, err) != GKV_OK)
        return fault_prefix(err,
                            "table '%s' cannot grow (declare it with a max_rows below its present "
                            "rows, which keeps the newest)",
                            p->name);
    return GKV_OK;
}

void slot_keep_journal(slot *s, const stored *p, uint64_t id)
{
    table_keep_journal(p->table, &s->journals, id);
}

void slot_give_way(slot *s)
{
    if (s->journals.bytes == 0 || !budget_is_crowded(s->journals.budget))
        return;
    LIST_EACH (stored, p, &s->parts, link)
        if (p->table)
            table_drop_journal(p->table);
}

/* ---- Checking and reserving ---- */

static gkv_status admit(slot *s, stored *p, fault *err)
{
    gkv_status status = reserve(s, p, err);
    if (status == GKV_OK && p->table)
        status = slot_reserve_rows(s, p, (row_counts){0}, err);
    if (status == GKV_OK && !map_put(&s->by_id, p->id, p))
        status = fault_no_memory(err);
    if (status != GKV_OK)
        release(s, p);
    return status;
}

static gkv_status prepare_creation(edit *e, fault *err)
{
    e->part = stored_new(e->slot->tools->pool, e->change->definition);
    if (!e->part)
        return fault_no_memory(err);
    gkv_status status = admit(e->slot, e->part, err);
    if (status != GKV_OK)
        stored_free(e->part);
    return status;
}

static gkv_status prepare_installation(edit *e, fault *err)
{
    e->part = e->change->installed;
    return admit(e->slot, e->part, err);
}

/* Reserves what the part would need with other options. */
static gkv_status reserve_for(edit *e, const key_spec *spec, const double *hyper, fault *err)
{
    stored *p = e->part;
    key_spec present_spec = p->spec;
    double present_hyper[HYPER_COUNT];
    memcpy(present_hyper, p->hyper, sizeof p->hyper);
    p->spec = *spec;
    memcpy(p->hyper, hyper, sizeof p->hyper);
    gkv_status status = reserve(e->slot, p, err);
    p->spec = present_spec;
    memcpy(p->hyper, present_hyper, sizeof p->hyper);
    return status;
}

static gkv_status prepare_adoption(edit *e, fault *err)
{
    return reserve_for(e, e->change->spec, e->change->spec->hyper, err);
}

static gkv_status prepare_configuration(edit *e, fault *err)
{
    key_spec spec = e->part->spec;
    double hyper[HYPER_COUNT];
    memcpy(hyper, e->part->hyper, sizeof hyper);
    TRY(hyper_change_check_table(e->change->hyper, &spec, err));
    TRY(hyper_change_apply(e->change->hyper, spec.optimizer, hyper, err));
    return reserve_for(e, &spec, hyper, err);
}

/* ---- Changing. Each returns false when out of memory. ---- */

static bool rewrite_history(edit *e)
{
    e->slot->history = *e->change->history;
    return true;
}

static bool create(edit *e)
{
    list_append(&e->slot->parts, &e->part->link);
    return true;
}

static bool commit(edit *e)
{
    e->part->ready = true;
    return true;
}

static bool install(edit *e)
{
    list_remove(&e->part->link);
    stored_move(e->part, e->slot->tools->pool);
    return create(e) && commit(e);
}

static bool remove_part(edit *e)
{
    discard(e->slot, e->part);
    e->part = NULL;
    return true;
}

static bool adopt(edit *e)
{
    stored *p = e->part;
    p->spec = *e->change->spec;
    memcpy(p->hyper, p->spec.hyper, sizeof p->hyper);
    p->loose = false;
    p->adopted = true;
    return true;
}

static bool bound(edit *e)
{
    e->part->max_rows = e->part->spec.max_rows = e->change->max_rows;
    e->part->adopted = true;
    table_keep_order(e->part->table);
    return true;
}

static bool configure(edit *e)
{
    hyper_change_write(e->change->hyper, e->part->hyper, &e->part->max_rows);
    if (e->change->hyper->bounds)
        table_keep_order(e->part->table);
    return true;
}

static bool set(edit *e)
{
    stored *p = e->part;
    const change *c = e->change;
    array_clear(&p->arrays[c->set.which]);
    p->arrays[c->set.which] = *c->set.values;
    c->set.values->pages = NULL;
    if (c->set.which != GKV_ARRAY_VALUE)
        return true;
    array_clear(&p->arrays[GKV_ARRAY_MASTER]);
    array_clear(&p->arrays[GKV_ARRAY_RESIDUAL]);
    p->version += p->ready;
    p->batch = p->ready ? c->set.batch : p->batch;
    p->torn = TORN_NOT;
    p->exact = true;
    return true;
}

static bool update_range(edit *e)
{
    return dense_update(e->slot->tools, e->part, e->change->update);
}

static bool update_rows(edit *e)
{
    return table_update(e->part->table, e->slot->tools->kernels, e->change->rows);
}

static bool set_rows(edit *e)
{
    return table_set(e->part->table, e->change->rows);
}

static bool delete_rows(edit *e)
{
    return table_delete(e->part->table, e->change->rows);
}

static bool evict(edit *e)
{
    table *t = e->part->table;
    uint64_t before = table_rows(t);
    bool ok = table_evict(t, &e->slot->seat, e->change->eviction);
    e->slot->totals.evicted_rows += before - table_rows(t);
    return ok;
}

static bool add_counts(edit *e)
{
    e->part->version += e->change->counts.version;
    e->part->steps += e->change->counts.steps;
    return true;
}

static bool tag(edit *e)
{
    e->part->batch = e->change->batch;
    return true;
}

static bool mark_torn(edit *e)
{
    e->part->torn = (tear)max_u64(e->part->torn, e->change->tear);
    return true;
}

static bool mend(edit *e)
{
    if (e->part->table && e->part->version != e->change->counts.version)
        table_drop_journal(e->part->table);
    e->part->version = e->change->counts.version;
    e->part->steps = e->change->counts.steps;
    e->part->torn = TORN_NOT;
    return true;
}

static const struct {
    bool (*make)(edit *e);
    bool recounts; /* it may alter the totals */
    gkv_status (*prepare)(edit *e, fault *err);
} kinds[CHANGE_KIND_COUNT] = {
    [CHANGE_HISTORY] = {rewrite_history},
    [CHANGE_CREATE] = {create, false, prepare_creation},
    [CHANGE_COMMIT] = {commit, true},
    [CHANGE_INSTALL] = {install, true, prepare_installation},
    [CHANGE_DELETE] = {remove_part, true},
    [CHANGE_ADOPT] = {adopt, false, prepare_adoption},
    [CHANGE_CONFIGURE] = {configure, false, prepare_configuration},
    [CHANGE_BOUND] = {bound},
    [CHANGE_SET] = {set, true},
    [CHANGE_UPDATE] = {update_range},
    [CHANGE_UPDATE_ROWS] = {update_rows, true},
    [CHANGE_SET_ROWS] = {set_rows, true},
    [CHANGE_DELETE_ROWS] = {delete_rows, true},
    [CHANGE_EVICT] = {evict, true},
    [CHANGE_COUNT] = {add_counts},
    [CHANGE_TAG] = {tag},
    [CHANGE_TEAR] = {mark_torn, true},
    [CHANGE_MEND] = {mend, true},
};

gkv_status slot_apply(slot *s, const change *c, fault *err)
{
    edit e = {s, map_get(&s->by_id, c->key), c};
    if (kinds[c->kind].prepare)
        TRY(kinds[c->kind].prepare(&e, err));
    if (s->tap.see)
        s->tap.see(s->tap.arg, s, c);
    if (kinds[c->kind].recounts)
        count(s, e.part, -1);
    bool ok = kinds[c->kind].make(&e);
    if (kinds[c->kind].recounts && e.part)
        count(s, e.part, 1);
    if (ok)
        return GKV_OK;
    if (!e.part)
        return fault_no_memory(err);
    e.part->torn = (tear)max_u64(e.part->torn, TORN_BY_RUN);
    return stored_no_memory(e.part, err);
}

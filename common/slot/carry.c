#include "slot/carry.h"

#include "slot/table.h"

void carry_account(carrier *c, account *a)
{
    CARRY(c, a->stored_bytes);
    CARRY(c, a->working_bytes);
    CARRY(c, a->kept_bytes);
    if (c->reads && a->borrows)
        budget_grant(a->budget, CLAIM_LOAN, a->kept_bytes);
    else if (c->reads)
        budget_force(a->budget, a->stored_bytes + a->kept_bytes);
}

static void carry_page(carrier *c, array *a, uint64_t at, bool changes)
{
    buffer *page = array_page(a, at);
    if (!carry_number(c, page != NULL))
        return;
    size_t bytes = (page_end(at, a->len) - at) * dtype_size(a->dtype);
    slice values = {changes ? NULL : page, page ? page->data : NULL, bytes};
    carry_slice(c, &values);
    if (!c->reads)
        return;
    c->failed |= values.len != bytes || !(values.owner ? array_put(a, c->pool, at, values.owner)
                                                       : array_provide(a, c->pool, at));
    slice_drop(&values);
}

void carry_array(carrier *c, array *a, bool changes)
{
    if (!carry_number(c, a->pages != NULL))
        return;
    c->failed |= c->reads && !array_put(a, c->pool, 0, NULL);
    for (size_t i = 0; i < array_page_count(a) && carrier_is_well(c); i++)
        carry_page(c, a, i * PAGE_ELEMS, changes);
}

static void carry_spec(carrier *c, key_spec *spec)
{
    CARRY(c, spec->dtype);
    CARRY(c, spec->len);
    CARRY(c, spec->shape.ndim);
    for (uint32_t d = 0; d < min_u64(spec->shape.ndim, GKV_MAX_DIMS); d++)
        CARRY(c, spec->shape.dims[d]);
    CARRY(c, spec->reduce);
    CARRY(c, spec->consistency);
    CARRY(c, spec->staleness);
    CARRY(c, spec->optimizer);
    for (int i = 0; i < HYPER_COUNT; i++)
        CARRY_REAL(c, spec->hyper[i]);
    CARRY(c, spec->codec);
    CARRY(c, spec->pull_codec);
    CARRY_REAL(c, spec->threshold);
    CARRY_REAL(c, spec->pull_threshold);
    CARRY_REAL(c, spec->ratio);
    CARRY_REAL(c, spec->pull_ratio);
    CARRY(c, spec->zstd);
    CARRY(c, spec->dim);
    CARRY(c, spec->init);
    CARRY_REAL(c, spec->scale);
    CARRY(c, spec->seed);
    CARRY(c, spec->max_rows);
    CARRY(c, spec->admit_after);
    CARRY(c, spec->expire_after);
    CARRY(c, spec->rowwise);
    c->failed |= spec->dtype >= DTYPE_COUNT || (unsigned)spec->optimizer >= OPTIMIZER_COUNT;
}

void carry_part_info(carrier *c, part_info *info)
{
    CARRY(c, info->first);
    CARRY(c, info->len);
    CARRY(c, info->version);
    CARRY(c, info->birth);
    CARRY(c, info->torn);
    carry_spec(c, &info->spec);
    CARRY(c, info->declared.mask);
    for (int i = 0; i < HYPER_COUNT; i++)
        CARRY_REAL(c, info->declared.values[i]);
    CARRY(c, info->declared.bounds);
    CARRY(c, info->declared.max_rows);
    CARRY(c, info->steps);
    CARRY(c, info->arrays);
    CARRY(c, info->loose);
    CARRY(c, info->adopted);
    CARRY(c, info->exact);
    CARRY(c, info->batch);
}

void carry_seat(carrier *c, seat *at)
{
    CARRY(c, at->server);
    CARRY(c, at->servers);
    CARRY(c, at->lane);
    CARRY(c, at->lanes);
}

static void carry_table(carrier *c, table *t)
{
    table_drop_journal(t);
    for (int i = 0; i < ROW_SET_COUNT; i++) {
        rowmap_carry(c, &t->sets[i]);
        CARRY(c, t->aging[i].sorted);
        CARRY(c, t->aging[i].pass);
        CARRY(c, t->aging[i].cell);
        CARRY(c, t->aging[i].left);
        CARRY(c, t->aging[i].disordered);
    }
    CARRY(c, t->last_removal);
    CARRY(c, t->reserved_bytes);
}

/* Gives the receiver its part, or NULL. */
static stored *carry_definition(carrier *c, slot *s, stored *p)
{
    char name[GKV_MAX_KEY_BYTES + 1] = "";
    definition d = {0};
    if (p) {
        d = (definition){p->id, p->home, .collective = p->collective};
        stored_describe(p, &d.info);
    }
    carry_text(c, p ? p->name : name, sizeof name);
    CARRY(c, d.id);
    CARRY(c, d.home);
    CARRY(c, d.collective.kind);
    CARRY(c, d.collective.root);
    CARRY(c, d.collective.pair[0]);
    CARRY(c, d.collective.pair[1]);
    carry_part_info(c, &d.info);
    if (p || !carrier_is_well(c))
        return p;
    d.info.name = name;
    p = slot_find(s, d.id) ? NULL : stored_new(c->pool, &d);
    if (!p || !map_put(&s->by_id, p->id, p)) {
        stored_free(p);
        c->failed = true;
        return NULL;
    }
    list_append(&s->parts, &p->link);
    return p;
}

static void carry_stored(carrier *c, slot *s, stored *p)
{
    if (!(p = carry_definition(c, s, p)))
        return;
    CARRY(c, p->ready);
    CARRY(c, p->reserved_bytes);
    for (array *a = p->arrays; a < p->arrays + ARRAY_COUNT; a++)
        carry_array(c, a, false);
    if (p->table)
        carry_table(c, p->table);
}

void carry_slot(carrier *c, slot *s)
{
    carry_seat(c, &s->seat);
    CARRY(c, s->history.birth);
    CARRY(c, s->history.failed);
    CARRY(c, s->history.touched);
    CARRY(c, s->history.incomplete);
    CARRY(c, s->history.joined);
    CARRY(c, s->history.witnessed);
    CARRY(c, s->totals.keys);
    CARRY(c, s->totals.unfinished);
    CARRY(c, s->totals.value_bytes);
    CARRY(c, s->totals.table_rows);
    CARRY(c, s->totals.evicted_rows);
    CARRY_EACH (c, stored, p, &s->parts, link)
        carry_stored(c, s, p);
}

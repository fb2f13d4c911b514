#include "shard/edition.h"
#include "wire/carrier.h"

#include <stdlib.h>

/* ---- Revisions ---- */

static size_t revision_size(size_t delta_count)
{
    return sizeof(revision) + delta_count * sizeof(page_delta);
}

static uint64_t revision_cost(const revision *r)
{
    uint64_t bytes =
        MAP_ENTRY_BYTES + pool_cost(revision_size(r->delta_count)) + pool_cost(r->shape.bytes);
    for (uint32_t i = 0; i < r->delta_count; i++)
        bytes += pool_cost(r->deltas[i].bytes.len);
    return bytes;
}

static void revision_unref(revision *r)
{
    if (--r->refs > 0)
        return;
    slice_drop(&r->values);
    for (uint32_t i = 0; i < r->delta_count; i++)
        slice_drop(&r->deltas[i].bytes);
    pool_release(r);
}

/* How many of a page's newest deltas are worth keeping ahead of one more. */
static uint32_t deltas_to_keep(const revision *before, size_t newest_bytes)
{
    uint32_t count = 0;
    for (size_t bytes = newest_bytes; count < min_u64(before->delta_count, MOST_PAGE_DELTAS - 1);
         count++) {
        bytes += before->deltas[before->delta_count - 1 - count].bytes.len;
        if (bytes > before->shape.bytes / 2)
            break;
    }
    return count;
}

/* `before` is NULL unless `change` leads from it. Returns NULL when out of memory. */
static revision *revision_new(const edition *e, const page_record *page, slice values,
                              const revision *before, delta change)
{
    pool *from = e->press->tools->pool;
    uint32_t kept = before ? deltas_to_keep(before, change.len) : 0;
    revision *r = pool_alloc(from, revision_size(kept + (before != NULL)));
    if (!r)
        return NULL;
    *r = (revision){page->id, page->digest, e->info.serial, page->shape, slice_ref(values), 1};
    if (!before)
        return r;
    for (const page_delta *d = before->deltas + before->delta_count - kept; kept-- > 0; d++)
        r->deltas[r->delta_count++] = (page_delta){d->base_digest, slice_ref(d->bytes)};
    page_delta *newest = &r->deltas[r->delta_count++];
    newest->base_digest = before->digest;
    if (slice_copy(from, change.data, change.len, &newest->bytes))
        return r;
    revision_unref(r);
    return NULL;
}

static gkv_status revise(const edition *e, const revision *before, const page_record *page,
                         revision **out, fault *err)
{
    press *p = e->press;
    slice values;
    if (!*p->coder)
        *p->coder = delta_coder_new(p->tools->kernels);
    if (!*p->coder ||
        !slice_copy(p->tools->pool, page->form == PAGE_DELTA ? before->values.data : page->data,
                    page->shape.bytes, &values))
        return fault_no_memory(err);

    delta change = {DELTA_DENSE};
    bool sound = true;
    if (page->form == PAGE_DELTA) {
        change = (delta){DELTA_SPARSE, page->data, page->len_bytes};
        sound = delta_apply(*p->coder, page->shape, values.data, change.data, change.len);
    } else if (before) {
        change = delta_encode(*p->coder, page->shape, before->values.data, values.data);
    }
    sound = sound && page_digest(page->shape, values.data) == page->digest;
    *out = sound
               ? revision_new(e, page, values, change.kind == DELTA_SPARSE ? before : NULL, change)
               : NULL;
    slice_drop(&values);
    if (!sound)
        return fault_set(err, GKV_E_DATA, "a page does not have the digest that it should");
    return *out ? GKV_OK : fault_no_memory(err);
}

/* ---- Editions ---- */

edition *edition_new(press *p, const edition_info *info)
{
    edition *e = malloc(sizeof *e);
    if (!e)
        return NULL;
    *e = (edition){p, *info, .holds = 1};
    list_init(&e->link);
    return e;
}

/* Takes the reference, unless it fails. */
static gkv_status include(edition *e, revision *r, fault *err)
{
    uint64_t cost = revision_cost(r);
    TRY(account_reserve(&e->press->memory, MEMORY_STORED, cost, err));
    e->memory_bytes += cost;
    if (!map_put(&e->pages, r->id, r))
        return fault_no_memory(err);
    e->page_bytes += r->shape.bytes;
    e->changed_bytes += edition_record(e, r, false).len_bytes;
    return GKV_OK;
}

gkv_status edition_add(edition *e, const edition *base, const page_record *page, bool *missed,
                       fault *err)
{
    revision *before = base ? map_get(&base->pages, page->id) : NULL;
    if (before &&
        (before->shape.bytes != page->shape.bytes || before->shape.width != page->shape.width))
        before = NULL;
    bool is_same = before && before->digest == page->digest;
    bool applies = page->form == PAGE_DELTA && before && before->digest == page->base_digest;
    *missed = !is_same && !applies && page->form != PAGE_WHOLE;
    if (*missed)
        return GKV_OK;
    if (map_get(&e->pages, page->id))
        return fault_set(err, GKV_E_INVALID, "a page has come twice");

    revision *r = before;
    if (is_same)
        r->refs++;
    else
        TRY(revise(e, before, page, &r, err));
    gkv_status status = include(e, r, err);
    if (status != GKV_OK)
        revision_unref(r);
    return status;
}

page_record edition_record(const edition *e, const revision *page, bool whole)
{
    page_record record = {page->id, page->digest, .shape = page->shape, PAGE_SAME};
    if (!whole && page->serial != e->info.serial)
        return record;
    const page_delta *newest =
        !whole && page->delta_count ? &page->deltas[page->delta_count - 1] : NULL;
    slice bytes = newest ? newest->bytes : page->values;
    record.form = newest ? PAGE_DELTA : PAGE_WHOLE;
    record.base_digest = newest ? newest->base_digest : 0;
    record.data = bytes.data;
    record.len_bytes = (uint32_t)bytes.len;
    return record;
}

static void empty(edition *e)
{
    if (!list_empty(&e->link))
        budget_repay(e->press->memory.budget, e->memory_bytes);
    list_remove(&e->link);
    MAP_EACH (revision, r, &e->pages)
        revision_unref(r);
    map_fini(&e->pages);
    e->revoked = true;
}

static void free_if_unused(edition *e)
{
    if (e->holds > 0 || e->pins > 0)
        return;
    empty(e);
    free(e);
}

edition *edition_hold(edition *e)
{
    e->holds++;
    return e;
}

void edition_release(edition *e)
{
    if (!e || --e->holds > 0)
        return;
    account *memory = &e->press->memory;
    fault no_room;
    account_release(memory, MEMORY_STORED, e->memory_bytes);
    if (e->pins > 0 && !e->revoked &&
        budget_borrow(memory->budget, e->memory_bytes, &no_room) == GKV_OK)
        list_append(&e->press->retired, &e->link);
    else
        empty(e);
    free_if_unused(e);
}

edition *edition_pin(edition *e)
{
    if (e)
        e->pins++;
    return e;
}

void edition_unpin(edition *e)
{
    if (!e)
        return;
    e->pins--;
    free_if_unused(e);
}

void press_give_way(press *p)
{
    LIST_EACH (edition, e, &p->retired, link)
        if (budget_is_overdrawn(p->memory.budget))
            empty(e);
}

/* ---- To another process ---- */

static void carry_revision(carrier *c, edition *e, revision *r)
{
    uint32_t delta_count = (uint32_t)carry_count(c, r ? r->delta_count : 0);
    if (!r && (r = pool_alloc(c->pool, revision_size(delta_count))))
        *r = (revision){.refs = 1, .delta_count = delta_count};
    if ((c->failed |= !r))
        return;
    CARRY(c, r->id);
    CARRY(c, r->digest);
    CARRY(c, r->serial);
    CARRY(c, r->shape.bytes);
    CARRY(c, r->shape.width);
    carry_slice(c, &r->values);
    for (page_delta *d = r->deltas; d < r->deltas + r->delta_count; d++) {
        CARRY(c, d->base_digest);
        carry_slice(c, &d->bytes);
    }
    if (c->reads && (c->failed |= !carrier_is_well(c) || include(e, r, &(fault){0}) != GKV_OK))
        revision_unref(r);
}

edition *edition_carry(carrier *c, press *p, edition *e)
{
    if (!carry_number(c, e != NULL))
        return NULL;
    if (e)
        put_edition_info(c->out, &e->info);
    else if ((c->failed |= !(e = edition_new(p, &(edition_info){0}))))
        return NULL;
    else
        e->info = get_edition_info(&c->in);
    CARRY(c, e->revoked);
    size_t count = carry_count(c, e->pages.count);
    if (c->reads) {
        while (count-- > 0 && carrier_is_well(c))
            carry_revision(c, e, NULL);
        return e;
    }
    MAP_EACH (revision, r, &e->pages)
        carry_revision(c, e, r);
    return e;
}

#include "shard/pile.h"

#include "shard/rows.h"
#include "wire/rows.h"

#include <string.h>

/* Sums go to the slot in batches that stay in the cache. */
enum { BATCH_ROWS = 8 * ROWMAP_PREFETCH_IDS, BATCH_ELEMS = 8192 };

typedef enum phase { COLLECTING, GROUPING, COUNTING, UPDATING, EVICTING, FINISHED } phase;

/* All the rows that were pushed, rank after rank. */
typedef struct pile {
    part *part;
    phase phase;
    size_t done;    /* of the phase's rows */
    int64_t effort; /* that is left in this step */

    const contribution *source, *end; /* being collected, with its next frame: */
    const row_frame *frame;
    size_t count;
    uint64_t *ids; /* once they are counted, each group's */
    reduce_input *gradients;
    double weight, unused_weight;
    id_groups groups;

    row_counts more;
    row_batch batch;
    float *sums;
    buffer *memory;
    uint64_t reserved_bytes;
} pile;

static bool contributes(const contribution *s)
{
    return s->done && s->weight > 0;
}

static double weight_of(const part *p, const contribution *s)
{
    return !part_is_sync(p) && p->data->spec.reduce == REDUCE_MEAN ? 1 : s->weight;
}

static size_t batch_rows(const pile *all)
{
    return min_u64(BATCH_ROWS, ceil_div(BATCH_ELEMS, all->part->data->table->dim));
}

static gkv_status pile_init(pile *all, const contribution *first, size_t count, fault *err)
{
    part *p = all->part;
    pool *from = p->job->shard->tools.pool;
    all->source = first;
    all->end = first + count;
    for (const contribution *s = first; s < all->end; s++) {
        all->count += contributes(s) ? s->rows.count : 0;
        all->weight += contributes(s) ? weight_of(p, s) : 0;
        all->unused_weight += s->unused_weight;
    }
    size_t bytes = all->count * (sizeof *all->ids + sizeof *all->gradients) +
                   batch_rows(all) * p->data->table->dim * sizeof *all->sums;
    enum { GROUPS_BYTES_PER_ID = 6 * sizeof(uint32_t) };
    if (account_resize(&p->job->memory, MEMORY_WORKING, &all->reserved_bytes,
                       bytes + all->count * GROUPS_BYTES_PER_ID, err) != GKV_OK)
        return fault_prefix(err, "summing rows of table '%s'", p->name);
    if (all->count >= UINT32_MAX || !(all->memory = pool_take(from, bytes)) ||
        !id_groups_init(&all->groups, from, all->count))
        return stored_no_memory(p->data, err);
    all->ids = (uint64_t *)all->memory->data;
    all->gradients = (reduce_input *)(all->ids + all->count);
    all->sums = (float *)(all->gradients + all->count);
    return GKV_OK;
}

void pile_free(pile *all)
{
    if (!all)
        return;
    id_groups_fini(&all->groups);
    buffer_unref(all->memory);
    account_release(&all->part->job->memory, MEMORY_WORKING, all->reserved_bytes);
    pool_release(all);
}

bool pile_has_written(const pile *all)
{
    return all && all->batch.ids;
}

static void next_phase_if(pile *all, bool finished)
{
    all->phase += finished;
    all->done = finished ? 0 : all->done;
}

/* ---- Each of these does a little of its phase. ---- */

static void collect(pile *all)
{
    const row_frame *c = all->frame;
    if (!c) {
        const contribution *s = all->source++;
        all->frame = contributes(s) ? s->rows.first : NULL;
    } else {
        size_t dim = all->part->data->table->dim;
        double weight = weight_of(all->part, all->source - 1);
        memcpy(all->ids + all->done, c->ids, c->count * sizeof *c->ids);
        for (size_t i = 0; i < c->count; i++)
            all->gradients[all->done++] =
                (reduce_input){(float *)c->values.data + i * dim, GKV_DTYPE_F32, weight};
        all->effort -= (int64_t)c->count * ID_ELEMS / 8;
        all->frame = c->next;
    }
    next_phase_if(all, all->done == all->count);
}

static void group(pile *all)
{
    size_t most = min_u64(all->count + 1, STEP_ELEMS / ID_ELEMS);
    all->effort -= (int64_t)most * ID_ELEMS / 4;
    next_phase_if(all, id_groups_add(&all->groups, all->ids, most));
}

static gkv_status count_new(pile *all, fault *err)
{
    part *p = all->part;
    size_t count = min_u64(all->groups.count - all->done, STEP_ELEMS / ID_ELEMS);
    for (size_t i = all->done; i < all->done + count; i++)
        all->ids[i] = all->ids[all->groups.first[i]];
    if (!table_has_room(p->data->table, all->groups.count, true))
        table_count_new(p->data->table, all->ids + all->done, count, true, &all->more);
    all->effort -= (int64_t)count * ID_ELEMS / 2;
    all->done += count;
    next_phase_if(all, all->done == all->groups.count);
    return all->phase == COUNTING ? GKV_OK
                                  : slot_reserve_rows(&p->job->slot, p->data, all->more, err);
}

static const float *reduce_group(pile *all, size_t index, float *room)
{
    const stored *data = all->part->data;
    shard *s = all->part->job->shard;
    size_t count = 0, dim = data->table->dim;
    uint32_t at = all->groups.first[index];
    do
        s->inputs[count++] = all->gradients[at];
    while ((at = all->groups.next[at]) && count < COUNT_OF(s->inputs));
    all->effort -= (int64_t)(ID_ELEMS + count * dim);
    double divisor = all->weight + all->unused_weight;
    bool divides = data->spec.reduce == REDUCE_MEAN && divisor != 1;
    if (count == 1 && s->inputs[0].weight == 1 && !divides)
        return s->inputs[0].data;
    s->tools.kernels->reduce(data->spec.reduce, GKV_DTYPE_F32, room, s->inputs, count, dim);
    if (divides)
        s->tools.kernels->divide(GKV_DTYPE_F32, room, divisor, dim);
    return room;
}

static gkv_status update_rows(pile *all, fault *err)
{
    const float *gradients[BATCH_ROWS];
    row_batch *b = &all->batch;
    b->ids = all->ids + all->done;
    b->count = min_u64(all->groups.count - all->done, batch_rows(all));
    for (size_t i = 0; i < b->count; i++)
        gradients[i] = reduce_group(all, all->done++, all->sums + i * all->part->data->table->dim);
    next_phase_if(all, all->done == all->groups.count);
    b->gradients = gradients;
    gkv_status status = part_apply(all->part, (change){CHANGE_UPDATE_ROWS, .rows = b}, err);
    b->gradients = NULL;
    return status;
}

static gkv_status evict(pile *all, fault *err)
{
    uint64_t round = all->weight > 0 ? table_round(all->part->data->table, all->batch.step) : 0;
    gkv_status status = rows_evict(all->part, round, err);
    all->effort = 0;
    next_phase_if(all, status == GKV_OK);
    return status;
}

static gkv_status advance(pile *all, fault *err)
{
    for (all->effort = STEP_ELEMS; all->phase != FINISHED;) {
        if (all->effort <= 0)
            return GKV_E_PENDING;
        if (all->phase == COLLECTING)
            collect(all);
        else if (all->phase == GROUPING)
            group(all);
        else if (all->phase == COUNTING)
            TRY(count_new(all, err));
        else
            TRY(all->phase == UPDATING ? update_rows(all, err) : evict(all, err));
    }
    return GKV_OK;
}

gkv_status pile_apply(open_round *r, contribution *all, size_t count, uint64_t step, fault *err)
{
    if (!r->pile) {
        r->pile = pool_alloc(round_shard(r)->tools.pool, sizeof *r->pile);
        if (!r->pile)
            return fault_no_memory(err);
        r->pile->part = r->part;
        r->pile->batch.step = step;
        TRY(pile_init(r->pile, all, count, err));
    }
    TRY(advance(r->pile, err));
    r->overflowed |= r->pile->batch.overflowed;
    pile_free(r->pile);
    r->pile = NULL;
    for (contribution *s = all; s < all + count; s++)
        row_frames_drop(&s->rows);
    return GKV_OK;
}

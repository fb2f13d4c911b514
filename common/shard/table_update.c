/* Turns the pushes of a round into new values of the rows that they name. Each row's gradients are
 * summed in rank order, so the bits never depend on the order of arrival. */
#include "math/states.h"
#include "shard/table.h"
#include "wire/rows.h"

#include <float.h>
#include <math.h>

/* All the rows that were pushed, rank after rank. */
typedef struct pile {
    size_t count;
    uint64_t *ids;
    reduce_input *gradients;
    float *temp; /* one row */
    double weight;
    id_groups groups;
    buffer *memory;
} pile;

static bool contributes(const contribution *s)
{
    return s->done && s->weight > 0;
}

static bool pile_init(pile *all, const part *p, const contribution *contributions, size_t count)
{
    pool *from = p->job->shard->tools.pool;
    size_t dim = p->table->dim;
    bool ignores_weight = p->spec.consistency == CONSISTENCY_ASYNC && p->spec.reduce == REDUCE_MEAN;
    *all = (pile){0};
    for (const contribution *s = contributions; s < contributions + count; s++)
        all->count += contributes(s) ? s->rows.count : 0;
    size_t bytes = all->count * (sizeof *all->ids + sizeof *all->gradients) + dim * sizeof(float);
    if (all->count >= UINT32_MAX || !(all->memory = pool_take(from, bytes)))
        return false;
    uint64_t *id = all->ids = (uint64_t *)all->memory->data;
    reduce_input *gradient = all->gradients = (reduce_input *)(all->ids + all->count);
    all->temp = (float *)(all->gradients + all->count);
    for (const contribution *s = contributions; s < contributions + count; s++) {
        if (!contributes(s))
            continue;
        double weight = ignores_weight ? 1 : s->weight;
        all->weight += weight;
        id = row_frames_copy_ids(&s->rows, id);
        for (const row_frame *c = s->rows.first; c; c = c->next)
            for (size_t i = 0; i < c->count; i++)
                *gradient++ =
                    (reduce_input){(float *)c->values.data + i * dim, GKV_DTYPE_F32, weight};
    }
    if (!id_groups_init(&all->groups, from, all->ids, all->count))
        return false;
    for (size_t i = 0; i < all->groups.count; i++)
        all->ids[i] = all->ids[all->groups.first[i]];
    return true;
}

static const float *reduce_group(const part *p, const pile *all, size_t group)
{
    shard *s = p->job->shard;
    size_t count = 0, dim = p->table->dim;
    uint32_t at = all->groups.first[group];
    do
        s->inputs[count++] = all->gradients[at];
    while ((at = all->groups.next[at]) && count < COUNT_OF(s->inputs));
    bool divides = p->spec.reduce == REDUCE_MEAN && all->weight != 1;
    if (count == 1 && s->inputs[0].weight == 1 && !divides)
        return s->inputs[0].data;
    s->tools.kernels->reduce(p->spec.reduce, GKV_DTYPE_F32, all->temp, s->inputs, count, dim);
    if (divides)
        s->tools.kernels->divide(GKV_DTYPE_F32, all->temp, all->weight, dim);
    return all->temp;
}

/* Of what the optimizer descends along. The order of the additions is the same on every CPU. */
static float mean_square(const optimizer_step *step)
{
    enum { LANES = 8 };
    const float *gradient = step->gradient, *weights = step->weights;
    float sign = step->hyper[HYPER_MAXIMIZE] != 0 ? -1 : 1;
    float decay = (float)step->hyper[HYPER_WEIGHT_DECAY], sums[LANES] = {0}, total = 0;
    size_t at = 0;
    for (; at + LANES <= step->len; at += LANES) {
        for (int i = 0; i < LANES; i++) {
            float g = sign * gradient[at + i] + decay * weights[at + i];
            sums[i] += g * g;
        }
    }
    for (; at < step->len; at++) {
        float g = sign * gradient[at] + decay * weights[at];
        total += g * g;
    }
    for (int i = 0; i < LANES; i++)
        total += sums[i];
    return total / (float)step->len;
}

/* With one sum for the whole row, Adagrad is SGD at a rate of the row's own. */
static bool apply_rowwise(const kernels *k, optimizer_step step)
{
    const double *h = step.hyper;
    float *state = step.states[ADAGRAD_SUM], sum = *state + mean_square(&step);
    if (!isfinite(sum))
        return false;
    *state = sum;
    double lr = h[HYPER_LR] / (1 + (double)(step.step - 1) * h[HYPER_LR_DECAY]);
    const double hyper[HYPER_COUNT] = {
        [HYPER_LR] = fmin(lr / (sqrt((double)sum) + h[HYPER_EPS]), FLT_MAX),
        [HYPER_WEIGHT_DECAY] = h[HYPER_WEIGHT_DECAY],
        [HYPER_MAXIMIZE] = h[HYPER_MAXIMIZE],
    };
    step.id = OPTIMIZER_SGD;
    step.hyper = hyper;
    return optimizer_apply(k, &step);
}

static bool update_row(part *p, uint64_t id, optimizer_step *step, bool *overflowed)
{
    table *t = p->table;
    const kernels *k = p->job->shard->tools.kernels;
    float *values = table_write(t, id, &step->new_states);
    if (!values)
        return false;
    if (step->id == OPTIMIZER_NONE) {
        memcpy(values, step->gradient, t->dim * sizeof *values);
        return true;
    }
    if (step->new_states)
        table_initial_row(t, id, values);
    step->weights = values;
    for (int i = 0; i < OPTIMIZER_MAX_STATES; i++)
        step->states[i] = values + t->state_at[i];
    *overflowed |= !(p->spec.rowwise ? apply_rowwise(k, *step) : optimizer_apply(k, step));
    return true;
}

static gkv_status apply(part *p, const pile *all, uint64_t number, bool *overflowed, fault *err)
{
    table *t = p->table;
    size_t count = all->groups.count;
    TRY(table_make_room_for(t, all->ids, count, true, err));
    optimizer_step step = {p->spec.optimizer,      p->hyper,         number,
                           .dtype = GKV_DTYPE_F32, .limit = FLT_MAX, .len = t->dim};
    bool ok = true, admitted;
    for (size_t i = 0; ok && i < count; i++) {
        if (i % ROWMAP_PREFETCH_IDS == 0)
            rowmap_prefetch(&t->stored, all->ids + i, count - i, t->stored.rows.width);
        ok = table_admit(t, all->ids[i], &admitted);
        if (ok && admitted) {
            step.gradient = reduce_group(p, all, i);
            ok = update_row(p, all->ids[i], &step, overflowed);
        }
    }
    return table_settle(t, ok, err);
}

gkv_status table_update(part *p, contribution *contributions, size_t count, uint64_t step,
                        bool *overflowed, fault *err)
{
    pile all;
    gkv_status status = pile_init(&all, p, contributions, count)
                            ? apply(p, &all, step, overflowed, err)
                            : table_settle(p->table, false, err);
    id_groups_fini(&all.groups);
    buffer_unref(all.memory);
    for (contribution *s = contributions; s < contributions + count; s++)
        row_frames_drop(&s->rows, p->job);
    return status;
}

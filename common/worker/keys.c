#include "worker/keys.h"

#include "base/hash.h"
#include "worker/clip.h"
#include "worker/consistency.h"
#include "worker/pull.h"
#include "worker/rows.h"
#include "worker/schedule.h"
#include "worker/tensor.h"

#include <inttypes.h>
#include <string.h>

static gkv_status check_tensor(const op *o, const gkv_tensor *t, fault *err)
{
    const key_spec *spec = &o->key->spec;
    bool ranged = o->args.flags & GKV_RANGE;
    bool fits = ranged ? o->args.first <= spec->len && t->len <= spec->len - o->args.first
                       : t->len == spec->len;
    if (!t->dtype || (fits && t->dtype == op_dtype(o)))
        return GKV_OK;
    char tensor[OPTION_VALUE_BYTES];
    spec_format_tensor(spec, tensor, sizeof tensor);
    if (ranged && !fits)
        return fault_set(err, GKV_E_INVALID, "%" PRIu64 " elements from %" PRIu64 " are beyond %s",
                         t->len, o->args.first, tensor);
    return fault_set(err, GKV_E_MISMATCH,
                     "it is %s, of %" PRIu64 " elements, but %s was given %" PRIu64 " of %s",
                     tensor, spec->len, op_verb(o), t->len, dtypes[t->dtype].name);
}

static gkv_status check_fit(const op *o, fault *err)
{
    const key_spec *spec = o->kind == GKV_INIT ? o->spec : &o->key->spec;
    bool stored = o->kind == GKV_INIT || op_pushes(o);
    if (stored && spec->consistency == CONSISTENCY_ASYNC && worker_of(o)->config.deterministic)
        return fault_set(err, GKV_E_UNSUPPORTED, "deterministic=true cannot do consistency=async");
    bool bounds = o->kind == GKV_CONFIGURE ? o->change->max_rows : stored && spec->max_rows;
    if (bounds && worker_of(o)->config.deterministic)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "deterministic=true cannot do max_rows: what is evicted depends on the "
                         "number of servers and lanes");
    if (o->kind == GKV_CONFIGURE) {
        TRY(hyper_change_check_table(o->change, spec, err));
        double hyper[HYPER_COUNT];
        memcpy(hyper, spec->hyper, sizeof hyper);
        return hyper_change_apply(o->change, spec->optimizer, hyper, err);
    }
    if (!op_pushes(o) && o->kind != GKV_PULL && o->kind != GKV_SET)
        return GKV_OK;
    if (spec->dim || op_has_rows(o))
        return rows_check_fit(o, err);
    if (o->args.array == GKV_ARRAY_LAST_PUSH)
        return fault_set(err, GKV_E_DATA, "it has no array %u", o->args.array);
    if (o->request->norm)
        TRY(clip_check(o, err));
    TRY(check_tensor(o, &o->args.in, err));
    return check_tensor(o, &o->args.out, err);
}

gkv_status op_check_fit(const op *o, fault *err)
{
    for (const op *each = o; each; each = each->next_merged)
        if (check_fit(each, err) != GKV_OK)
            return op_explain(each, err);
    return GKV_OK;
}

void op_look_again(op *o)
{
    o->looked_again = true;
    key_forget(o->key);
    op_requeue(o, false);
}

bool op_starts_over(op *o)
{
    bool stale = o->step.reply_flags & FLAG_LOOKUP && !o->failed;
    if (stale)
        op_look_again(o);
    return stale;
}

static void learn(op *o, const frame *reply, const part_info *info)
{
    worker *w = worker_of(o);
    key *k = o->key;
    int64_t priority = o->kind == GKV_INIT ? o->spec->priority
                       : k->has_priority   ? k->spec.priority
                                           : w->config.priority;
    k->has_priority |= o->kind == GKV_INIT && priority != w->config.priority;
    if ((k->birth && k->birth != info->birth) ||
        (k->known && (k->spec.len != info->spec.len || k->spec.dtype != info->spec.dtype)))
        key_forget(k);
    k->known = true;
    k->spec = info->spec;
    k->spec.priority = priority;
    k->birth = info->birth;
    k->learned_serial = w->next_serial;
    key_counts(w, k)->rounds = reply->round;
    o->result.version = info->version;
}

static bool may_create(const op *o)
{
    return o->kind == GKV_INIT ||
           (o->kind == GKV_SET && o->args.array == GKV_ARRAY_VALUE && !op_has_rows(o));
}

static bool same_tensor(const key_spec *a, const key_spec *b)
{
    return a->dtype == b->dtype && a->len == b->len && a->dim == b->dim;
}

gkv_status key_take_description(op *o, const frame *reply, reader *body, fault *err)
{
    part_info info;
    TRY(get_part_info(body, &info, err));
    /* These go on to move the caller's tensor, by the size that is described here. */
    bool moves_value = o->kind == GKV_INIT || reply->flags & FLAG_NEW;
    if (strcmp(info.name, o->args.key) != 0 ||
        (moves_value && !(may_create(o) && same_tensor(o->spec, &info.spec))))
        return fault_protocol(err, "a description that does not fit key '%s'", o->args.key);
    learn(o, reply, &info);
    o->step.pieces[0].version = reply->version;
    return GKV_OK;
}

static uint32_t new_birth(const op *o)
{
    return (uint32_t)hash_u64(o->id + o->request->serial, worker_of(o)->config.seed) | 1;
}

static void ask_about_part(op *o, piece *p, frame f, uint32_t birth)
{
    writer body = {0};
    put_part_info(&body, &(part_info){o->args.key, p->span.first, p->span.len, .birth = birth,
                                      .spec = *o->spec});
    f.birth = birth;
    op_ask(o, p, f, &body);
}

static void ask_to_delete(op *o, size_t first_piece, size_t end)
{
    for (size_t i = first_piece; i < end; i++)
        op_ask(o, &o->step.pieces[i], (frame){FRAME_DELETE, .birth = o->key->birth}, NULL);
}

/* ---- Sending a value ---- */

static void send_value(op *o, void (*then)(op *o))
{
    key *k = o->key;
    frame header = {FRAME_SET,
                    (uint8_t)op_dtype(o),
                    .array = o->args.array,
                    .key = o->id,
                    .batch = o->request->batch,
                    .birth = k->birth,
                    .priority = op_priority(o)};
    /* A set may have to be made again, so its request goes on lending what this step drops. */
    if (!o->source.owner && !o->args.stream)
        o->source = (slice){buffer_ref(&o->request->loan), o->args.in.data,
                            k->spec.len * dtype_size(op_dtype(o))};
    k->has_base = false;
    op_send_values(o, &header);
    op_wait(o, then);
}

static void after_set(op *o)
{
    if (op_starts_over(o))
        return;
    o->result.version = o->step.pieces[0].version;
    op_finish(o);
}

void set_start(op *o)
{
    uint8_t type = o->args.in.dtype ? FRAME_SET_ROWS : FRAME_DELETE_ROWS;
    if (o->result.created && !o->request->overwrites)
        op_finish(o);
    else if (op_has_rows(o))
        rows_ask(o, (frame){type, .batch = o->request->batch}, after_set);
    else if (op_place(o))
        send_value(o, after_set);
}

/* ---- Creating ---- */

static void conclude_declaration(op *o)
{
    worker *w = worker_of(o);
    if (o->failed)
        key_forget(o->key);
    /* The others may be waiting for this key, or have been told that all is well with it. */
    if (o->failed && o->kind == GKV_INIT && (w->size > 1 || w->config.survives_loss))
        worker_fail(w, &o->request->error, 0);
    else
        op_finish(o);
}

/* Whether the last step failed, and the parts that it made are being taken back. */
static bool undone(op *o)
{
    if (!o->failed)
        return false;
    if (o->kind != GKV_INIT || worker_of(o)->size <= 1)
        ask_to_delete(o, 0, o->step.piece_count);
    op_wait(o, conclude_declaration);
    return true;
}

static void after_commit(op *o)
{
    const gkv_op *a = &o->args;
    key *k = o->key;
    size_t bytes = a->in.len * dtype_size(a->in.dtype);
    if (undone(o))
        return;
    if (a->out.dtype && a->out.data != a->in.data && bytes > 0)
        memcpy(a->out.data, a->in.data, bytes);
    if (!a->stream && key_base(worker_of(o), k)) {
        if (bytes > 0)
            memcpy(k->base, a->in.data, bytes);
        k->base_version = 0;
        k->has_base = true;
    }
    o->result.created = true;
    /* Creation leaves no tag. If the batch turns out to tag other keys, this one is set again, or
     * readers would not take them for one group. */
    if (o->kind == GKV_SET && o->request->count > 1)
        op_requeue(o, false);
    else
        op_finish(o);
}

static void after_fill(op *o)
{
    if (undone(o))
        return;
    op_ask(o, &o->step.pieces[0], (frame){FRAME_COMMIT}, NULL);
    op_wait(o, after_commit);
}

static void after_create(op *o)
{
    if (!undone(o))
        send_value(o, after_fill);
}

static void after_reading(op *o)
{
    op_took_values(o);
    conclude_declaration(o);
}

static void after_adoption(op *o)
{
    if (!o->failed && o->args.out.dtype)
        pull_values(o, after_reading);
    else
        conclude_declaration(o);
}

static void create_other_parts(op *o, uint32_t flags, void (*then)(op *o))
{
    frame f = {FRAME_CREATE, .flags = flags, .ticket = o->step.pieces[0].version};
    for (size_t i = 1; i < o->step.piece_count; i++)
        ask_about_part(o, &o->step.pieces[i], f, o->key->birth);
    op_wait(o, then);
}

static void declare(op *o, uint32_t flags, void (*then)(op *o))
{
    if (!op_place_as(o, o->spec))
        return;
    ask_about_part(o, &o->step.pieces[0], (frame){FRAME_DECLARE, .flags = flags}, new_birth(o));
    op_wait(o, then);
}

static void after_declaration(op *o)
{
    if (o->failed)
        conclude_declaration(o);
    else if (o->step.reply_flags & FLAG_NEW)
        create_other_parts(o, 0, after_create);
    else if (o->step.reply_flags & FLAG_ADOPT)
        create_other_parts(o, FLAG_ADOPT, after_adoption);
    else
        after_adoption(o);
}

void init_start(op *o)
{
    declare(o, 0, after_declaration);
}

/* ---- Looking up ---- */

static void after_lookup(op *o)
{
    worker *w = worker_of(o);
    if (o->failed && o->checked && op_pushes(o)) {
        fault why;
        fault_format(&why, GKV_E_NOT_FOUND, "key '%s' was deleted before a push of it",
                     o->args.key);
        worker_fail(w, &why, 0);
    } else if (o->failed && o->checked && o->kind == GKV_PULL && o->request->unresolved == 0) {
        pull_over(o);
    } else if (o->failed) {
        op_resolve(o);
        op_finish(o);
    } else if (o->step.reply_flags & FLAG_NEW) {
        o->result.created = true;
        op_resolve(o);
        create_other_parts(o, FLAG_CLAIM, after_create);
    } else {
        op_requeue(o, false);
    }
}

static void look_up(op *o, void (*then)(op *o))
{
    if (!op_place_as(o, &(key_spec){0}))
        return;
    writer body = {0};
    put_text(&body, o->args.key);
    op_ask(o, &o->step.pieces[0], (frame){FRAME_DECLARE, .flags = FLAG_LOOKUP}, &body);
    op_wait(o, then);
}

void lookup_start(op *o)
{
    if (may_create(o))
        declare(o, FLAG_CLAIM, after_lookup);
    else
        look_up(o, after_lookup);
}

/* ---- Deleting and configuring ---- */

static void after_delete(op *o)
{
    o->key->has_priority = false;
    key_forget(o->key);
    op_finish(o);
}

static void delete_other_parts(op *o)
{
    if (op_starts_over(o))
        return;
    if (!o->failed)
        ask_to_delete(o, 1, o->step.piece_count);
    op_wait(o, after_delete);
}

/* The home goes first, so that a crash cannot leave a key that lacks parts. */
static void delete_parts(op *o)
{
    if (!o->failed && !op_place(o))
        return;
    if (!o->failed)
        ask_to_delete(o, 0, 1);
    op_wait(o, delete_other_parts);
}

/* A member deletes the key that it knew. If another rank has already done so and declared the name
 * again, the new key stays. */
void delete_start(op *o)
{
    if (o->key->known && !worker_of(o)->config.observer)
        delete_parts(o);
    else
        look_up(o, delete_parts);
}

static void after_configure(op *o)
{
    if (!op_starts_over(o))
        op_finish(o);
}

void configure_start(op *o)
{
    worker *w = worker_of(o);
    key *k = o->key;
    fault unused;
    hyper_change_apply(o->change, k->spec.optimizer, k->spec.hyper, &unused);
    if (!op_place(o))
        return;
    for (piece *p = o->step.pieces; p < o->step.pieces + o->step.piece_count; p++) {
        writer body = {0};
        put_hyper_change(&body, o->change);
        frame f = {FRAME_CONFIGURE, .key = o->id, .birth = k->birth};
        f.flags = w->config.observer ? FLAG_WANT : 0;
        if (w->config.observer)
            op_ask(o, p, f, &body);
        else
            outbox_add(&w->links[p->span.shard]->out, &f, &body);
    }
    op_wait(o, after_configure);
}

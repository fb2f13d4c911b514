#include "client/lib/control/join.h"

#include "base/hash.h"
#include "base/text.h"
#include "client/lib/control/connect.h"
#include "client/lib/control/describe.h"
#include "client/lib/control/hosts.h"
#include "client/lib/control/leader.h"
#include "client/lib/control/mesh.h"
#include "client/lib/control/recovery.h"
#include "client/lib/control/reports.h"
#include "client/lib/control/state.h"
#include "net/sharing.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static entry entry_for(const gkv *kv, const admission *place, uint32_t index)
{
    const settings *s = &kv->settings;
    bool holds_keys = index < shard_count(kv);
    return (entry){
        .job = s->job,
        .run = place->run,
        .rank = place->rank,
        .size = place->size,
        .seat = seat_of(kv, index),
        .if_exists = (uint8_t)(holds_keys ? s->if_exists : IF_EXISTS_RESUME),
        .on_loss = (uint8_t)s->on_loss,
        .temporary = s->temporary || !holds_keys,
        .deterministic = s->deterministic,
        .regrouped = place->regrouped,
        .is_view = s->checkpoint != NULL,
    };
}

/* ---- Entering ---- */

static gkv_status enter_shards(gkv *kv, audience to, const admission *place, gkv_request **replies,
                               fault *err)
{
    gkv_request *r;
    TRY(calls_new(kv, to, (frame){FRAME_ENTER}, NULL, &r, err));
    EACH_OP (o, &r->core) {
        entry e = entry_for(kv, place, o->call.shard);
        put_entry(&o->call.body, &e);
    }
    return calls_execute(r, replies, err);
}

gkv_status enter_job(gkv *kv, const admission *place, condition *found, fault *err)
{
    gkv_request *r;
    TRY(enter_shards(kv, every_shard(kv), place, &r, err));
    gkv_status status = condition_from(r, UINT64_MAX, found, err);
    gkv_request_free(r);
    return status;
}

/* What the leader tells the others. */
enum { NEWS_KEYS, NEWS_LEADER, NEWS_HAS_STATE, NEWS_STATE_BYTES };

static bool outlives_run(const gkv *kv)
{
    return kv->durable && !kv->settings.temporary;
}

/* Every slot witnesses the run before it has any key, so that the loss of another's is noticed. */
static gkv_status confirm_run(gkv *kv, fault *err)
{
    if (!outlives_run(kv) || !has_servers(kv))
        return GKV_OK;
    TRY(confirm_everywhere(kv, (confirmation){kv->run}, err));
    return slot_count(kv) > 1
               ? confirm_everywhere(kv, (confirmation){kv->run, 0, CONFIRM_WITNESSED}, err)
               : GKV_OK;
}

static gkv_status lead_opening(gkv *kv, void *arg, uint64_t *news, fault *err)
{
    condition *found = arg;
    TRY(put_in_order(kv, found, ACTION_OPEN, err));
    news[NEWS_KEYS] = found->all.keys;
    return confirm_run(kv, err);
}

static gkv_status lead_regroup(gkv *kv, void *arg, uint64_t *news, fault *err)
{
    bool is_newcomer = *(const bool *)arg;
    if (is_newcomer && outlives_run(kv))
        return fault_set(err, GKV_E_ABORTED,
                         "job '%s' lost all its members while it let this rank in, and their state "
                         "with them: start it again",
                         kv->settings.job);
    if (kv->state.failed)
        return fault_no_memory(err);
    news[NEWS_LEADER] = (uint64_t)kv->rank;
    news[NEWS_HAS_STATE] = kv->has_state;
    news[NEWS_STATE_BYTES] = kv->state.len;
    /* A rank that was lost in mid-push may have left parts a round apart. */
    TRY(mend_keys(kv, err));
    return confirm_run(kv, err);
}

/* Members keep their own. */
static gkv_status hand_state_over(gkv *kv, const uint64_t *news, bool is_newcomer, fault *err)
{
    if (!news[NEWS_HAS_STATE])
        return GKV_OK;
    int leader = (int)news[NEWS_LEADER];
    size_t bytes = min_u64(news[NEWS_STATE_BYTES], MAX_KEY_ELEMS);
    uint8_t *copy = kv->rank == leader ? NULL : malloc(bytes + 1);
    if (!copy && kv->rank != leader)
        return fault_no_memory(err);
    gkv_tensor state = GKV_U8(copy ? copy : kv->state.data, bytes);
    gkv_status status = on_behalf(gkv_broadcast(kv, STATE_PREFIX "handed", state, leader), err);
    if (status == GKV_OK && is_newcomer)
        state_remember(kv, state);
    free(copy);
    return status;
}

static gkv_status carry_run_on(gkv *kv, bool is_newcomer, fault *err)
{
    gkv_status status = GKV_E_LOST;
    for (int tries = 0; tries < kv->size && needs_another_try(kv, status); tries++) {
        uint64_t news[MOST_NEWS] = {0};
        TRY(lead(kv, lead_regroup, &is_newcomer, news, err));
        status = hand_state_over(kv, news, is_newcomer, err);
    }
    return status;
}

/* `*keys` gets how many the job then has. */
static gkv_status take_place(gkv *kv, const admission *place, uint64_t *keys, fault *err)
{
    bool is_new = kv->run == 0;
    driver_claim(&kv->driver);
    worker_enter(kv->worker, place->run, place->rank, place->size);
    driver_release(&kv->driver);
    kv->rank = (int)place->rank;
    kv->size = (int)place->size;
    kv->run = place->run;
    condition found;
    TRY(enter_job(kv, place, &found, err));
    if (rank_shards(kv).count > 0)
        TRY(enter_shards(kv, rank_shards(kv), place, NULL, err));
    kv->durable = found.all.durable;
    *keys = found.all.keys;
    if (place->regrouped)
        return carry_run_on(kv, is_new, err);
    bool sound = found.kind == JOB_AT_REST || (found.kind == JOB_ABSENT && found.all.birth);
    if (sound && !outlives_run(kv))
        return GKV_OK;
    uint64_t news[MOST_NEWS] = {0};
    TRY(lead(kv, lead_opening, &found, news, err));
    *keys = news[NEWS_KEYS];
    return GKV_OK;
}

/* ---- Joining ---- */

static void put_form(writer *w, const gkv *kv, const admission *wish, uint32_t index,
                     const char *own_address, uint64_t last_id)
{
    static const char *const agreed[] = {"servers",   "mode",        "deterministic",
                                         "on_loss",   "min_workers", "if_exists",
                                         "algorithm", "host_reduce"};
    const settings *s = &kv->settings;
    char texts[COUNT_OF(agreed)][TERM_TEXT_BYTES];
    application form = {
        .entry = entry_for(kv, wish, index),
        .min_workers = (uint32_t)s->min_workers,
        .warning_us = s->stall_warning_us,
        .patience_us = wish->regrouped ? s->stall_timeout_us : s->connect_timeout_us,
        .address = own_address,
        .term_count = COUNT_OF(agreed),
        .last_id = last_id,
        .machine = kv->machine,
    };
    for (size_t i = 0; i < COUNT_OF(agreed); i++) {
        settings_format(s, agreed[i], texts[i], sizeof texts[i]);
        form.terms[i] = (term){hash_text(texts[i], 0), texts[i]};
    }
    /* Servers are known by what they say they are, since ranks may reach them by different names.
     */
    form.terms[0].value = kv->servers_id;
    put_application(w, &form);
}

/* On success the caller frees the request, and `addresses` reads from it. */
static gkv_status apply(gkv *kv, admission *place, const char *own_address, gkv_request **out,
                        reader *addresses, fault *err)
{
    /* The first server may have forgotten the last run, and its clock may have gone back. */
    condition seen = {0};
    if (!place->regrouped && has_servers(kv))
        TRY(ask_condition(kv, kv->settings.job, &seen, err));
    audience to = place->regrouped ? (audience){0, 1} : every_server(kv);
    gkv_request *r;
    TRY(calls_new(kv, to, (frame){FRAME_JOIN}, NULL, &r, err));
    for (uint32_t i = 0; i < r->core.count; i++) {
        op *o = &r->core.ops[i];
        o->call.patient = true; /* the roster has a patience of its own */
        o->call.one_way = i > 0;
        put_form(&o->call.body, kv, place, o->call.shard, own_address, seen.all.last_id);
    }
    gkv_status status = request_execute(r, err);
    *addresses = reply_of(r, 0);
    if (status == GKV_OK)
        status = get_admission(addresses, place, err);
    if (status == GKV_OK)
        *out = r;
    else
        gkv_request_free(r);
    return status;
}

/* `others` has the ranks' addresses, and then their machines. */
static gkv_status move_in(gkv *kv, const admission *place, reader others, uint64_t *keys,
                          fault *err)
{
    if (kv->own_shard)
        TRY(connect_ranks(kv, place->rank, others, err));
    TRY(take_place(kv, place, keys, err));
    for (uint32_t rank = 0; rank < place->size; rank++)
        get_text(&others, ADDRESS_TEXT_BYTES);
    TRY(arrange_hosts(kv, others, outlives_run(kv), err));
    return describe_links(kv, err);
}

gkv_status join_run(gkv *kv, fault *err)
{
    const settings *s = &kv->settings;
    address_text own = {""};
    address toward_server = {0};
    kv->machine = sharing_machine();
    if (has_servers(kv))
        TRY(connect_servers(kv, &toward_server, err));
    kv->gate.announced = !has_servers(kv) || s->temporary || slot_count(kv) == 1;
    if (kv->own_shard)
        TRY(connect_root(kv, toward_server, &own, err));

    admission place = {.rank = s->rank, .size = (uint32_t)s->size};
    gkv_request *r;
    reader addresses;
    TRY(apply(kv, &place, own.text, &r, &addresses, err));
    uint64_t keys;
    gkv_status status = move_in(kv, &place, addresses, &keys, err);
    gkv_request_free(r);
    TRY(status);
    kv->newcomer = kv->joined_late = place.regrouped;
    kv->resumed = keys > 0;
    if (kv->resumed && place.rank == 0 && !place.regrouped)
        log_warn(&kv->log, "resuming job '%s' with its %" PRIu64 " key%s%s", s->job, keys,
                 keys == 1 ? "" : "s",
                 s->if_exists == IF_EXISTS_REPLACE ? ", from this launch's checkpoint"
                                                   : "; if_exists=replace starts afresh");
    return GKV_OK;
}

static gkv_status regroup(gkv *kv, fault *err)
{
    admission place = {.rank = (uint32_t)kv->rank, .size = (uint32_t)kv->size, .regrouped = true};
    gkv_request *r;
    reader addresses;
    TRY(apply(kv, &place, "", &r, &addresses, err));
    gkv_request_free(r);
    if (place.run == kv->run)
        return GKV_OK;
    TRY(take_place(kv, &place, &(uint64_t){0}, err));
    return describe_links(kv, err);
}

static gkv_status finish_rounds(gkv *kv, fault *err)
{
    TRY(on_behalf(gkv_drain(kv), err));
    /* They have all closed, but their results may still be on the way. */
    return await_rounds(kv, err);
}

gkv_status gkv_regroup(gkv *kv)
{
    fault *err = thread_fault();
    TRY(client_check_blocking(kv, err));
    if (!has_servers(kv))
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "mode=allreduce cannot do regroup: its ranks hold the keys");
    TRY(finish_rounds(kv, err));
    if (kv->settings.on_loss == ON_LOSS_FAIL || regroup(kv, err) == GKV_OK)
        return GKV_OK;
    client_fail(kv, err, 0);
    return err->status;
}

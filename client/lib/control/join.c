#include "client/lib/control/join.h"

#include "base/hash.h"
#include "base/text.h"
#include "client/lib/control/connect.h"
#include "client/lib/control/leader.h"
#include "client/lib/control/mesh.h"
#include "client/lib/control/recovery.h"

#include <inttypes.h>
#include <string.h>

static entry entry_for(const gkv *kv, const admission *place, uint32_t index)
{
    const settings *s = &kv->settings;
    return (entry){
        .job = s->job,
        .run = place->run,
        .rank = place->rank,
        .size = place->size,
        .seat = seat_of(kv, index),
        .if_exists = (uint8_t)s->if_exists,
        .on_loss = (uint8_t)s->on_loss,
        .temporary = s->temporary,
        .deterministic = s->deterministic,
        .regrouped = place->regrouped,
        .is_view = s->checkpoint != NULL,
    };
}

/* ---- Entering ---- */

static gkv_status refuse_lost_part(const gkv *kv, uint32_t index, uint32_t other, fault *err)
{
    /* A worker gets this only if it has no checkpoint to go back to. */
    const char *remedy = is_observer(kv)
                             ? "if the job has a checkpoint, the next run goes back to that, and "
                               "checkpoint=latest reads it now"
                             : "if the servers and their --data-dir are right, if_exists=replace "
                               "deletes the job and starts afresh";
    return fault_set(err, GKV_E_DATA,
                     "server %s has lost its part of job '%s', or never had the one that server %s "
                     "holds: %s",
                     server_of(kv, seat_of(kv, index).server).text, kv->settings.job,
                     server_of(kv, seat_of(kv, other).server).text, remedy);
}

/* Sums up the shards' answers, which must all be of the same job. */
static gkv_status merge_states(const gkv *kv, const gkv_request *replies, job_state *all,
                               fault *err)
{
    gkv_status status = GKV_OK;
    for (uint32_t i = 0; i < replies->core.count; i++) {
        reader reply = reply_of(replies, i);
        job_state one;
        TRY(get_job_state(&reply, &one, err));
        if (i == 0) {
            *all = one;
            continue;
        }
        /* A run makes the job wherever it is missing, so the younger one is the stand-in. */
        bool stand_in = all->birth != 0 && (one.birth == 0 || one.birth > all->birth);
        if (one.birth != all->birth && !kv->own_shard && status == GKV_OK)
            status = refuse_lost_part(kv, stand_in ? i : 0, stand_in ? 0 : i, err);
        all->clean &= one.clean;
        all->touched |= one.touched;
        all->durable &= one.durable;
        all->keys += one.keys;
    }
    return status;
}

static gkv_status enter(gkv *kv, const admission *place, job_state *state, fault *err)
{
    gkv_request *r;
    TRY(calls_new(kv, every_shard(kv), (frame){FRAME_ENTER}, NULL, &r, err));
    for (uint32_t i = 0; i < r->core.count; i++) {
        entry e = entry_for(kv, place, i);
        put_entry(&r->core.ops[i].call.body, &e);
    }
    gkv_status status = request_execute(r, err);
    if (status == GKV_OK)
        status = merge_states(kv, r, state, err);
    kv->durable = state->durable;
    gkv_request_free(r);
    return status;
}

typedef struct findings {
    bool regrouped;
    job_state *state;
    const fault *lost;
} findings;

static gkv_status put_right(gkv *kv, void *arg, uint64_t *keys, fault *err)
{
    const findings *found = arg;
    /* A rank that was lost in mid-push may have left parts a round apart. */
    gkv_status status =
        found->regrouped ? mend_keys(kv, err) : recover(kv, found->state, found->lost, err);
    *keys = found->state->keys;
    return status;
}

static gkv_status take_place(gkv *kv, const admission *place, job_state *state, fault *err)
{
    driver_claim(&kv->driver);
    worker_enter(kv->worker, place->run, place->rank, place->size);
    driver_release(&kv->driver);
    kv->rank = (int)place->rank;
    kv->size = (int)place->size;
    kv->run = place->run;
    gkv_status status = enter(kv, place, state, err);
    if (status != GKV_E_DATA)
        TRY(status);
    fault lost = *err;
    bool routine = status == GKV_OK && state->clean && (!kv->durable || kv->settings.temporary);
    if (!place->regrouped && routine)
        return GKV_OK;
    uint64_t news[MOST_NEWS] = {0};
    findings found = {place->regrouped, state, status == GKV_OK ? NULL : &lost};
    TRY(lead(kv, NULL, put_right, &found, news, err));
    state->keys = news[0];
    return GKV_OK;
}

/* ---- Joining ---- */

static void put_form(writer *w, const gkv *kv, const admission *wish, uint32_t index,
                     const char *own_address)
{
    static const char *const agreed[] = {"servers",     "mode",      "deterministic", "on_loss",
                                         "min_workers", "if_exists", "algorithm"};
    const settings *s = &kv->settings;
    char texts[COUNT_OF(agreed)][TERM_TEXT_BYTES];
    application form = {
        .entry = entry_for(kv, wish, index),
        .min_workers = (uint32_t)s->min_workers,
        .warning_us = s->stall_warning_us,
        .patience_us = wish->regrouped ? s->stall_timeout_us : s->connect_timeout_us,
        .address = own_address,
        .term_count = COUNT_OF(agreed),
    };
    for (size_t i = 0; i < COUNT_OF(agreed); i++) {
        settings_format(s, agreed[i], texts[i], sizeof texts[i]);
        form.terms[i] = (term){hash_text(texts[i], 0), texts[i]};
    }
    /* Servers are known by what they say they are, since ranks may reach them by different names.
     */
    form.terms[0].value =
        kv->own_shard ? 0
                      : hash_bytes(kv->server_ids, s->address_count * sizeof *kv->server_ids, 0);
    put_application(w, &form);
}

/* On success the caller frees the request, and `addresses` reads from it. */
static gkv_status apply(gkv *kv, admission *place, const char *own_address, gkv_request **out,
                        reader *addresses, fault *err)
{
    audience to = place->regrouped ? (audience){0, 1} : every_server(kv);
    gkv_request *r;
    TRY(calls_new(kv, to, (frame){FRAME_JOIN}, NULL, &r, err));
    for (uint32_t i = 0; i < r->core.count; i++) {
        op *o = &r->core.ops[i];

        o->call.one_way = i > 0;
        put_form(&o->call.body, kv, place, o->call.shard, own_address);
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

gkv_status join_run(gkv *kv, fault *err)
{
    const settings *s = &kv->settings;
    address_text own = {""};
    TRY(kv->own_shard ? connect_root(kv, &own, err) : connect_servers(kv, err));

    admission place = {.rank = s->rank, .size = (uint32_t)s->size};
    gkv_request *r;
    reader addresses;
    TRY(apply(kv, &place, own.text, &r, &addresses, err));
    gkv_status status = kv->own_shard ? connect_ranks(kv, &addresses, err) : GKV_OK;
    gkv_request_free(r);
    TRY(status);

    job_state state = {0};
    TRY(take_place(kv, &place, &state, err));
    kv->newcomer = place.regrouped;
    kv->resumed = state.keys > 0;
    if (kv->resumed && place.rank == 0 && !place.regrouped)
        log_warn(&kv->log,
                 "resuming job '%s' with its %" PRIu64 " key%s; if_exists=replace starts afresh",
                 s->job, state.keys, state.keys == 1 ? "" : "s");
    return GKV_OK;
}

static gkv_status regroup(gkv *kv, fault *err)
{
    admission place = {.rank = (uint32_t)kv->rank, .size = (uint32_t)kv->size, .regrouped = true};
    gkv_request *r;
    reader addresses;
    TRY(apply(kv, &place, "", &r, &addresses, err));
    gkv_request_free(r);
    job_state state = {0};
    return place.run == kv->run ? GKV_OK : take_place(kv, &place, &state, err);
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
    if (kv->own_shard)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "mode=allreduce cannot do regroup: its ranks hold the keys");
    TRY(finish_rounds(kv, err));
    if (kv->settings.on_loss == ON_LOSS_FAIL || regroup(kv, err) == GKV_OK)
        return GKV_OK;
    client_fail(kv, err, 0);
    return err->status;
}

/* ---- Observing ---- */

static gkv_status choose_job(gkv *kv, fault *err)
{
    gkv_list *jobs;
    TRY(on_behalf(gkv_jobs(kv, &jobs), err));
    size_t count = gkv_list_count(jobs);
    char names[512] = "";
    for (size_t i = 0; i < count; i++)
        text_append(names, sizeof names, "%s'%s'", i ? ", " : "", gkv_list_job(jobs, i)->name);
    if (count == 1)
        kv->settings.job = strdup(gkv_list_job(jobs, 0)->name);
    else if (count == 0)
        fault_format(&kv->no_job, GKV_E_NOT_FOUND, "the servers have no job, and none was named");
    else
        fault_format(&kv->no_job, GKV_E_INVALID, "the servers have %zu jobs, so name one: %s",
                     count, names);
    gkv_list_free(jobs);
    return count == 1 && !kv->settings.job ? fault_no_memory(err) : GKV_OK;
}

gkv_status watch_job(gkv *kv, fault *err)
{
    TRY(connect_servers(kv, err));
    if (!kv->settings.job)
        TRY(choose_job(kv, err));
    if (!kv->settings.job)
        return GKV_OK;
    /* A job whose keys cannot be read can still be looked at and dropped. */
    job_state state = {0};
    gkv_status status = enter(kv, &(admission){0}, &state, err);
    kv->resumed = state.keys > 0;
    if (status == GKV_OK && kv->settings.checkpoint)
        return view_checkpoint(kv, err);
    if (status != GKV_E_MISMATCH && status != GKV_E_DATA)
        return status;
    kv->no_job = *err;
    return GKV_OK;
}

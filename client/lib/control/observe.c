#include "client/lib/control/observe.h"

#include "base/clock.h"
#include "base/text.h"
#include "client/lib/control/catalog.h"
#include "client/lib/control/connect.h"
#include "client/lib/control/join.h"
#include "client/lib/control/locate.h"
#include "client/lib/control/recovery.h"
#include "client/lib/control/reports.h"
#include "client/lib/publish/shelf.h"

#include <stdlib.h>
#include <string.h>

/* An observer that has named no job can still list them, if the only one is out of reach. */
static gkv_status take_job(gkv *kv, const gkv_job_info *job, fault *err)
{
    if (strcmp(job->state, "unreachable") == 0) {
        fault_format(&kv->no_job, GKV_E_LOST, "%s", job->failure);
        return GKV_OK;
    }
    if (!(kv->settings.job = strdup(job->name)))
        return fault_no_memory(err);
    if (!job->has_map)
        return GKV_OK;
    TRY(discard_links(kv, err));
    return connect_servers(kv, &(address){0}, err);
}

static gkv_status choose_job(gkv *kv, fault *err)
{
    gkv_list *jobs;
    TRY(on_behalf(gkv_jobs(kv, &jobs), err));
    size_t count = gkv_list_count(jobs);
    char names[512] = "";
    for (size_t i = 0; i < count; i++)
        text_append(names, sizeof names, "%s'%s'", i ? ", " : "", gkv_list_job(jobs, i)->name);
    gkv_status status = GKV_OK;
    if (count == 1)
        status = take_job(kv, gkv_list_job(jobs, 0), err);
    else if (count == 0)
        fault_format(&kv->no_job, GKV_E_NOT_FOUND,
                     "the servers have no job, and none was named with job= or GRADKV_JOB");
    else
        fault_format(&kv->no_job, GKV_E_INVALID, "the servers have %zu jobs, so name one: %s",
                     count, names);
    gkv_list_free(jobs);
    return status;
}

/* So that "latest" does not become another one at a reconnection. */
static gkv_status stick_to(gkv *kv, generation viewed, fault *err)
{
    char *id = strdup(generation_text(viewed).text);
    if (!id)
        return fault_no_memory(err);
    free(kv->settings.checkpoint);
    kv->settings.checkpoint = id;
    return GKV_OK;
}

static gkv_status view_listed(gkv *kv, const catalog *c, fault *err)
{
    const char *wanted = kv->settings.checkpoint;
    const catalog_entry *chosen = NULL;
    uint64_t rounds_lost;
    gkv_status status = GKV_OK;
    if (strcmp(wanted, "latest") == 0)
        status = install_newest(kv, c, false, &chosen, &rounds_lost, err);
    for (size_t i = 0; status == GKV_OK && !chosen && i < c->count; i++) {
        if (strcmp(generation_text(c->entries[i].generation).text, wanted) == 0) {
            chosen = &c->entries[i];
            status = install_generation(kv, chosen->generation, false, &rounds_lost, err);
        }
    }
    if (status == GKV_OK && !chosen)
        status = fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no checkpoint %s", kv->settings.job,
                           strcmp(wanted, "latest") == 0 ? "yet" : wanted);
    return status == GKV_OK ? stick_to(kv, chosen->generation, err) : status;
}

/* A live run may prune what was listed before it has been opened. Then there is a newer one. */
static gkv_status view_checkpoint(gkv *kv, fault *err)
{
    enum { MOST_TRIES = 20 };
    gkv_status status = GKV_OK;
    generation tried = {0};
    for (int tries = 0; tries < MOST_TRIES; tries++) {
        catalog c;
        fault why;
        gkv_status listed = catalog_read(kv, &c, &why);
        generation newest = c.count ? c.entries[0].generation : (generation){0};
        bool is_news = tries == 0 || generation_compare(newest, tried) != 0;
        if (listed != GKV_OK)
            status = (*err = why).status;
        else if (is_news)
            status = view_listed(kv, &c, err);
        catalog_fini(&c);
        tried = newest;
        if (!is_news || (status != GKV_E_DATA && status != GKV_E_SYSTEM))
            break;
    }
    return status;
}

static bool has_failed(gkv *kv)
{
    return kv->failed;
}

/* A run that is opening, or a recovery, hides that the job cannot be read until it is through. */
static gkv_status await_order(gkv *kv, condition *found, fault *err)
{
    enum { PAUSE_US = 20000 };
    uint64_t deadline_us = clock_now_us() + kv->settings.timeout_us;
    while (found->kind != found->beneath &&
           condition_verdict(found->beneath, ACTION_READ) == VERDICT_REFUSE) {
        if (clock_now_us() >= deadline_us) {
            found->kind = found->beneath;
            break;
        }
        if (client_run_until(kv, has_failed, clock_now_us() + PAUSE_US, err) == GKV_E_INTERRUPTED)
            return err->status;
        TRY(ask_condition(kv, kv->settings.job, found, err));
    }
    return GKV_OK;
}

gkv_status check_readable(gkv *kv, fault *err)
{
    if (driver_current())
        return fault_set(err, GKV_E_DATA, "job '%s' is not in order: 'gradkv status' tells why",
                         kv->settings.job);
    condition found;
    TRY(ask_condition(kv, kv->settings.job, &found, err));
    TRY(await_order(kv, &found, err));
    TRY(check_condition(kv, &found, ACTION_READ, err));
    kv->unreadable = false;
    return GKV_OK;
}

static gkv_status enter_as_observer(gkv *kv, condition *found, fault *err)
{
    kv->no_job.status = GKV_OK;
    gkv_status status = enter_job(kv, &(admission){0}, found, err);
    if (status == GKV_OK && needs_second_look(found))
        status = ask_condition(kv, kv->settings.job, found, err);
    if (status == GKV_OK && !kv->settings.checkpoint)
        status = await_order(kv, found, err);
    kv->durable = found->all.durable;
    if (status == GKV_OK && kv->settings.checkpoint)
        return view_checkpoint(kv, err);
    /* A job whose keys cannot be read can still be looked at, recovered and dropped. */
    kv->unreadable =
        status == GKV_OK && condition_verdict(found->kind, ACTION_READ) == VERDICT_REFUSE;
    if (status != GKV_E_MISMATCH && status != GKV_E_DATA)
        return status;
    kv->no_job = *err;
    return GKV_OK;
}

gkv_status watch_job(gkv *kv, fault *err)
{
    TRY(connect_servers(kv, &(address){0}, err));
    if (!kv->settings.job)
        TRY(choose_job(kv, err));
    if (!kv->settings.job)
        return GKV_OK;
    condition found = {0};
    TRY(enter_as_observer(kv, &found, err));
    kv->resumed = found.all.keys > 0;
    kv->job_birth = found.all.birth;
    return GKV_OK;
}

gkv_status watch_job_again(gkv *kv, fault *err)
{
    TRY(connect_servers(kv, &(address){0}, err));
    if (!kv->settings.job)
        return GKV_OK;
    condition found = {0};
    TRY(enter_as_observer(kv, &found, err));
    uint64_t before = atomic_exchange(&kv->job_birth, found.all.birth);
    if (!before || before == found.all.birth || kv->settings.checkpoint)
        return GKV_OK;
    log_warn(&kv->log, "job '%s' was lost or replaced while this observer was cut off",
             kv->settings.job);
    driver_claim(&kv->driver);
    kv->gate.job_replaced = true;
    driver_release(&kv->driver);
    return GKV_OK;
}

gkv_status learn_job(gkv *kv, fault *err)
{
    if (!kv->reconnection.allowed || kv->job_birth || !kv->settings.job || kv->settings.checkpoint)
        return GKV_OK;
    condition found;
    TRY(ask_condition(kv, kv->settings.job, &found, err));
    kv->job_birth = found.all.birth;
    return GKV_OK;
}

/* ---- Administration ---- */

static gkv_status check_observer(gkv *kv, fault *err)
{
    TRY(client_check_blocking(kv, err));
    if (!is_observer(kv))
        return fault_set(err, GKV_E_UNSUPPORTED, "only role=observer can administer a job");
    return kv->settings.job ? GKV_OK : check_job(kv, err);
}

static gkv_status evict(gkv *kv, uint32_t rank, const char *why)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    TRY(check_observer(kv, err));
    char reason[FAULT_MESSAGE_BYTES / 2];
    text_escape(reason, sizeof reason, why && *why ? why : "no reason given");
    uint8_t room[sizeof reason + 16];
    writer body = WRITER_ON(room);
    put_u32(&body, rank);
    put_text(&body, reason);
    return call_in_turn(kv, 0, (frame){FRAME_EVICT}, &body, err);
}

gkv_status gkv_evict(gkv *kv, int rank, const char *why)
{
    if (rank < 0)
        return fault_set(thread_fault(), GKV_E_INVALID, "there is no rank %d", rank);
    return evict(kv, (uint32_t)rank, why);
}

gkv_status gkv_abort_run(gkv *kv, const char *why)
{
    return evict(kv, RANK_ANY, why);
}

/* The job is no longer what the connection knew. */
static void start_anew(gkv *kv, condition_kind now)
{
    driver_claim(&kv->driver);
    worker_rewind(kv->worker);
    kv->gate.found.kind = now;
    kv->durable = kv->gate.found.all.durable; /* which a job on other servers did not let it see */
    kv->job_birth = 0;
    kv->no_job.status = GKV_OK;
    kv->unreadable = false;
    driver_release(&kv->driver);
}

gkv_status gkv_check_writable(gkv *kv)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    TRY(check_observer(kv, err));
    TRY(check_job(kv, err));
    condition found;
    TRY(ask_condition(kv, kv->settings.job, &found, err));
    return check_condition(kv, &found, ACTION_WRITE, err);
}

gkv_status gkv_recover(gkv *kv)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    TRY(check_observer(kv, err));
    if (kv->no_job.status != GKV_E_DATA && !kv->unreadable)
        TRY(check_job(kv, err));
    TRY(gate_hold(kv, ACTION_RECOVER, err));
    condition found = kv->gate.found;
    gkv_status status = put_in_order(kv, &found, ACTION_RECOVER, err);
    if (status == GKV_OK)
        start_anew(kv, JOB_AT_REST);
    return gate_release(kv, status == GKV_OK ? CONFIRM_WHOLE : 0, status, err);
}

gkv_status gkv_drop(gkv *kv)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    TRY(check_observer(kv, err));
    TRY(gate_hold(kv, ACTION_DROP, err));
    gkv_status status = call_in_turn(kv, 0, (frame){FRAME_DROP}, NULL, err);
    if (status == GKV_OK && (status = unpublish_everywhere(kv, "", err)) == GKV_E_NOT_FOUND)
        status = GKV_OK;
    if (status == GKV_OK)
        start_anew(kv, JOB_ABSENT);
    status = gate_release(kv, 0, status, err);
    return kv->roaming && (status == GKV_OK || status == GKV_E_NOT_FOUND) ? forget_map(kv, err)
                                                                          : status;
}

/* From the first shard's drop on, the job is known to be incomplete. */
static gkv_status clear_for_replacing(gkv *kv, fault *err)
{
    const condition *found = &kv->gate.found;
    if (found->kind != JOB_ABSENT) {
        gkv_status status = call_in_turn(kv, 0, (frame){FRAME_DROP, .flags = FLAG_KEEP}, NULL, err);
        if (status != GKV_E_NOT_FOUND)
            TRY(status);
    }
    return confirm_everywhere(kv, (confirmation){kv->gate.id, kv->gate.id, CONFIRM_INCOMPLETE},
                              err);
}

gkv_status gkv_begin_replace(gkv *kv)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    TRY(check_observer(kv, err));
    if (kv->replacing)
        return fault_set(err, GKV_E_INVALID, "this observer is already replacing its job");
    TRY(gate_hold(kv, ACTION_DROP, err));
    gkv_status status = clear_for_replacing(kv, err);
    if (status != GKV_OK)
        return gate_release(kv, 0, status, err);
    start_anew(kv, JOB_AT_REST);
    kv->replacing = true;
    return GKV_OK;
}

gkv_status gkv_end_replace(gkv *kv)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    TRY(check_observer(kv, err));
    if (!atomic_exchange(&kv->replacing, false))
        return fault_set(err, GKV_E_INVALID, "gkv_begin_replace has not been called");
    return gate_release(kv, CONFIRM_WHOLE, GKV_OK, err);
}

#include "server/saves.h"

#include "base/text.h"
#include "base/thread.h"
#include "store/startup.h"

#include <semaphore.h>

#define REPORT_PERIOD_S 2

typedef struct reporter {
    const notifier *notifier;
    const char *state;
    sem_t finished;
} reporter;

static void *keep_reporting(void *arg)
{
    reporter *r = arg;
    struct timespec next;
    do {
        notifier_send(r->notifier, r->state);
        clock_gettime(CLOCK_MONOTONIC, &next);
        next.tv_sec += REPORT_PERIOD_S;
    } while (sem_clockwait(&r->finished, CLOCK_MONOTONIC, &next) != 0);
    return NULL;
}

static gkv_status with_reports(const saves *s, const char *state,
                               gkv_status (*work)(const saves *s, fault *err), fault *err)
{
    reporter r = {s->notifier, state};
    sem_init(&r.finished, 0, 0);
    pthread_t thread;
    bool reporting = thread_start(&thread, "notify", keep_reporting, &r, err) == GKV_OK;
    gkv_status status = work(s, err);
    sem_post(&r.finished);
    if (reporting)
        pthread_join(thread, NULL);
    sem_destroy(&r.finished);
    return status;
}

/* Every lane's share is read before any is installed, so that a job comes back whole or not at all.
 */
static gkv_status load_save(const saves *s, const char *job, fault *err)
{
    snapshot *snapshots[MAX_LANES] = {0};
    gkv_status status = GKV_OK;
    for (uint32_t lane = 0; status == GKV_OK && lane < s->count; lane++) {
        disk_request e = {.kind = DISK_READ, .seat = {.lane = lane, .lanes = s->count}};
        text_copy(e.job, sizeof e.job, job);
        status = store_run(s->store, &e);
        snapshots[lane] = e.snapshot;
        *err = e.error;
    }
    for (uint32_t lane = 0; lane < s->count; lane++) {
        if (status == GKV_OK)
            status = shard_revive(host_shard(s->hosts[lane]), job, snapshots[lane], err);
        snapshot_free(snapshots[lane]);
    }
    return status;
}

static gkv_status load_job(void *arg, const stored_job *job, fault *err)
{
    const saves *s = arg;
    for (uint32_t lane = 0; lane < s->count; lane++) {
        seat at = {job->seat.server, job->seat.servers, lane, s->count};
        TRY(shard_recall(host_shard(s->hosts[lane]), job, at, err));
    }
    if (!job->has_save)
        return GKV_OK;
    gkv_status status = load_save(s, job->name, err);
    if (status == GKV_OK)
        log_info(s->log, "job '%s' is loaded", job->name);
    if (status != GKV_E_DATA)
        return status == GKV_OK ? GKV_OK : fault_prefix(err, "cannot load job '%s'", job->name);
    log_error(s->log, "job '%s' is not loaded, and its save is set aside: %s", job->name,
              err->message);
    return store_discard_save(s->store, job->name, true, err);
}

static gkv_status discard_save(void *arg, const stored_job *job, fault *err)
{
    const saves *s = arg;
    if (!job->has_save)
        return GKV_OK;
    disk_request mark = {.kind = DISK_MARK, .seat = job->seat};
    text_copy(mark.job, sizeof mark.job, job->name);
    if (!job->has_mark && store_run(s->store, &mark) != GKV_OK)
        log_warn(s->log, "job '%s': %s", job->name, mark.error.message);
    return store_discard_save(s->store, job->name, false, err);
}

static gkv_status load_all(const saves *s, fault *err)
{
    TRY(store_each_job(s->store, s->log, load_job, (void *)s, err));
    return store_each_job(s->store, s->log, discard_save, (void *)s, err);
}

gkv_status saves_load(const saves *s, fault *err)
{
    return with_reports(s, "STATUS=loading jobs\nEXTEND_TIMEOUT_USEC=30000000", load_all, err);
}

static gkv_status write_one(void *arg, disk_request *e)
{
    const saves *s = arg;
    gkv_status status = store_run(s->store, e);
    if (status == GKV_OK && e->seat.lane + 1 == e->seat.lanes)
        log_info(s->log, "job '%s' is saved", e->job);
    return status;
}

static gkv_status write_all(const saves *s, fault *err)
{
    gkv_status status = GKV_OK;
    for (uint32_t lane = 0; lane < s->count; lane++)
        if (shard_save(host_shard(s->hosts[lane]), write_one, (void *)s, err) != GKV_OK)
            status = fault_prefix(err, "cannot save");
    return status;
}

gkv_status saves_write(const saves *s, fault *err)
{
    return with_reports(s, "STATUS=saving jobs\nEXTEND_TIMEOUT_USEC=30000000\nWATCHDOG=1",
                        write_all, err);
}

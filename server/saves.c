#include "server/saves.h"

#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"
#include "shard/saving.h"
#include "store/published.h"
#include "store/startup.h"

#define REPORT_PERIOD_US 2000000

/* A load or save under way, which a thread tells systemd of for as long as the disk gets on. */
typedef struct effort {
    const saves *saves;
    const char *state;
    pthread_mutex_t lock; /* guards `finished` */
    pthread_cond_t changed;
    bool finished;
    disk_request request; /* each in turn */
} effort;

static void *keep_reporting(void *arg)
{
    effort *e = arg;
    pthread_mutex_lock(&e->lock);
    do {
        if (clock_now_us() < e->request.progress_us + DISK_PATIENCE_US)
            notifier_send(e->saves->notifier, e->state);
        if (!e->finished)
            cond_wait_until(&e->changed, &e->lock, clock_now_us() + REPORT_PERIOD_US);
    } while (!e->finished);
    pthread_mutex_unlock(&e->lock);
    return NULL;
}

static gkv_status with_reports(const saves *s, const char *state,
                               gkv_status (*work)(effort *e, fault *err), fault *err)
{
    effort e = {s, state, .request.progress_us = clock_now_us()};
    pthread_mutex_init(&e.lock, NULL);
    cond_init_monotonic(&e.changed);
    pthread_t thread;
    bool reporting = thread_start(&thread, "notify", keep_reporting, &e, err) == GKV_OK;
    gkv_status status = work(&e, err);
    pthread_mutex_lock(&e.lock);
    e.finished = true;
    pthread_cond_signal(&e.changed);
    pthread_mutex_unlock(&e.lock);
    if (reporting)
        pthread_join(thread, NULL);
    pthread_cond_destroy(&e.changed);
    pthread_mutex_destroy(&e.lock);
    return status;
}

/* `*data` goes in and comes out. */
static gkv_status use_disk(effort *e, disk_task kind, const char *job, seat at, snapshot **data,
                           fault *err)
{
    disk_request *r = &e->request;
    r->kind = kind;
    r->seat = at;
    r->snapshot = *data;
    r->progress_us = clock_now_us();
    text_copy(r->job, sizeof r->job, job);
    gkv_status status = store_run(e->saves->store, r);
    *data = r->snapshot;
    if (status != GKV_OK)
        *err = r->error;
    return status;
}

static gkv_status make_room(effort *e, const char *job, uint32_t lane, fault *err)
{
    snapshot *filed = NULL;
    TRY(use_disk(e, DISK_MEASURE, job, (seat){.lane = lane, .lanes = e->saves->count}, &filed,
                 err));
    uint64_t bytes = snapshot_bytes_to_load(filed);
    snapshot_free(filed);
    return shard_make_room(e->saves->shards[lane], job, bytes, err);
}

/* Every lane's share is checked, and has its memory, before any is read. And all are read before
 * any is installed, so that a job comes back whole or not at all. */
static gkv_status load_save(effort *e, const char *job, fault *err)
{
    const saves *s = e->saves;
    snapshot *shares[MAX_LANES] = {0};
    gkv_status status = GKV_OK;
    for (uint32_t lane = 0; status == GKV_OK && lane < s->count; lane++)
        status = make_room(e, job, lane, err);
    for (uint32_t lane = 0; status == GKV_OK && lane < s->count; lane++)
        status = use_disk(e, DISK_READ, job, (seat){.lane = lane, .lanes = s->count}, &shares[lane],
                          err);
    for (uint32_t lane = 0; lane < s->count; lane++) {
        fault unused;
        shard_make_room(s->shards[lane], job, 0, &unused);
        if (status == GKV_OK)
            status = shard_revive(s->shards[lane], job, shares[lane], err);
        snapshot_free(shares[lane]);
    }
    return status;
}

static gkv_status load_job(void *arg, const stored_job *job, fault *err)
{
    const saves *s = ((effort *)arg)->saves;
    for (uint32_t lane = 0; lane < s->count; lane++) {
        seat at = {job->seat.server, job->seat.servers, lane, s->count};
        TRY(shard_recall(s->shards[lane], job, at, err));
    }
    if (!job->has_save)
        return GKV_OK;
    gkv_status status = load_save(arg, job->name, err);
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
    const saves *s = ((effort *)arg)->saves;
    if (!job->has_save)
        return GKV_OK;
    if (!job->has_mark && use_disk(arg, DISK_MARK, job->name, job->seat, &(snapshot *){NULL}, err))
        log_warn(s->log, "job '%s': %s", job->name, err->message);
    return store_discard_save(s->store, job->name, false, err);
}

static gkv_status load_all(effort *e, fault *err)
{
    const saves *s = e->saves;
    TRY(store_each_job(s->store, s->log, load_job, e, err));
    TRY(store_load_publications(s->store, s->shards, s->count, s->log, &e->request.progress_us,
                                err));
    return store_each_job(s->store, s->log, discard_save, e, err);
}

gkv_status saves_load(const saves *s, fault *err)
{
    return with_reports(s, "STATUS=loading jobs\nEXTEND_TIMEOUT_USEC=30000000", load_all, err);
}

static gkv_status write_lane(effort *e, disk_request *r, uint32_t lane)
{
    r->seat.lane = lane;
    TRY(use_disk(e, DISK_WRITE, r->job, r->seat, &r->snapshot, &r->error));
    if (lane + 1 == r->seat.lanes)
        log_info(e->saves->log, "job '%s' is saved", r->job);
    return GKV_OK;
}

/* Whoever made an empty job may have died before every lane had heard of it. Some lanes' files
 * would pass for a damaged save, so one that has it writes for all. */
static gkv_status write_one(void *arg, disk_request *r)
{
    const saves *s = ((effort *)arg)->saves;
    bool found[SAVES_JOB + 1] = {0};
    for (uint32_t lane = 0; lane < s->count; lane++)
        found[shard_save_worth(s->shards[lane], r->job)] = true;
    if (found[SAVES_JOB] || (!found[SAVES_NOTHING] && !found[SAVES_NO_STAND_IN]))
        return write_lane(arg, r, r->seat.lane);
    for (uint32_t lane = 0; !found[SAVES_NO_STAND_IN] && lane < s->count; lane++)
        TRY(write_lane(arg, r, lane));
    return GKV_OK;
}

static gkv_status write_all(effort *e, fault *err)
{
    const saves *s = e->saves;
    gkv_status status = GKV_OK;
    for (uint32_t lane = 0; lane < s->count; lane++)
        if (shard_save(s->shards[lane], write_one, e, err) != GKV_OK)
            status = fault_prefix(err, "cannot save");
    return status;
}

gkv_status saves_write(const saves *s, fault *err)
{
    return with_reports(s, "STATUS=saving jobs\nEXTEND_TIMEOUT_USEC=30000000\nWATCHDOG=1",
                        write_all, err);
}

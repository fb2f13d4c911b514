#include "shard/disk_requests.h"

#include "base/text.h"
#include "shard/chore.h"
#include "shard/mirror.h"

#include <stdlib.h>
#include <string.h>

#define MOST_DISK_REQUESTS 16 /* of one peer */

void shard_use_disk(shard *s, disk a)
{
    s->disk = a;
}

disk_request *disk_request_new(job *j, disk_task kind, const seat *at, generation g)
{
    disk_request *e = malloc(sizeof *e);
    if (!e)
        return NULL;
    *e = (disk_request){.queue = j, .kind = kind, .seat = *at, .generation = g, .owner = j};
    memcpy(e->job, j->name, sizeof e->job);
    return e;
}

disk_request *publication_disk_request(const publication *p, disk_task kind)
{
    disk_request *e = disk_request_new(p->job, kind, &p->seat, (generation){0});
    if (e) {
        e->queue = &p->job->shelf;
        text_copy(e->filing.name, sizeof e->filing.name, p->name);
    }
    return e;
}

gkv_status disk_request_for(const message *m, disk_task kind, generation g, disk_request **out,
                            fault *err)
{
    if (!m->job->shard->disk.send)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "a server has nowhere to keep checkpoints: give gradkvd --data-dir, or in "
                         "allreduce mode every rank data_dir");
    if (m->from->disk_requests == MOST_DISK_REQUESTS)
        return fault_protocol(err, "too many requests for the disk at once");
    disk_request *e = *out = disk_request_new(m->job, kind, &m->from->seat, g);
    if (!e)
        return fault_no_memory(err);
    e->asker = m->from;
    e->asked = *m->frame;
    return GKV_OK;
}

static uint64_t disk_now_us(const shard *s)
{
    return s->now_us - (s->config.mirror ? s->config.mirror->clock_offset_us : 0);
}

void disk_request_send(disk_request *e, void (*done)(disk_request *e))
{
    job *j = e->owner;
    e->done = done;
    e->progress_us = disk_now_us(j->shard);
    if (e->asker)
        e->asker->disk_requests++;
    j->users++;
    list_append(&j->checkpoints.requests, &e->in_job);
    j->shard->disk.send(j->shard->disk.arg, e);
}

void disk_request_free(disk_request *e)
{
    writer_fini(&e->ids);
    writer_fini(&e->data);
    snapshot_free(e->snapshot);
    pool_free(e->pool);
    free(e);
}

void shard_disk_done(disk_request *e, uint64_t now_us)
{
    job *j = e->owner;
    j->shard->now_us = now_us;
    list_remove(&e->in_job);
    if (e->asker)
        e->asker->disk_requests--;
    if (e->asker && e->asker->dismissed)
        e->asker = NULL;
    if (e->done)
        e->done(e);
    if (e->asker && !e->asker->dismissed && e->error.status != GKV_OK)
        peer_refuse(e->asker, &e->asked, &e->error);
    else if (e->asker && !e->asker->dismissed)
        peer_reply(e->asker, &e->asked, &e->data);
    disk_request_free(e);
    if (!list_empty(&j->backlogs))
        job_wake(j);
    job_unuse(j);
}

/* Of each queue, the oldest request is the one that the disk has. */
uint64_t disk_idle_us(const peer *p)
{
    uint64_t now_us = disk_now_us(p->shard);
    LIST_EACH (disk_request, e, &p->job->checkpoints.requests, in_job)
        if (p->subscription ? e->queue == &p->job->shelf : e->queue == p->job || e->queue == p)
            return now_us - min_u64(e->progress_us, now_us);
    return UINT64_MAX;
}

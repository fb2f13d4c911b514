/* What a shard asks of whoever has the disk. It goes on serving while that is done. */
#pragma once

#include "shard/shard.h"
#include "slot/snapshot.h"
#include "wire/generation.h"

typedef enum disk_task {
    DISK_WRITE,   /* `snapshot`, for good */
    DISK_WAIT,    /* nothing, but after the requests before it */
    DISK_READ,    /* the seat's share of a generation, into `snapshot` */
    DISK_VERIFY,  /* all of the server's share */
    DISK_MARK,    /* notes that the job is held here, until it is dropped */
    DISK_CATALOG, /* `data` gets a holding for each generation */
    DISK_PRUNE,   /* confirms the generations in `data`, and removes others up to `generation` */
} disk_task;

typedef struct disk_request {
    list link; /* for the disk */
    disk_task kind;
    char job[GKV_MAX_JOB_BYTES + 1];
    seat seat;
    generation generation;
    snapshot *snapshot;
    writer data;
    fault error;

    /* The shard's. */
    struct job *owner;
    list in_job;
    struct peer *asker;
    frame asked;
} disk_request;

/* Runs a shard's requests in order, and hands each back to shard_disk_done() in a later event. */
typedef struct disk {
    void (*send)(void *arg, disk_request *e);
    void *arg;
} disk;

void shard_use_disk(shard *s, disk a);
void shard_disk_done(disk_request *e, uint64_t now_us);

/* For a daemon that stops: gives `write` a snapshot of each named job. */
gkv_status shard_save(shard *s, gkv_status (*write)(void *arg, disk_request *e), void *arg,
                      fault *err);

/* What a data directory has of a job. */
typedef struct stored_job {
    const char *name;
    bool has_checkpoints, has_save, has_mark;
    seat seat; /* of a lane that wrote some of it */
} stored_job;

/* For one that starts: these make a job known, as it was found and with the snapshot that it saved.
 * The caller still frees the snapshot. */
gkv_status shard_recall(shard *s, const stored_job *found, seat at, fault *err);
gkv_status shard_revive(shard *s, const char *job_name, snapshot *saved, fault *err);

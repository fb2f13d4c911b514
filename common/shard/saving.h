/* A daemon's jobs when it stops, and when it starts again. */
#pragma once

#include "shard/disk.h"

/* For a daemon that stops: gives `write` a snapshot of each named job. */
gkv_status shard_save(shard *s, gkv_status (*write)(void *arg, disk_request *e), void *arg,
                      fault *err);

/* What a data directory has of a job. */
typedef struct stored_job {
    const char *name;
    bool has_checkpoints, has_save, has_mark;
    uint64_t checkpoint_s; /* when the newest that is known to be whole was written; 0 if none */
    seat seat;             /* of a lane that wrote some of it */
} stored_job;

/* For one that starts: these make a job known, as it was found and with the snapshot that it saved.
 * The caller still frees the snapshot. */
gkv_status shard_recall(shard *s, const stored_job *found, seat at, fault *err);
gkv_status shard_revive(shard *s, const char *job_name, snapshot *saved, fault *err);

/* Sets memory aside for a save that has been measured, until it is revived or with 0 given up. */
gkv_status shard_make_room(shard *s, const char *job_name, uint64_t bytes, fault *err);

/* What shard_save() has of a job. */
typedef enum save_worth {
    SAVES_NOTHING,
    SAVES_NO_STAND_IN, /* nothing, so that the loss of the job stays known */
    SAVES_ENTRY,       /* no more than that it exists */
    SAVES_JOB,
} save_worth;
save_worth shard_save_worth(shard *s, const char *job_name);

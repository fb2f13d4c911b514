/* Checkpoints, as far as a shard is concerned: snapshots of a job, and requests for whoever has the
 * disk.
 *
 * Taking a snapshot copies no values. It refers to the parts' pages, and the next round copies
 * those that are still referred to. Another thread may read a snapshot, but only the shard's may
 * free it. */
#pragma once

#include "base/list.h"
#include "base/map.h"
#include "shard/shard.h"
#include "slot/array.h"
#include "slot/rowmap.h"
#include "wire/generation.h"
#include "wire/messages.h"

/* These numbers go into checkpoints. */
typedef enum row_set { ROWS_STORED, ROWS_CANDIDATE, ROW_SET_COUNT } row_set;

/* One part as it was. */
typedef struct image {
    list link;
    uint64_t id;
    part_info info;        /* of a collective, only the name, the range and the spec */
    collective collective; /* its kind is 0 for a key */
    array arrays[ARRAY_COUNT];
    uint64_t filled[ARRAY_COUNT]; /* elements that have been read back */
    uint64_t described;           /* by the files of all lanes: elements, or of a table parts */
    struct image *namesake; /* until snapshot_check(): a key and the remnant of its forerunner */
    bool home;
    _Atomic bool written;       /* whoever writes the snapshot has no more use for its arrays */
    rowmap rows[ROW_SET_COUNT]; /* of a table; they have an index only when read back */
    uint32_t earlier_rows[ROW_SET_COUNT]; /* that came from files before the present one */
    char name[];
} image;

/* What a job is, beside its parts. */
typedef struct snapshot_header {
    seat seat;
    uint64_t birth, last_run;
    bool clean, touched;
} snapshot_header;

typedef struct snapshot {
    snapshot_header header;
    list images;
    image
        *held;  /* of a snapshot that is being written: the first image that still has its arrays */
    map by_id;  /* of a snapshot that is being read back */
    pool *pool; /* where its pages come from, until it is installed */
} snapshot;

snapshot *snapshot_new(void); /* NULL when out of memory */
void snapshot_free(snapshot *c);

/* For reading a snapshot back, from files that other lanes may have written. The first gives the
 * image of the seat's part of a key or collective, making it if need be, or NULL if the seat has
 * none. */
gkv_status snapshot_image_for(snapshot *c, const seat *at, uint64_t id, const part_info *info,
                              const collective *call, image **out, fault *err);

/* Whether some of these elements of the whole key are the image's; and takes those that are. */
bool image_overlaps(const image *im, uint64_t first, uint64_t len);
bool image_fill(snapshot *c, image *im, gkv_array id, uint64_t first, size_t len,
                const uint8_t *values);

/* Adds a row that has been read back, which is the newest of its file so far. */
gkv_status image_add_row(image *im, row_set set, uint64_t id, const void *values, fault *err);

/* Leaves out the keys that were half made or half deleted when the lanes of `writers` wrote their
 * files. Fails if an image lacks some of its values. */
gkv_status snapshot_check(snapshot *c, const seat *writers, fault *err);

typedef enum disk_task {
    DISK_WRITE,   /* `cut`, for good */
    DISK_WAIT,    /* nothing, but after the requests before it */
    DISK_READ,    /* the seat's share of a generation, into `cut` */
    DISK_VERIFY,  /* all of the server's share */
    DISK_CATALOG, /* `data` gets a holding for each generation */
    DISK_PRUNE,   /* confirms the generations in `data`, and removes others up to `generation` */
} disk_task;

typedef struct disk_request {
    list link; /* for the archive */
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

/* For one that starts: these make a job known, as one that has checkpoints, and with the snapshot
 * that it saved. The caller still frees the snapshot. */
gkv_status shard_recall(shard *s, const char *job_name, seat at, fault *err);
gkv_status shard_revive(shard *s, const char *job_name, snapshot *saved, fault *err);

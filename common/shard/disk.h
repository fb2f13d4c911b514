/* What a shard asks of whoever has the disk. It goes on serving while that is done. */
#pragma once

#include "shard/shard.h"
#include "slot/snapshot.h"
#include "wire/generation.h"

typedef enum disk_task {
    DISK_WRITE,   /* `snapshot`, for good */
    DISK_WAIT,    /* nothing, but after the requests before it */
    DISK_MEASURE, /* checks the seat's share of a generation; `snapshot` gets its parts, as filed */
    DISK_READ,    /* that share, into `snapshot`, from `pool` if there is one */
    DISK_VERIFY,  /* all of the server's share */
    DISK_MARK,    /* notes that the job is held here, until it is dropped */
    DISK_CATALOG, /* `data` gets a holding for each generation */
    DISK_PRUNE,   /* confirms the generations in `data`, and removes others up to `generation` */

    /* A view reads a generation in pieces, even if that is pruned meanwhile. */
    DISK_OPEN_VIEW, /* as DISK_MEASURE, and makes `view` */
    DISK_CLOSE_VIEW,
    DISK_FETCH_VALUES, /* `data` gets a run of an array */
    DISK_FETCH_CELLS,  /* `ids` and `data` get the ids and weights of a run of a table's rows */
    DISK_FETCH_ROWS,   /* `data` gets for each of `ids` a float, 1 if it is stored, and its row */

    /* These touch the seat's files of a publication. */
    DISK_WRITE_EDITION,  /* for good, in place of those that were never committed */
    DISK_PRUNE_EDITIONS, /* notes a commit, and removes the files that it does not need */
    DISK_ERASE_EDITIONS,

    /* A slot that is copied takes its whole directory along. These name a file of it in `ids`. */
    DISK_LIST_FILES, /* `data` gets their names */
    DISK_READ_FILE, /* `data` gets `fetch.count` bytes from `fetch.first` on, or fewer at its end */
    DISK_WRITE_FILE, /* the reverse; if they are fewer, it is whole and is synced */
} disk_task;

typedef struct fetch {
    uint64_t key;
    gkv_array which;
    uint64_t first, count;
    size_t floats; /* of each row's weights: all, or none */
} fetch;

typedef struct edition_task {
    char name[GKV_MAX_KEY_BYTES + 1];
    struct edition *edition;
    uint64_t serial;
    uint64_t first_serial; /* of the file with all the pages, which the others change */
} edition_task;

/* In a slot that has a backup, a request goes back to the shard when both disks have done it. */
typedef struct disk_errand {
    list link;
    uint64_t number;
    bool sent, done, done_there;
} disk_errand;

typedef struct disk_request {
    list link;         /* for the disk */
    const void *queue; /* requests with the same one are done in order, and others side by side */
    disk_task kind;
    char job[GKV_MAX_JOB_BYTES + 1];
    seat seat;
    generation generation;
    snapshot *snapshot;
    pool *pool;
    uint64_t useful_bytes; /* of the pool's unused buffers */
    struct file_view *view;
    fetch fetch;
    edition_task filing;
    writer ids, data;
    fault error;
    _Atomic uint64_t progress_us; /* when the disk last got on with it, by this machine's clock */
    disk_errand errand;

    /* The shard's. */
    void (*done)(struct disk_request *e); /* may change the outcome, and take what it has */
    struct disk_request *closing; /* of one that opens a view, so that closing it cannot fail */
    uint64_t borrowed_bytes;
    struct job *owner;
    list in_job;
    struct peer *asker; /* who is told the outcome; NULL if nobody */
    frame asked;
} disk_request;

/* Runs a shard's requests, and hands each back to shard_disk_done() in a later event. */
typedef struct disk {
    void (*send)(void *arg, disk_request *e);
    void *arg;
} disk;

void shard_use_disk(shard *s, disk a);
void shard_disk_done(disk_request *e, uint64_t now_us);

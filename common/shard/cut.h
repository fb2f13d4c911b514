/* Checkpoints, as far as a shard is concerned: cuts of a job, and errands for whoever has the disk.
 *
 * Taking a cut copies no values. It refers to the parts' pages, and the next round copies those
 * that are still referred to. Another thread may read a cut, but only the shard's may free it. */
#pragma once

#include "base/list.h"
#include "base/map.h"
#include "shard/plane.h"
#include "shard/rowmap.h"
#include "shard/shard.h"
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
    plane planes[PLANE_COUNT];
    uint64_t filled[PLANE_COUNT]; /* elements that have been read back */
    uint64_t described;           /* by the files of all lanes: elements, or of a table parts */
    struct image *namesake;       /* until cut_check(): a key and the remnant of its forerunner */
    bool home;
    _Atomic bool written;       /* whoever writes the cut has no more use for its planes */
    rowmap rows[ROW_SET_COUNT]; /* of a table; they have an index only when read back */
    uint32_t earlier_rows[ROW_SET_COUNT]; /* that came from files before the present one */
    char name[];
} image;

/* What a job is, beside its parts. */
typedef struct cut_header {
    seat seat;
    uint64_t birth, last_run;
    bool clean, touched;
} cut_header;

typedef struct cut {
    cut_header header;
    list images;
    image *held; /* of a cut that is being written: the first image that still has its planes */
    map by_id;   /* of a cut that is being read back */
    pool *pool;  /* where its pages come from, until it is installed */
} cut;

cut *cut_new(void); /* NULL when out of memory */
void cut_free(cut *c);

/* For reading a cut back, from files that other lanes may have written. The first gives the image
 * of the seat's part of a key or collective, making it if need be, or NULL if the seat has none. */
gkv_status cut_image_for(cut *c, const seat *at, uint64_t id, const part_info *info,
                         const collective *call, image **out, fault *err);

/* Whether some of these elements of the whole key are the image's; and takes those that are. */
bool image_overlaps(const image *im, uint64_t first, uint64_t len);
bool image_fill(cut *c, image *im, plane_id id, uint64_t first, size_t len, const uint8_t *values);

/* Adds a row that has been read back, which is the newest of its file so far. */
gkv_status image_add_row(image *im, row_set set, uint64_t id, const void *values, fault *err);

/* Leaves out the keys that were half made or half deleted when the lanes of `writers` wrote their
 * files. Fails if an image lacks some of its values. */
gkv_status cut_check(cut *c, const seat *writers, fault *err);

typedef enum errand_kind {
    ERRAND_WRITE,   /* `cut`, for good */
    ERRAND_WAIT,    /* nothing, but after the errands before it */
    ERRAND_READ,    /* the seat's share of a generation, into `cut` */
    ERRAND_VERIFY,  /* all of the server's share */
    ERRAND_CATALOG, /* `data` gets a holding for each generation */
    ERRAND_PRUNE,   /* confirms the generations in `data`, and removes others up to `generation` */
} errand_kind;

typedef struct errand {
    list link; /* for the archive */
    errand_kind kind;
    char job[GKV_MAX_JOB_BYTES + 1];
    seat seat;
    generation generation;
    cut *cut;
    writer data;
    fault error;

    /* The shard's. */
    struct job *owner;
    list in_job;
    struct peer *asker;
    frame asked;
} errand;

/* Runs a shard's errands in order, and hands each back to shard_errand_done() in a later event. */
typedef struct archive {
    void (*send)(void *arg, errand *e);
    void *arg;
} archive;

void shard_use_archive(shard *s, archive a);
void shard_errand_done(errand *e, uint64_t now_us);

/* For a daemon that stops: gives `write` a cut of each named job. */
gkv_status shard_save(shard *s, gkv_status (*write)(void *arg, errand *e), void *arg, fault *err);

/* For one that starts: these make a job known, as one that has checkpoints, and with the cut that
 * it saved. The caller still frees the cut. */
gkv_status shard_recall(shard *s, const char *job_name, seat at, fault *err);
gkv_status shard_revive(shard *s, const char *job_name, cut *saved, fault *err);

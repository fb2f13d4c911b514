/* Frames of rows, checked and held until their operation is whole. */
#pragma once

#include "shard/part.h"

typedef struct row_frame {
    struct row_frame *next;
    const uint64_t *ids;
    size_t count;
    slice payload, values;
    account *payer;
    uint64_t reserved_bytes;
} row_frame;

typedef struct row_frames {
    row_frame *first, *last;
    size_t count; /* of rows */
} row_frames;

gkv_status row_frames_add(row_frames *all, const part *p, message *m, fault *err);
void row_frames_drop(row_frames *all);

/* How far the work on them has got. */
typedef struct row_progress {
    const row_frame *frame; /* NULL at the end */
    size_t in_frame;
    uint64_t done;
    row_counts more; /* that a write adds */
    bool writing;    /* it has been given room for that, and is not finished */
    bool fetching;   /* the disk is getting the next */
} row_progress;

/* Steps over some rows of one frame, and says how many. */
size_t row_progress_take(row_progress *at, size_t most);

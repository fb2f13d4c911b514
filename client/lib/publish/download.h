/* Bringing a follower's pages up to an edition that it has pinned. */
#pragma once

#include "client/lib/publish/aside.h"
#include "client/lib/publish/manifest.h"
#include "client/lib/publish/page_cache.h"

/* Starts zeroed. What a failed download has got stays in the copy, and serves the next. */
typedef struct download {
    page_cache copy;
    delta_coder *coder;
    writer pages; /* an array: those that are wanted and not yet up to date */
    uint64_t done_bytes, all_bytes;
    void (*progress)(void *arg, uint64_t done_bytes, uint64_t all_bytes);
    void *progress_arg;
} download;

/* Begins a new edition. */
gkv_status download_manifest(download *d, const aside *from, const edition_info *info,
                             manifest *out, fault *err);

/* Wants a box's pages from `first` to before `end`. */
gkv_status download_want(download *d, const tensor_box *box, uint64_t first, uint64_t end,
                         fault *err);

/* Gets what is wanted, and gives up all else. */
gkv_status download_pages(download *d, const aside *from, uint64_t serial, fault *err);

void download_fini(download *d);

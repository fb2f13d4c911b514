/* A publisher's pages: what has changed in them since its last version, and sending that. */
#pragma once

#include "client/lib/publish/aside.h"
#include "client/lib/publish/manifest.h"
#include "client/lib/publish/page_cache.h"

/* Starts zeroed, and serves one version after another. */
typedef struct upload {
    page_cache copy;
    delta_coder *coder;
    bool copies;
    writer pages; /* an array */
    writer deltas;
} upload;

/* Without `copies` the values are borrowed, and the copy that there was is given up. */
void upload_begin(upload *u, bool copies);

/* Adds the pages of a run, which are numbered from `*first` on. It does no more than it must while
 * it has the values. */
gkv_status upload_add(upload *u, const page_run *run, const void *values, size_t *first,
                      fault *err);

/* Must follow, even after a failure. */
void upload_digest(upload *u);

uint64_t upload_page_digest(const upload *u, size_t index);

gkv_status upload_send(upload *u, const aside *to, uint64_t serial, fault *err);

void upload_fini(upload *u);

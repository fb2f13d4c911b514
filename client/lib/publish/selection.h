/* What a follower wants of one version: which tensors, which slice of each, and so which pages. */
#pragma once

#include "client/lib/publish/download.h"

/* Its wishes, for every version. Starts zeroed. */
typedef struct wishes {
    gkv_slice *slices;
    size_t count;
    map by_name;
    bool only_listed;
} wishes;

gkv_status wishes_init(wishes *w, const gkv_slice *slices, size_t count, uint32_t flags,
                       fault *err);
void wishes_fini(wishes *w); /* also after a failure */

/* Starts zeroed, and then gets its manifest. */
typedef struct selection {
    manifest manifest;
    struct chosen *chosen;
    const gkv_fetched_tensor **tensors;
    size_t count;
} selection;

gkv_status selection_make(selection *s, const wishes *w, fault *err);
gkv_status selection_want_pages(const selection *s, download *d, fault *err);

/* Puts a tensor together from pages that have been downloaded. */
void selection_copy(const selection *s, size_t index, const page_cache *from, void *out);

void selection_fini(selection *s);

/* The manifest of a version says which tensors its pages make. It is itself kept as pages.
 * docs/dev/protocol.md has its layout. */
#pragma once

#include "base/map.h"
#include "wire/pages.h"

#define MOST_MANIFEST_BYTES GIB

/* A run of bytes that is cut into pages. */
typedef struct page_run {
    uint64_t id;
    uint64_t bytes;
    uint32_t width;
} page_run;

static inline uint64_t run_pages(const page_run *run)
{
    return ceil_div(run->bytes, FULL_PAGE_BYTES);
}

uint64_t run_page_id(const page_run *run, uint64_t index);
page_shape run_page_shape(const page_run *run, uint64_t index);

page_run manifest_run(uint64_t bytes);

/* A box of a tensor. Those that are tied have the same run. */
typedef struct tensor_box {
    gkv_named_tensor of; /* with a start and an extent */
    page_run run;
    const uint64_t *digests;
} tensor_box;

/* Checks a caller's tensor. Its run's id stands for its name, dtype and box. */
gkv_status box_describe(tensor_box *box, const gkv_named_tensor *tensor, fault *err);

/* Up to the digests of its pages, which the caller appends. */
void put_box(writer *w, const tensor_box *box);
void put_manifest_end(writer *w, const void *note, size_t note_bytes); /* after the last box */

typedef struct manifest_tensor {
    const tensor_box *boxes;
    size_t box_count;
} manifest_tensor;

/* Starts zeroed, or with the bytes, into which all else points. */
typedef struct manifest {
    writer bytes;
    tensor_box *boxes;
    manifest_tensor *tensors; /* in the order of their first boxes */
    size_t box_count, tensor_count;
    uint64_t tensor_bytes; /* with tied ones counted once */
    const uint8_t *note;
    size_t note_bytes;
} manifest;

/* Fails unless the boxes cover each tensor once. */
gkv_status manifest_parse(manifest *m, fault *err);
void manifest_fini(manifest *m);

uint64_t count_elements(const uint64_t *extent, uint32_t ndim);

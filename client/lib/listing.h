/* The lists that calls return. A list owns all that its items point to. */
#pragma once

#include "base/fault.h"

typedef enum list_kind {
    LIST_OF_TENSORS,
    LIST_OF_KEYS,
    LIST_OF_JOBS,
    LIST_OF_CHECKPOINTS,
    LIST_OF_PUBLICATIONS,
    LIST_OF_NOTHING, /* it only owns memory */
} list_kind;

struct gkv_list {
    list_kind kind;
    void **items;
    size_t count, capacity;
    struct block *blocks;
    bool failed; /* memory ran out at some point */
};

/* Checks where a caller wants its list, and leaves NULL there. */
gkv_status listing_expect(gkv_list **out, fault *err);

gkv_list *listing_new(list_kind kind);

/* Zeroed memory that lasts as long as the list. These return NULL when memory has run out. */
void *listing_alloc(gkv_list *l, size_t bytes);
void *listing_copy(gkv_list *l, const void *data, size_t bytes);
void *listing_add(gkv_list *l, size_t item_bytes);

const char *listing_text(gkv_list *l, const char *text); /* "" when memory has run out */

/* For items whose first member is their name. */
void listing_sort(gkv_list *l);

/* Gives the list to the caller if all went well, and otherwise frees it. `l` may be NULL. */
gkv_status listing_finish(gkv_list *l, gkv_status status, gkv_list **out, fault *err);

#include "client/lib/listing.h"

#include <stdlib.h>
#include <string.h>

typedef struct block {
    struct block *next;
    max_align_t data[];
} block;

gkv_status listing_expect(gkv_list **out, fault *err)
{
    if (!out)
        return fault_set(err, GKV_E_INVALID, "there is nowhere to put the list");
    *out = NULL;
    return GKV_OK;
}

gkv_list *listing_new(list_kind kind)
{
    gkv_list *l = calloc(1, sizeof *l);
    if (l)
        l->kind = kind;
    return l;
}

void *listing_alloc(gkv_list *l, size_t bytes)
{
    block *b = calloc(1, sizeof *b + bytes);
    l->failed |= !b;
    if (!b)
        return NULL;
    b->next = l->blocks;
    l->blocks = b;
    return b->data;
}

void *listing_copy(gkv_list *l, const void *data, size_t bytes)
{
    void *copy = listing_alloc(l, bytes);
    return copy && bytes ? memcpy(copy, data, bytes) : copy;
}

const char *listing_text(gkv_list *l, const char *text)
{
    const char *copy = listing_copy(l, text, strlen(text) + 1);
    return copy ? copy : "";
}

void *listing_add(gkv_list *l, size_t item_bytes)
{
    if (l->count == l->capacity) {
        size_t capacity = 2 * l->capacity + 16;
        void **items = realloc(l->items, capacity * sizeof *items);
        l->failed |= !items;
        if (!items)
            return NULL;
        l->items = items;
        l->capacity = capacity;
    }
    void *item = listing_alloc(l, item_bytes);
    if (item)
        l->items[l->count++] = item;
    return item;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(**(const char **const *)a, **(const char **const *)b);
}

void listing_sort(gkv_list *l)
{
    if (l->count > 1)
        qsort(l->items, l->count, sizeof *l->items, by_name);
}

gkv_status listing_finish(gkv_list *l, gkv_status status, gkv_list **out, fault *err)
{
    if (status == GKV_OK && (!l || l->failed))
        status = fault_no_memory(err);
    if (status == GKV_OK)
        *out = l;
    else
        gkv_list_free(l);
    return status;
}

size_t gkv_list_count(const gkv_list *list)
{
    return list ? list->count : 0;
}

void gkv_list_free(gkv_list *list)
{
    if (!list)
        return;
    for (block *b = list->blocks, *next; b; b = next) {
        next = b->next;
        free(b);
    }
    free(list->items);
    free(list);
}

static const void *item_of(const gkv_list *l, list_kind kind, size_t index)
{
    return l && l->kind == kind && index < l->count ? l->items[index] : NULL;
}

const gkv_tensor *gkv_list_tensor(const gkv_list *list, size_t index)
{
    return item_of(list, LIST_OF_TENSORS, index);
}

const gkv_key_info *gkv_list_key(const gkv_list *list, size_t index)
{
    return item_of(list, LIST_OF_KEYS, index);
}

const gkv_job_info *gkv_list_job(const gkv_list *list, size_t index)
{
    return item_of(list, LIST_OF_JOBS, index);
}

const gkv_checkpoint_info *gkv_list_checkpoint(const gkv_list *list, size_t index)
{
    return item_of(list, LIST_OF_CHECKPOINTS, index);
}

const gkv_publication_info *gkv_list_publication(const gkv_list *list, size_t index)
{
    return item_of(list, LIST_OF_PUBLICATIONS, index);
}

/* Moves pages between a connection and their shards: in batches, several calls at a time, and again
 * for those that an answer leaves open. */
#pragma once

#include "client/lib/calls.h"
#include "wire/pages.h"

/* The first member of whatever stands for a page on its way. */
typedef struct parcel {
    uint64_t id;
    uint32_t page_bytes;
    uint32_t sent_bytes; /* that it adds to a call */
    bool alone;          /* it needs a call of its own */
    bool done;
} parcel;

typedef struct conveyor {
    gkv *kv;
    frame header;
    void *arg;
    void (*put)(void *arg, const parcel *p, frame *f, writer *body);

    /* Reads a page's part of the reply, and marks it as done or leaves it to be sent again. */
    gkv_status (*take)(void *arg, parcel *p, reader *reply, fault *err);
} conveyor;

/* `items` has `count` structs of `item_bytes`. After a failure, calls may still be under way. */
gkv_status conveyor_run(const conveyor *c, void *items, size_t count, size_t item_bytes,
                        fault *err);

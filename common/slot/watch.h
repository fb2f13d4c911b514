/* What can be seen of a slot from outside its shard. */
#pragma once

#include <stdint.h>

struct change;
struct slot;

/* Sees each change that has been checked and has its memory, just before it is made. */
typedef struct slot_tap {
    void (*see)(void *arg, const struct slot *s, const struct change *c);
    void *arg;
} slot_tap;

/* Of the keys that clients can list. */
typedef struct slot_totals {
    uint64_t keys; /* those at home here */
    uint64_t value_bytes;
    uint64_t table_rows, evicted_rows;
    uint64_t unfinished; /* parts that an observer has left half written */
} slot_totals;

/* Which node holds each slot of a job.
 *
 * A slot is one position of the placement, and is fixed when the job is made. A node is a daemon in
 * the list of servers, or in allreduce mode a rank. Every job's map is the identity. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define NO_NODE UINT32_MAX

typedef struct slot_holders {
    uint32_t node, backup;
} slot_holders;

typedef struct slot_map {
    uint64_t epoch; /* grows with each change */
    uint32_t count;
    slot_holders *slots;
} slot_map;

/* Gives each of `nodes` the slot of its own number. False when out of memory. */
bool slot_map_init(slot_map *m, uint32_t nodes);
void slot_map_fini(slot_map *m);

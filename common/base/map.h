/* The hash table: 64-bit hashes to pointers. A zeroed map is empty. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct map_cell {
    uint64_t key;
    void *value; /* NULL when the cell is free */
} map_cell;

typedef struct map {
    map_cell *cells;
    size_t capacity, count;
} map;

void map_fini(map *m);
void *map_get(const map *m, uint64_t key);

/* For a group of keys that are about to be looked up; and gives the values that there are, with
 * their number. */
void map_prefetch(const map *m, const uint64_t *keys, size_t count);
size_t map_get_group(const map *m, const uint64_t *keys, size_t count, void **values);

/* Adds a key that is not there. False when out of memory. */
bool map_put(map *m, uint64_t key, void *value);
void map_remove(map *m, uint64_t key);

/* The most that an entry takes. */
#define MAP_ENTRY_BYTES (4 * sizeof(map_cell))

/* In no order. The body must not change the map. */
#define MAP_EACH(type, item, m)                                                                    \
    for (size_t item##_at = 0; item##_at < (m)->capacity; item##_at++)                             \
        for (type *item = (m)->cells[item##_at].value; (item); (item) = NULL)

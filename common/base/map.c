/* Open addressing with linear probing. Removal shifts entries back, so there are no tombstones. */
#include "base/map.h"

#include <stdlib.h>

/* A shard's keys agree in the bits that placed them, so mix before choosing a cell. */
static size_t home_cell(const map *m, uint64_t key)
{
    return (size_t)((key * 0x9e3779b97f4a7c15U) >> 32) & (m->capacity - 1);
}

static map_cell *find(const map *m, uint64_t key)
{
    size_t i = home_cell(m, key);
    while (m->cells[i].value && m->cells[i].key != key)
        i = (i + 1) & (m->capacity - 1);
    return &m->cells[i];
}

static bool grow(map *m)
{
    map bigger = {.capacity = m->capacity ? 2 * m->capacity : 16, .count = m->count};
    bigger.cells = calloc(bigger.capacity, sizeof *bigger.cells);
    if (!bigger.cells)
        return false;
    for (size_t i = 0; i < m->capacity; i++)
        if (m->cells[i].value)
            *find(&bigger, m->cells[i].key) = m->cells[i];
    free(m->cells);
    *m = bigger;
    return true;
}

void map_fini(map *m)
{
    free(m->cells);
    *m = (map){0};
}

void *map_get(const map *m, uint64_t key)
{
    return m->count ? find(m, key)->value : NULL;
}

void map_prefetch(const map *m, const uint64_t *keys, size_t count)
{
    for (size_t i = 0; m->count && i < count; i++)
        __builtin_prefetch(&m->cells[home_cell(m, keys[i])]);
}

size_t map_get_group(const map *m, const uint64_t *keys, size_t count, void **values)
{
    size_t found = 0;
    map_prefetch(m, keys, count);
    for (size_t i = 0; i < count; i++)
        if ((values[found] = map_get(m, keys[i])))
            found++;
    return found;
}

bool map_put(map *m, uint64_t key, void *value)
{
    if (2 * m->count >= m->capacity && !grow(m))
        return false;
    *find(m, key) = (map_cell){key, value};
    m->count++;
    return true;
}

void map_remove(map *m, uint64_t key)
{
    if (!map_get(m, key))
        return;
    size_t mask = m->capacity - 1, hole = (size_t)(find(m, key) - m->cells);
    for (size_t i = (hole + 1) & mask; m->cells[i].value; i = (i + 1) & mask) {
        size_t displacement = (i - home_cell(m, m->cells[i].key)) & mask;
        if (displacement >= ((i - hole) & mask)) {
            m->cells[hole] = m->cells[i];
            hole = i;
        }
    }
    m->cells[hole].value = NULL;
    m->count--;
}

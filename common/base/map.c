/* Open addressing with linear probing. Removal shifts entries back, so there are no tombstones. */
#include "base/map.h"

#include <stdlib.h>

/* A shard's keys agree in the bits that placed them, so mix before choosing a slot. */
static size_t home_slot(const map *m, uint64_t key)
{
    return (size_t)((key * 0x9e3779b97f4a7c15U) >> 32) & (m->capacity - 1);
}

static map_slot *find(const map *m, uint64_t key)
{
    size_t i = home_slot(m, key);
    while (m->slots[i].value && m->slots[i].key != key)
        i = (i + 1) & (m->capacity - 1);
    return &m->slots[i];
}

static bool grow(map *m)
{
    map bigger = {.capacity = m->capacity ? 2 * m->capacity : 16, .count = m->count};
    bigger.slots = calloc(bigger.capacity, sizeof *bigger.slots);
    if (!bigger.slots)
        return false;
    for (size_t i = 0; i < m->capacity; i++)
        if (m->slots[i].value)
            *find(&bigger, m->slots[i].key) = m->slots[i];
    free(m->slots);
    *m = bigger;
    return true;
}

void map_fini(map *m)
{
    free(m->slots);
    *m = (map){0};
}

void *map_get(const map *m, uint64_t key)
{
    return m->count ? find(m, key)->value : NULL;
}

bool map_put(map *m, uint64_t key, void *value)
{
    if (2 * m->count >= m->capacity && !grow(m))
        return false;
    *find(m, key) = (map_slot){key, value};
    m->count++;
    return true;
}

void map_remove(map *m, uint64_t key)
{
    if (!map_get(m, key))
        return;
    size_t mask = m->capacity - 1, hole = (size_t)(find(m, key) - m->slots);
    for (size_t i = (hole + 1) & mask; m->slots[i].value; i = (i + 1) & mask) {
        size_t displacement = (i - home_slot(m, m->slots[i].key)) & mask;
        if (displacement >= ((i - hole) & mask)) {
            m->slots[hole] = m->slots[i];
            hole = i;
        }
    }
    m->slots[hole].value = NULL;
    m->count--;
}

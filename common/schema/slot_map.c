#include "schema/slot_map.h"

#include <stdlib.h>

bool slot_map_init(slot_map *m, uint32_t nodes)
{
    *m = (slot_map){.count = nodes, .slots = calloc(nodes, sizeof *m->slots)};
    for (uint32_t i = 0; m->slots && i < nodes; i++)
        m->slots[i] = (slot_holders){i, NO_NODE};
    return m->slots != NULL;
}

void slot_map_fini(slot_map *m)
{
    free(m->slots);
}

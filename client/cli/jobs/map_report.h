/* A job's map, for `servers` and `status`. */
#pragma once

#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"

json_t *map_to_json(const gkv_map *map);

/* "replicas=2, 8 slots on 2 servers: redundant, settled", and a line for each thing that is wrong.
 */
void map_print_summary(const gkv_map *map, FILE *out, int indent);

void map_print_servers(const gkv_map *map, FILE *out, int indent);

/* Beyond `most`, only some are shown, and first those that are not in order. */
void map_print_slots(const gkv_map *map, FILE *out, int indent, size_t most);

bool slot_is_ok(const gkv_slot_info *slot);

#include "client/cli/jobs/map_report.h"

#include "client/cli/output/table.h"
#include "client/cli/support/must.h"

#include <string.h>

bool slot_is_ok(const gkv_slot_info *slot)
{
    return strcmp(slot->state, "ok") == 0;
}

static json_t *server_to_json(const gkv_server_info *server)
{
    return must(json_pack("{s:o, s:b, s:b, s:b, s:o}", "address", json_of_text(server->address),
                          "leaving", server->leaving, "answers", server->answers, "reaches_etcd",
                          server->reaches_etcd, "problem", json_of_text_or_null(server->problem)));
}

static json_t *slot_to_json(const gkv_slot_info *slot)
{
    return must(json_pack("{s:o, s:o, s:o, s:o, s:s}", "primary", json_of_text(slot->primary),
                          "backup", json_of_text_or_null(slot->backup), "wanted_primary",
                          json_of_text(slot->wanted_primary), "wanted_backup",
                          json_of_text_or_null(slot->wanted_backup), "state", slot->state));
}

json_t *map_to_json(const gkv_map *map)
{
    json_t *servers = must(json_array()), *slots = must(json_array());
    for (size_t i = 0; i < map->server_count; i++)
        json_array_append_new(servers, server_to_json(map->servers[i]));
    for (size_t i = 0; i < map->slot_count; i++)
        json_array_append_new(slots, slot_to_json(map->slots[i]));
    return must(json_pack("{s:o, s:i, s:b, s:b, s:b, s:o, s:o}", "job", json_of_text(map->job),
                          "replicas", map->replicas, "redundant", map->redundant, "settled",
                          map->settled, "etcd_reached", map->etcd_reached, "servers", servers,
                          "slots", slots));
}

void map_print_summary(const gkv_map *map, FILE *out, int indent)
{
    size_t bare = 0;
    for (size_t i = 0; i < map->slot_count; i++)
        bare += !*map->slots[i]->backup;
    say(out, TONE_PLAIN, "%*sreplicas=%d, %s on %s: %s%s", indent, "", map->replicas,
        spell_count(map->slot_count, "slot").text, spell_count(map->server_count, "server").text,
        map->redundant ? "redundant, " : "", map->settled ? "settled" : "not settled");
    if (map->replicas > 1 && !map->redundant)
        say(out, TONE_BAD, "%*snot redundant: no backup for %s", indent, "",
            spell_count(bare, "slot").text);
    if (!map->etcd_reached)
        say(out, TONE_BAD, "%*setcd is not reached: failover cannot happen, and no slot can move",
            indent, "");
    for (size_t i = 0; i < map->server_count; i++)
        if (*map->servers[i]->problem)
            say(out, TONE_WARNING, "%*sserver %s: %s", indent, "", map->servers[i]->address,
                map->servers[i]->problem);
}

void map_print_servers(const gkv_map *map, FILE *out, int indent)
{
    static const char *const headings[] = {"SERVER",   "STATE", ">PRIMARIES",
                                           ">BACKUPS", "ETCD",  NULL};
    table t = table_start(headings);
    for (size_t i = 0; i < map->server_count; i++) {
        const gkv_server_info *server = map->servers[i];
        size_t primaries = 0, backups = 0;
        for (size_t slot = 0; slot < map->slot_count; slot++) {
            primaries += strcmp(map->slots[slot]->primary, server->address) == 0;
            backups += strcmp(map->slots[slot]->backup, server->address) == 0;
        }
        table_add(&t, "%s", server->address);
        table_add(&t, "%s%s", server->answers ? "up" : "down", server->leaving ? ", leaving" : "");
        table_tone(&t, server->answers ? TONE_GOOD : TONE_BAD);
        table_add(&t, "%zu", primaries);
        table_add(&t, "%zu", backups);
        table_add(&t, "%s",
                  !server->answers       ? "-"
                  : server->reaches_etcd ? "reached"
                                         : "not reached");
    }
    table_finish(&t, out, indent);
}

static void add_slot(table *t, size_t index, const gkv_slot_info *slot)
{
    table_add(t, "%zu", index);
    table_add(t, "%s", slot->primary);
    table_add(t, "%s", *slot->backup ? slot->backup : "-");
    table_add(t, "%s", slot->state);
    table_tone(t, slot_is_ok(slot) ? TONE_PLAIN : TONE_WARNING);
    if (slot_is_ok(slot))
        table_add(t, "%s", "");
    else
        table_add(t, "wanted on %s%s%s", slot->wanted_primary, *slot->wanted_backup ? " and " : "",
                  slot->wanted_backup);
}

void map_print_slots(const gkv_map *map, FILE *out, int indent, size_t most)
{
    static const char *const headings[] = {">SLOT", "PRIMARY", "BACKUP", "STATE", "", NULL};
    size_t notable = 0;
    for (size_t i = 0; i < map->slot_count; i++)
        notable += !slot_is_ok(map->slots[i]);
    row_limit limit = row_limit_start(most, notable);

    table t = table_start(headings);
    for (size_t i = 0; i < map->slot_count; i++)
        if (row_limit_admits(&limit, !slot_is_ok(map->slots[i])))
            add_slot(&t, i, map->slots[i]);
    table_finish(&t, out, indent);
    say_left_out(out, indent, map->slot_count, most, "more slot");
}

/* The map of a job whose slots can move: which server has each, and which has its backup.
 *
 * A slot is one position of the placement, and is fixed when the job is made. A job without a map
 * has one slot on each server of its list. */
#pragma once

#include "base/bytes.h"
#include "base/fault.h"

#define MOST_MAP_SERVERS 64
#define MOST_MAP_SLOTS 256
#define SERVER_NAME_BYTES 264
#define MOST_SERVER_NAMES_BYTES 2048 /* of all of a map's, so that it fits into a greeting */
#define NO_SERVER UINT8_MAX

/* For what is fixed when a job is made. */
#define REMAKE_ADVICE                                                                              \
    "dump it (--checkpoint latest keeps the workers' state), drop it, and load it with "

/* A *copy* is one server's instance of a slot: what it has in memory, and its files. */
typedef struct slot_holder {
    uint8_t server;
    uint64_t copy;
} slot_holder;

/* A backup that cannot take over stays in the map until there is another, and so its files stay. */
typedef enum backup_state {
    BACKUP_LIVE,
    BACKUP_FILED,    /* only its files are left, which are as new as the primary's */
    BACKUP_OUTDATED, /* the primary has gone on without it */
} backup_state;

typedef struct map_slot {
    slot_holder primary, backup;
    backup_state backup_state;
    bool has_files; /* the primary has made its directory, and may not start without it */
    uint8_t wanted_primary, wanted_backup;
} map_slot;

typedef struct map_server {
    char name[SERVER_NAME_BYTES]; /* the address by which the others reach it */
    bool leaving;
} map_server;

typedef struct slot_map {
    uint64_t birth; /* tells the job from an earlier one of its name */
    uint64_t epoch; /* grows with each change */
    bool dropped;
    uint8_t replicas;
    uint8_t first_servers; /* how many it was made on */
    uint32_t server_count, slot_count;
    map_server servers[MOST_MAP_SERVERS];
    map_slot slots[MOST_MAP_SLOTS];
} slot_map;

uint8_t slot_map_find(const slot_map *m, const char *server); /* NO_SERVER if it is not there */

/* Gives a map that has only its birth, replicas and servers so many slots. */
gkv_status slot_map_deal(slot_map *m, uint32_t slots, fault *err);

/* These change where slots are wanted, as little as balance allows. Their holders then move them.
 */
gkv_status slot_map_add(slot_map *m, const char *server, fault *err);
gkv_status slot_map_remove(slot_map *m, const char *server, fault *err);

/* For a server that is leaving and gone for good: others take its places, with no data if need be.
 */
void slot_map_write_off(slot_map *m, const char *server);

/* Forgets the servers that are leaving and hold nothing. */
void slot_map_tidy(slot_map *m);

static inline bool slot_has_backup(const map_slot *s)
{
    return s->backup.server != NO_SERVER && s->backup_state == BACKUP_LIVE;
}

static inline bool slot_is_in_place(const map_slot *s)
{
    return s->primary.server == s->wanted_primary && s->backup.server == s->wanted_backup &&
           s->backup_state == BACKUP_LIVE;
}

/* Clients are not told the ids of copies. */
void put_slot_map(writer *w, const slot_map *m, bool with_copies);
gkv_status get_slot_map(reader *r, slot_map *m, fault *err);

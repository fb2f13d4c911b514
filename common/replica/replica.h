/* One copy of a slot, as a primary or a backup. Pure, like the shard inside it.
 *
 * A shard does the same whenever it gets the same events. So a primary sends its backup a *seed*,
 * which is its whole shard at one instant, and from then on a *log* of events. The backup holds the
 * rounds, the roster and the answers that are under way, and can go on from any of them. It checks
 * each answer against the primary's, and if one differs it is broken and never takes over.
 *
 * Who may be primary is not decided here. A copy says how it stands, and is told what the map says.
 */
#pragma once

#include "shard/disk.h"
#include "shard/shard.h"

typedef struct replica replica;

typedef enum copy_role {
    ROLE_FOLLOWING, /* a backup, or on its way to being one */
    ROLE_ORPHANED,  /* a whole backup whose link has ended, and which never acknowledges again */
    ROLE_PRIMARY,
    ROLE_BROKEN,
} copy_role;

/* Of a primary. */
typedef enum backing {
    BACKING_NONE,
    BACKING_SEEDING,
    BACKING_WHOLE, /* the backup has all that has been answered, and the map may name it */
    BACKING_LOST,  /* nothing is answered until the map is known not to name it */
} backing;

typedef struct replica_standing {
    copy_role role;
    backing backing;
    uint64_t sent_bytes; /* to the backup */
    fault trouble;       /* that ended the link, or broke the copy */
} replica_standing;

typedef struct replica_config {
    shard_config shard; /* with `only_job`, and without a budget, a mirror or a log */
    const logger *log;
    budget *budget;
    disk disk;               /* its requests come back through replica_disk_done() */
    void (*stir)(void *arg); /* its standing has changed, or replica_work() has work */
    void *arg;

    /* A backup is given up when its disk has done nothing for so long, and then has kept the
     * primary waiting for as long again. */
    uint64_t disk_patience_us;
} replica_config;

/* An empty backup, or an empty primary. NULL when out of memory. */
replica *replica_new(const replica_config *config, bool is_primary, uint64_t clock_origin_us);

/* It ends in three steps. The first fails its runs, and if it `keeps` the slot also tells their
 * ranks. The second comes when its connections have ended, and the third when its disk has nothing
 * of it. */
void replica_stop(replica *r, const fault *why, bool keeps);
void replica_empty(replica *r, const fault *why);
void replica_free(replica *r);

shard *replica_shard(replica *r); /* to load it before it serves, to read it, or to save it */
const replica_standing *replica_get_standing(const replica *r);

/* ---- A primary ---- */

/* Begins the session of a client's errand, or makes it ready to be resumed. GKV_E_BUSY if the
 * client is to try again. The second then gives its end of the connection. */
gkv_status replica_admit(replica *r, const visitor *client, uint64_t now_us, fault *err);
endpoint replica_connect(replica *r, uint64_t session_id, void (*wake)(void *arg), void *wake_arg);

/* Gives its end of a connection to an empty backup, which it begins to seed. It must have none. */
endpoint replica_recruit(replica *r, void (*wake)(void *arg), void *wake_arg);

/* Has the link end so that the backup does not take over. If it just ends, that does. */
void replica_dismiss_backup(replica *r);

void replica_go_alone(replica *r); /* after BACKING_LOST */

/* ---- A backup ---- */

endpoint replica_follow(replica *r, void (*wake)(void *arg), void *wake_arg);
void replica_promote(replica *r, uint64_t now_us); /* an orphan */

/* ---- Either, as for a shard ---- */

void replica_tick(replica *r, uint64_t now_us);
void replica_forgive(replica *r, uint64_t pause_us, uint64_t now_us);
bool replica_work(replica *r, uint64_t now_us);
void replica_disk_done(replica *r, disk_request *e, uint64_t now_us);

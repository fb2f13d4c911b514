/* A copy of a slot in a daemon: a thread that runs a replica, with its connections and directory.
 * Other threads give it orders, and read its report. */
#pragma once

#include "net/acceptor.h"
#include "replica/replica.h"
#include "server/notify.h"

typedef struct copy copy;

typedef struct copy_config {
    char job[GKV_MAX_JOB_BYTES + 1];
    uint64_t birth, id;
    uint32_t slot;
    bool is_primary;       /* it then begins with what its directory has */
    const char *directory; /* NULL for none */
    budget *budget;
    uint64_t peer_timeout_us;
    const logger *log;
    const notifier *notifier;
    void (*changed)(void *arg); /* its report has; from its own thread */
    void *arg;
} copy_config;

typedef struct copy_report {
    replica_standing standing;
    uint64_t backup_id; /* of the last that it was given */
    bool has_ended;     /* it only waits to be freed */
    fault failure;      /* to save the slot */
    bool has_files;     /* it has made its directory */
} copy_report;

gkv_status copy_start(copy **out, const copy_config *config, fault *err);

/* Waits for it to end, as it has been ordered to. Fails if it could not save the slot. */
gkv_status copy_free(copy *c, fault *err);

copy_report copy_get_report(copy *c);

/* Each takes the stream over. The first has it welcome and serve a client, and the second a
 * primary. */
void copy_serve(copy *c, arrival *client, const welcome *answer);
void copy_follow(copy *c, arrival *primary, const welcome *answer);
void copy_recruit(copy *c, stream backup, uint64_t backup_id);

/* An order that no longer fits when it comes to it is ignored. */
typedef enum copy_order {
    ORDER_DISMISS, /* these three are about the backup of that id */
    ORDER_YIELD,
    ORDER_GO_ALONE,
    ORDER_PROMOTE,
    ORDER_DISCARD, /* it ends */
    ORDER_SAVE,    /* it ends, and if it may be the primary leaves the slot in its directory */
    COPY_ORDER_COUNT,
} copy_order;

void copy_command(copy *c, copy_order order, uint64_t backup_id);

/* Runs `visit` on a primary's thread, and waits for it. False if it does not get to that within a
 * second. */
bool copy_visit(copy *c, void (*visit)(void *arg, const shard *s), void *arg);

/* The inside of a connection: its event loop, and the worker and shard on it. */
#pragma once

#include "client/lib/control/gate.h"
#include "client/lib/control/reconnect.h"
#include "client/lib/driver.h"
#include "client/lib/errors.h"
#include "client/lib/settings.h"
#include "client/lib/trace.h"
#include "host/host.h"
#include "net/acceptor.h"
#include "net/conn.h"
#include "net/local_link.h"
#include "wire/generation.h"
#include "worker/worker.h"

/* What became of a link. */
typedef struct link_note {
    link_role role;
    uint64_t machine;
    const char *label, *transport;
    char why[128]; /* that is not a faster one; or "" */
} link_note;

/* Whether it stands for a server or another rank, in what users are told. */
static inline bool link_is_shown(const link_note *n)
{
    return n->transport && n->role != TO_NEXT_LANE;
}

struct gkv {
    /* Fixed once it is open, but for an observer's reconnection. */
    settings settings;
    gkv_hooks hooks;
    logger log;
    pid_t pid;
    bool *unforked; /* on a page that a fork() wipes, which is quicker to ask; or NULL */
    hello greeting;
    tls_context *security;
    struct roaming *roaming; /* NULL unless its job has a map */
    uint64_t servers_id;     /* the same for all who have the same servers, by whatever names */
    bool in_cluster;         /* its servers may have jobs with maps */
    uint64_t machine;
    link_note *links;                       /* by link */
    int group[MAX_GROUP_RANKS], group_size; /* the ranks that it sums with, itself too; or none */
    bool sums_first; /* stored keys are summed over all hosts before they go to the servers */
    bool resumed, joined_late;
    bool durable;           /* every shard can keep checkpoints */
    fault no_job;           /* why an observer cannot use keys, if it cannot */
    atomic_bool unreadable; /* its job's condition forbade reading, when it last asked */
    driver driver;
    reconnection reconnection;

    gkv *parent; /* of a branch, such as an aside */
    struct {
        pthread_mutex_t lock; /* guards the list */
        list all;
        _Atomic uint64_t bytes_in, bytes_out;
    } asides;

    /* For any thread. */
    _Atomic int rank, size;
    _Atomic uint64_t run;
    _Atomic bool newcomer;      /* a regroup has let it in, and it has yet to meet the others */
    _Atomic bool replacing;     /* between gkv_begin_replace() and gkv_end_replace() */
    _Atomic uint64_t job_birth; /* as an observer last saw it; 0 if it does not know */
    _Atomic bool failed;
    fault failure; /* set before `failed` */

    /* Under on_loss=continue, for newcomers: the state that was last checkpointed or restored. */
    writer state;
    bool has_state;

    /* For the thread that holds the loop. */
    struct event_base *base;
    struct event *ticker;
    uint64_t ticked_us;
    loop *loop; /* the host's, or this one: */
    loop own_loop;
    worker *worker;
    conn **conns; /* of the worker, by link; NULL for its own and for those that have ended */
    bool leaving; /* the connections end with no farewell */
    size_t unreported;
    list completed;
    tracer *tracer;
    gate gate;
    generation last_cut;       /* the last checkpoint that it began */
    bool writing;              /* a checkpoint, or pruning after it */
    gkv_request *cleanups[2];  /* on the rank that prunes: if it fails, and if it does not */
    bool had_residuals;        /* in the checkpoint that it restored */
    generation_range unusable; /* those that it had to pass over, which are not worth keeping */

    local_link to_own_relay;

    /* In allreduce and hybrid mode. */
    shard_host *own_shard;
    struct store *store;
    local_link to_own_shard;
    acceptor *acceptor;
};

static inline bool is_observer(const gkv *kv)
{
    return kv->settings.role == ROLE_OBSERVER;
}

/* In allreduce mode the slots are the ranks' own. */
static inline bool has_servers(const gkv *kv)
{
    return kv->settings.mode != MODE_ALLREDUCE;
}

/* Of the slots. In hybrid mode the ranks' shards come after them. */
static inline uint32_t shard_count(const gkv *kv)
{
    return layout_shards(worker_layout(kv->worker));
}

static inline uint32_t slot_count(const gkv *kv)
{
    return worker_layout(kv->worker)->servers;
}

seat seat_of(const gkv *kv, uint32_t index);

/* The name of the node that holds the slot of this position. A server may have several, so the
 * second, which is for messages, then also says which. */
address_text server_of(const gkv *kv, uint32_t server);
address_text name_holder(const gkv *kv, uint32_t server);

/* Gives a zeroed connection its settings, log, greeting and security: enough to run errands. */
gkv_status client_configure(gkv *kv, const char *options, fault *err);

/* Makes a zeroed connection an observer that is linked to the `servers`, or the slots, of `job`,
 * which may be NULL, in the way of `parent`. It does not enter the job. */
gkv_status client_branch(gkv *kv, gkv *parent, const char *servers, const char *job,
                         uint64_t patience_us, fault *err);

gkv_status client_start(gkv *kv, fault *err);
worker *client_new_worker(gkv *kv); /* NULL when out of memory */
void client_free(gkv *kv);
gkv_status client_check(const gkv *kv, fault *err);          /* that this process may use it */
gkv_status client_check_blocking(const gkv *kv, fault *err); /* and that this thread may wait */
gkv_status client_health(const gkv *kv, fault *err);
void client_fail(gkv *kv, const fault *why, uint32_t flags);
bool client_interrupted(const gkv *kv);
bool client_is_idle(gkv *kv); /* with the loop held: no request is under way */

/* For a thread of the library's own: its waits are interrupted by this flag, and not by the hook.
 */
void interrupt_this_thread_by(const atomic_bool *flag);

/* As driver_wait(), and asks the `interrupted` hook meanwhile. GKV_E_PENDING at the deadline. */
gkv_status client_wait(gkv *kv, bool (*done)(void *arg), void *arg, uint64_t deadline_us);

/* Runs the loop until `done`, which is called while holding it. GKV_E_PENDING at the deadline. */
gkv_status client_run_until(gkv *kv, bool (*done)(gkv *kv), uint64_t deadline_us, fault *err);

/* Fails only if it is interrupted. */
gkv_status client_pause(gkv *kv, uint64_t until_us, fault *err);

gkv_status await_rounds(gkv *kv, fault *err); /* that this rank has pushed to */

/* Fails unless the connection has a job whose keys can be used. */
gkv_status check_job(gkv *kv, fault *err);

/* The inside of a connection, which the library's files share. */
#pragma once

#include "client/lib/driver.h"
#include "client/lib/settings.h"
#include "client/lib/trace.h"
#include "host/host.h"
#include "net/acceptor.h"
#include "net/conn.h"
#include "net/local_link.h"
#include "wire/generation.h"
#include "worker/worker.h"

struct gkv {
    /* Fixed once it is open. */
    settings settings;
    gkv_hooks hooks;
    logger log;
    pid_t pid;
    hello greeting;
    tls_context *security;
    uint64_t *server_ids;
    bool resumed;
    bool durable; /* every shard can keep checkpoints */
    fault no_job; /* why an observer cannot use keys, if it cannot */
    driver driver;

    /* For any thread. */
    _Atomic int rank, size;
    _Atomic uint64_t run;
    _Atomic bool newcomer; /* a regroup has let it in, and it has yet to meet the others */
    _Atomic bool failed;
    fault failure; /* set before `failed` */

    /* For the thread that holds the loop. */
    struct event_base *base;
    struct event *ticker;
    loop *loop; /* the host's, or this one: */
    loop own_loop;
    worker *worker;
    conn **conns; /* of the worker, by shard; NULL for its own and for those that have ended */
    bool leaving; /* the connections end with no farewell */
    size_t unreported;
    list completed;
    tracer *tracer;
    bool writing;              /* a checkpoint, or pruning after it */
    gkv_request *cleanups[2];  /* on the rank that prunes: if it fails, and if it does not */
    bool had_residuals;        /* in the checkpoint that it restored */
    generation_range unusable; /* those that it had to pass over, which are not worth keeping */

    /* In allreduce mode. */
    shard_host *own_shard;
    struct store *store;
    local_link to_own_shard;
    acceptor *acceptor;
};

struct gkv_request {
    request core;
    gkv *kv;
    list link; /* in the driver's inbox, and later among the completed */
    _Atomic unsigned refs, state;
    void (*after)(gkv_request *r); /* the library's own callback, which comes first */
    gkv_callback callback;
    void *callback_arg;
};

static inline bool is_observer(const gkv *kv)
{
    return kv->settings.role == ROLE_OBSERVER;
}

/* errors.c */
fault *thread_fault(void); /* what gkv_error() reads */

/* For a public call that is made on behalf of another. */
static inline gkv_status relay(gkv_status status, fault *err)
{
    if (status != GKV_OK && err != thread_fault())
        *err = *thread_fault();
    return status;
}

/* client.c: the loop and what is on it. */
gkv_status client_start(gkv *kv, fault *err);
void client_free(gkv *kv);
gkv_status client_check(const gkv *kv, fault *err);          /* that this process may use it */
gkv_status client_check_blocking(const gkv *kv, fault *err); /* and that this thread may wait */
gkv_status client_health(const gkv *kv, fault *err);
void client_fail(gkv *kv, const fault *why, uint32_t flags);
bool client_interrupted(const gkv *kv);

/* Runs the loop until `done`, which is called while holding it. GKV_E_PENDING at the deadline. */
gkv_status client_run_until(gkv *kv, bool (*done)(gkv *kv), uint64_t deadline_us, fault *err);

gkv_status await_rounds(gkv *kv, fault *err);     /* that this rank has pushed to */
gkv_status await_checkpoint(gkv *kv, fault *err); /* that is being written */

/* links.c: connections to the shards, in their order. */
gkv_status connect_servers(gkv *kv, fault *err);
gkv_status connect_root(gkv *kv, address_text *own, fault *err);
gkv_status connect_ranks(gkv *kv, reader *addresses, fault *err);
void stop_accepting_when_full(gkv *kv);
bool hosts_live_run(gkv *kv);

/* membership.c */
gkv_status join_run(gkv *kv, fault *err);
gkv_status watch_job(gkv *kv, fault *err);
gkv_status leave_run(gkv *kv, fault *err);

/* gather.c: tells every rank how `leader` fared with what it did for all, and its `news`, of one
 * number or more. */
gkv_status share_verdict(gkv *kv, int leader, gkv_status status, uint64_t *news, size_t news_count,
                         fault *err);

/* Whether the run has outlived a rank that a task needed, so that the others can start it again. */
static inline bool needs_another_try(const gkv *kv, gkv_status status)
{
    return status == GKV_E_LOST && !kv->failed;
}

/* recovery.c: puts right what the last run left, on behalf of all ranks. `lost` is why the shards
 * do not have the same job, or NULL. Updates the count of keys. */
gkv_status recover(gkv *kv, job_state *found, const fault *lost, fault *err);
gkv_status mend_keys(gkv *kv, fault *err);
gkv_status view_checkpoint(gkv *kv, fault *err);

/* requests.c */
gkv_status request_new(gkv *kv, const gkv_op *ops, size_t count, size_t op_size, gkv_request **out,
                       fault *err);
gkv_status request_new_blank(gkv *kv, int kind, size_t count, gkv_request **out, fault *err);
gkv_status request_execute(gkv_request *r, fault *err); /* submits and waits, and frees nothing */
void request_submit_held(gkv_request *r);               /* by the thread that holds the loop */

/* Waits until every earlier operation has finished, or has been sent to a round. */
gkv_status settle_requests(gkv *kv, fault *err);

void request_accept(void *arg, list *item);
void requests_complete(gkv *kv);

/* Calls one shard, and finishes `body`. The caller finishes `reply`, which may be NULL. */
gkv_status call_shard(gkv *kv, uint32_t index, frame f, writer *body, writer *reply, fault *err);

/* Makes the same call to the shards from `first` on. On success `*replies`, if not NULL, gets the
 * request, whose i-th operation holds the i-th reply. */
gkv_status call_shards(gkv *kv, uint32_t first, frame f, writer *body, gkv_request **replies,
                       fault *err);

static inline reader reply_of(const gkv_request *r, size_t index)
{
    const writer *body = &r->core.ops[index].call.body;
    return reader_of(body->data, body->len);
}

static inline uint32_t shard_count(const gkv *kv)
{
    return layout_shards(worker_layout(kv->worker));
}

seat seat_of(const gkv *kv, uint32_t index);

/* keys.c: shows `visit` the job's parts: with FLAG_ALL_PARTS all, and otherwise one per key. */
typedef gkv_status (*part_visitor)(void *arg, const part_info *info, fault *err);
gkv_status list_parts(gkv *kv, const char *glob, uint32_t flags, part_visitor visit, void *arg,
                      fault *err);
gkv_status check_job(const gkv *kv, fault *err);
gkv_status look_up_key(gkv *kv, const char *name, part_info *info, fault *err);

/* tables.c: for each shard, a table's rows, and its cells as the elements that SUMMARIZE covers. */
gkv_status count_rows(gkv *kv, const part_info *info, span *cells, uint64_t *rows, fault *err);

#include "client/lib/control/leave.h"

#include "base/clock.h"
#include "base/text.h"
#include "client/lib/calls.h"
#include "client/lib/control/checkpoint.h"
#include "client/lib/control/hosts.h"
#include "client/lib/control/mesh.h"

/* A round that is clipped or relayed needs more of its ranks after their pushes, and the next run
 * would cut it off. The wait is limited, since a round may itself be waiting for this rank to go.
 */
static gkv_status let_last_rounds_close(gkv *kv, fault *err)
{
    uint64_t until_us = clock_now_us() + kv->settings.timeout_us / 2;
    gkv_status status = client_run_until(kv, client_is_idle, until_us, err);
    return status == GKV_E_PENDING ? GKV_OK : status;
}

static gkv_status take_leave(gkv *kv, fault *err)
{
    TRY(await_checkpoint(kv, err));
    TRY(settle_requests(kv, err));
    /* The first shard last, since it may start the next run as soon as this one is over. */
    audience others = {1, shard_count(kv) - 1 + rank_shards(kv).count};
    TRY(call_all(kv, others, (frame){FRAME_LEAVE}, NULL, NULL, err));
    if (others.count > 0 && has_servers(kv))
        TRY(let_last_rounds_close(kv, err));
    return call_shard(kv, 0, (frame){FRAME_LEAVE}, NULL, NULL, err);
}

static bool all_have_left(gkv *kv)
{
    return !serves_live_run(kv) || kv->failed;
}

static bool all_have_hung_up(gkv *kv)
{
    return shard_peer_count(host_shard(kv->own_shard)) == 0;
}

/* This rank holds part of every key, so it stays for as long as anyone may need it. */
static gkv_status serve_the_others(gkv *kv, fault *err)
{
    const settings *s = &kv->settings;
    uint64_t began_us = clock_now_us(), deadline_us = began_us + s->stall_timeout_us;
    for (;;) {
        uint64_t until_us = min_u64(deadline_us, clock_now_us() + s->stall_warning_us);
        gkv_status status = client_run_until(kv, all_have_left, until_us, err);
        if (status != GKV_E_PENDING)
            return status;
        short_text waited = text_duration(clock_now_us() - began_us);
        if (until_us == deadline_us)
            return fault_set(err, GKV_E_TIMEOUT,
                             "rank %d gave up after %s (stall_timeout) on the others to close",
                             kv->rank, waited.text);
        log_warn(&kv->log, "waiting %s for the other ranks to close", waited.text);
    }
}

gkv_status leave_run(gkv *kv, fault *err)
{
    driver_claim(&kv->driver);
    driver_release(&kv->driver); /* which takes in what has been submitted */
    driver_claim(&kv->driver);
    worker_cancel_all(kv->worker);
    gate_cancel_all(kv);
    driver_release(&kv->driver);
    if (!is_observer(kv))
        TRY(take_leave(kv, err));
    TRY(client_run_until(kv, client_is_idle, UINT64_MAX, err));
    if (kv->own_shard)
        TRY(serve_the_others(kv, err));
    TRY(leave_hosts(kv, err));
    TRY(client_health(kv, err));

    fault closed;
    fault_format(&closed, GKV_E_INVALID, "the connection is closed");
    driver_claim(&kv->driver);
    kv->leaving = true;
    worker_fail(kv->worker, &closed, 0);
    driver_release(&kv->driver);
    if (kv->own_shard)
        client_run_until(kv, all_have_hung_up, clock_now_us() + kv->settings.stall_timeout_us,
                         &closed);
    return GKV_OK;
}

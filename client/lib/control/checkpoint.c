#include "client/lib/control/checkpoint.h"

#include "client/lib/control/catalog.h"
#include "client/lib/control/leader.h"
#include "client/lib/control/state.h"

static bool is_written(gkv *kv)
{
    return !kv->writing;
}

gkv_status await_checkpoint(gkv *kv, fault *err)
{
    return client_run_until(kv, is_written, UINT64_MAX, err);
}

/* After the newest, even if the calendar has gone back. The name of one that failed is not used
 * again, since a copy of a data directory may bring some of its files back. */
static generation name_next(const gkv *kv, const catalog *c)
{
    generation last = kv->last_cut;
    if (c->count > 0 && generation_compare(c->entries[0].generation, last) > 0)
        last = c->entries[0].generation;
    uint64_t own = is_observer(kv) ? kv->gate.id : kv->run;
    return last.run == own ? (generation){own, last.sequence + 1}
                           : (generation){id_after(last.run, own), 1};
}

/* Names the next generation, and readies the requests that prune after its success and its failure.
 */
static gkv_status plan(gkv *kv, generation *g, gkv_request *cleanups[2], fault *err)
{
    catalog c;
    gkv_status status = catalog_read(kv, &c, err);
    *g = kv->last_cut = name_next(kv, &c);
    for (int succeeded = 0; succeeded < 2 && status == GKV_OK; succeeded++) {
        writer body = {0};
        put_generation(&body, *g);
        int64_t room = succeeded ? kv->settings.keep_checkpoints - 1 : MAX_GENERATIONS;
        if (succeeded)
            put_generation(&body, *g);
        for (size_t i = 0; i < c.count; i++) {
            const catalog_entry *e = &c.entries[i];
            if (e->whole && !(succeeded && generation_within(e->generation, kv->unusable)) &&
                room-- > 0)
                put_generation(&body, e->generation);
        }
        status =
            calls_new(kv, every_server(kv), (frame){FRAME_PRUNE}, &body, &cleanups[succeeded], err);
    }
    catalog_fini(&c);
    return status;
}

static void after_pruning(gkv_request *r)
{
    if (r->core.error.status != GKV_OK && !r->kv->failed)
        log_warn(&r->kv->log, "cannot remove old checkpoints: %s", r->core.error.message);
    r->kv->writing = false;
}

static void after_writing(gkv_request *r)
{
    gkv *kv = r->kv;
    gkv_request *cleanup = kv->cleanups[r->core.error.status == GKV_OK];
    kv->writing = cleanup != NULL;
    if (cleanup) {
        cleanup->after = after_pruning;
        request_submit_held(cleanup);
    }
    for (int i = 0; i < 2; i++) {
        gkv_request_free(kv->cleanups[i]);
        kv->cleanups[i] = NULL;
    }
}

static gkv_status cut_everywhere(gkv *kv, generation *g, gkv_request *cleanups[2], fault *err)
{
    TRY(plan(kv, g, cleanups, err));
    writer body = {0};
    put_generation(&body, *g);
    return call_all(kv, every_shard(kv), (frame){FRAME_CUT}, &body, NULL, err);
}

/* If the cut went well, submits the request that completes when every shard has written its part.
 * Takes the cleanups. */
static gkv_status await_writing(gkv *kv, gkv_status status, generation g, gkv_request *cleanups[2],
                                gkv_request **out, fault *err)
{
    if (status == GKV_OK) {
        writer body = {0};
        put_generation(&body, g);
        status = calls_new(kv, every_shard(kv), (frame){FRAME_AWAIT}, &body, out, err);
    }
    if (status != GKV_OK) {
        gkv_request_free(cleanups[0]);
        gkv_request_free(cleanups[1]);
        return status;
    }
    (*out)->after = after_writing;
    driver_claim(&kv->driver);
    kv->writing = true;
    kv->cleanups[0] = cleanups[0];
    kv->cleanups[1] = cleanups[1];
    request_submit_held(*out);
    driver_release(&kv->driver);
    return GKV_OK;
}

static gkv_status cut_with_ranks(gkv *kv, gkv_tensor state, int32_t set, generation *g,
                                 gkv_request *cleanups[2], fault *err)
{
    int32_t sets[GKV_MAX_RANKS];
    TRY(come_to_rest(kv, set, sets, err));
    int leader = lowest_present(sets), expected = 0;
    for (int rank = 0; rank < kv->size; rank++)
        expected += sets[rank] >= 0;
    gkv_status status = state_store(kv, state, sets, err);
    /* A checkpoint that lacks a rank's state must not be taken. */
    int32_t tally[2] = {0}; /* of the ranks that have stored theirs, and that could not */
    tally[status != GKV_OK] = 1;
    fault own = *err;
    TRY(on_behalf(gkv_allreduce(kv, STATE_PREFIX "stored", GKV_I32(tally, 2), NULL), err));
    if (tally[0] + tally[1] < expected)
        return fault_set(err, GKV_E_LOST, "a rank was lost while it stored its state");
    if (status != GKV_OK)
        return (*err = own).status;
    if (tally[1] > 0)
        return fault_set(err, GKV_E_MEMORY, "another rank could not store its state");
    status = kv->rank == leader ? cut_everywhere(kv, g, cleanups, err) : GKV_OK;
    uint64_t news[MOST_NEWS] = {g->run, g->sequence};
    TRY(share_verdict(kv, leader, status, news, err));
    *g = kv->last_cut = (generation){news[0], (uint32_t)news[1]};
    state_remember(kv, state);
    return GKV_OK;
}

/* Nobody else writes until it has been pruned after, since that removes whatever is not listed. */
static gkv_status checkpoint_between_runs(gkv *kv, gkv_request **written, fault *err)
{
    generation g = {0};
    gkv_request *cleanups[2] = {0};
    TRY(gate_hold(kv, ACTION_CHECKPOINT, err));
    gkv_status status = cut_everywhere(kv, &g, cleanups, err);
    status = await_writing(kv, status, g, cleanups, written, err);
    if (status == GKV_OK)
        status = await_checkpoint(kv, err);
    return gate_release(kv, 0, status, err);
}

static gkv_status checkpoint_with_ranks(gkv *kv, gkv_tensor state, int32_t set,
                                        gkv_request **written, fault *err)
{
    generation g = {0};
    gkv_request *cleanups[2] = {0};
    gkv_status status = GKV_E_LOST;
    for (int tries = 0; tries < kv->size && needs_another_try(kv, status); tries++)
        status = cut_with_ranks(kv, state, set, &g, cleanups, err);
    return await_writing(kv, kv->failed ? client_health(kv, err) : status, g, cleanups, written,
                         err);
}

static gkv_status check_durable(gkv *kv, fault *err)
{
    TRY(client_check_blocking(kv, err));
    TRY(check_job(kv, err));
    if (kv->settings.temporary)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "a temporary job cannot have checkpoints: give it a name with job=NAME");
    if (!kv->durable)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "there is nowhere to keep checkpoints: give every %s",
                         has_servers(kv) ? "gradkvd --data-dir" : "rank data_dir");
    return GKV_OK;
}

gkv_status gkv_checkpoint(gkv *kv, const void *state, size_t len_bytes, int replica_set,
                          gkv_request **written)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    if (written)
        *written = NULL;
    TRY(check_durable(kv, err));
    if ((len_bytes > 0 && (!state || is_observer(kv))) || replica_set < 0)
        return fault_set(err, GKV_E_INVALID,
                         "a checkpoint takes a worker's state, and a replica set from 0 up");
    gkv_request *r = NULL;
    gkv_status status =
        is_observer(kv) ? checkpoint_between_runs(kv, &r, err)
                        : checkpoint_with_ranks(kv, GKV_U8(state, len_bytes), replica_set, &r, err);
    if (status == GKV_OK && written) {
        *written = r;
        return GKV_OK;
    }
    if (status == GKV_OK)
        status = await_checkpoint(kv, err);
    if (status == GKV_OK)
        status = gkv_wait(r, GKV_FOREVER);
    gkv_request_free(r);
    return status == GKV_OK ? GKV_OK : fault_prefix(err, "checkpoint");
}

/* Taking checkpoints and restoring them.
 *
 * The workers' own state travels as keys under STATE_PREFIX: one per replica set, one per rank for
 * its codecs' residuals, and a table of the ranks' sets. So it is striped, checksummed and part of
 * the same cut as everything else, with no mechanism of its own. */
#include "client/lib/control/checkpoint.h"

#include "client/lib/control/catalog.h"
#include "client/lib/control/leader.h"
#include "client/lib/listing.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define SETS_KEY STATE_PREFIX "sets"

static short_text numbered_key(const char *what, int number)
{
    short_text out;
    snprintf(out.text, sizeof out.text, STATE_PREFIX "%s/%d", what, number);
    return out;
}

static bool is_written(gkv *kv)
{
    return !kv->writing;
}

gkv_status await_checkpoint(gkv *kv, fault *err)
{
    return client_run_until(kv, is_written, UINT64_MAX, err);
}

/* Afterwards no rank has anything under way. `*ranks` gets each one's `word`, or none if it drains.
 */
static gkv_status come_to_rest(gkv *kv, int32_t word, gkv_list **ranks, fault *err)
{
    TRY(settle_requests(kv, err));
    TRY(await_rounds(kv, err));
    TRY(await_checkpoint(kv, err));
    return on_behalf(gkv_allgather(kv, STATE_PREFIX "rest", GKV_I32(&word, 1), ranks), err);
}

static bool took_part(const gkv_list *ranks, int rank, int32_t *word)
{
    const gkv_tensor *t = gkv_list_tensor(ranks, (size_t)rank);
    if (t->len == 1 && t->dtype == GKV_DTYPE_I32)
        *word = *(const int32_t *)t->data;
    return t->len == 1;
}

/* The lowest rank that gave this word, or with NULL any word. */
static int lowest_rank(const gkv_list *ranks, const int32_t *word)
{
    int32_t theirs = 0;
    int rank = 0;
    while (!took_part(ranks, rank, &theirs) || (word && theirs != *word))
        rank++;
    return rank;
}

static int count_ranks(const gkv_list *ranks)
{
    int count = 0;
    for (size_t rank = 0; rank < gkv_list_count(ranks); rank++)
        count += took_part(ranks, (int)rank, &(int32_t){0});
    return count;
}

static gkv_status share_generation(gkv *kv, int leader, generation *g, gkv_status status,
                                   fault *err)
{
    uint64_t news[MOST_NEWS] = {g->run, g->sequence};
    status = share_verdict(kv, leader, status, news, err);
    *g = (generation){news[0], (uint32_t)news[1]};
    return status;
}

/* ---- Taking ---- */

static gkv_status store_blob(gkv *kv, const char *name, gkv_tensor blob, fault *err)
{
    /* What a restore brought is still there, and may have another size. */
    gkv_status status = gkv_delete(kv, name);
    if (status == GKV_OK || status == GKV_E_NOT_FOUND)
        status = gkv_execute(kv,
                             (&(gkv_op){GKV_SET, .key = name, .in = blob,
                                        .options = "optimizer=none consistency=sync"}),
                             1, NULL);
    driver_claim(&kv->driver);
    worker_forget_key(kv->worker, key_id(name));
    driver_release(&kv->driver);
    return on_behalf(status, err);
}

static gkv_status store_residuals(gkv *kv, fault *err)
{
    writer w = {0};
    driver_claim(&kv->driver);
    worker_put_residuals(kv->worker, &w);
    driver_release(&kv->driver);
    gkv_status status = w.failed ? fault_no_memory(err) : GKV_OK;
    if (status == GKV_OK && (w.len > 0 || kv->had_residuals))
        status =
            store_blob(kv, numbered_key("residuals", kv->rank).text, GKV_U8(w.data, w.len), err);
    writer_fini(&w);
    return status;
}

/* Whether the key is of a replica set or a rank that has no part in this checkpoint. */
static bool is_stale(const char *name, const gkv_list *ranks)
{
    int number = (int)strtol(strrchr(name, '/') + 1, NULL, 10);
    bool of_set = strcmp(name, numbered_key("state", number).text) == 0;
    bool of_rank = strcmp(name, numbered_key("residuals", number).text) == 0;
    int32_t set = 0;
    for (int rank = 0; (size_t)rank < gkv_list_count(ranks); rank++)
        if (took_part(ranks, rank, &set) && number == (of_set ? set : rank))
            return false;
    return of_set || of_rank;
}

/* What a restore brought would otherwise go into every later checkpoint. */
static gkv_status delete_stale(gkv *kv, const gkv_list *ranks, fault *err)
{
    gkv_list *keys;
    TRY(on_behalf(gkv_keys(kv, STATE_PREFIX "*/*", &keys), err));
    gkv_status status = GKV_OK;
    for (size_t i = 0; status == GKV_OK && i < gkv_list_count(keys); i++)
        if (is_stale(gkv_list_key(keys, i)->name, ranks))
            status = on_behalf(gkv_delete(kv, gkv_list_key(keys, i)->name), err);
    gkv_list_free(keys);
    return status;
}

static gkv_status store_states(gkv *kv, gkv_tensor state, int32_t set, const gkv_list *ranks,
                               fault *err)
{
    if (kv->rank == lowest_rank(ranks, &set))
        TRY(store_blob(kv, numbered_key("state", set).text, state, err));
    TRY(store_residuals(kv, err));
    if (kv->rank != lowest_rank(ranks, NULL))
        return GKV_OK;
    TRY(delete_stale(kv, ranks, err));
    int32_t sets[GKV_MAX_RANKS] = {0};
    for (int rank = 0; rank < kv->size; rank++)
        took_part(ranks, rank, &sets[rank]);
    return store_blob(kv, SETS_KEY, GKV_I32(sets, (size_t)kv->size), err);
}

/* Names the next generation, and readies the requests that prune after its success and its failure.
 */
static gkv_status plan(gkv *kv, generation *g, gkv_request *cleanups[2], fault *err)
{
    catalog c;
    gkv_status status = catalog_read(kv, &c, err);
    /* After the newest, even if the clock that numbers the runs has gone back. */
    *g = (generation){kv->run, 1};
    if (c.count > 0 && generation_compare(c.entries[0].generation, *g) >= 0)
        *g = (generation){c.entries[0].generation.run, c.entries[0].generation.sequence + 1};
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

/* Submits the request that completes when every shard has written its part. Takes the cleanups. */
static gkv_status await_writing(gkv *kv, generation g, gkv_request *cleanups[2], gkv_request **out,
                                fault *err)
{
    writer body = {0};
    put_generation(&body, g);
    TRY(calls_new(kv, every_shard(kv), (frame){FRAME_AWAIT}, &body, out, err));
    gkv_request *r = *out;
    r->after = after_writing;
    driver_claim(&kv->driver);
    kv->writing = true;
    for (int i = 0; i < 2; i++) {
        kv->cleanups[i] = cleanups[i];
        cleanups[i] = NULL;
    }
    request_submit_held(r);
    driver_release(&kv->driver);
    return GKV_OK;
}

static gkv_status cut_with_ranks(gkv *kv, gkv_tensor state, int32_t set, generation *g,
                                 gkv_request *cleanups[2], fault *err)
{
    gkv_list *ranks;
    TRY(come_to_rest(kv, set, &ranks, err));
    int leader = lowest_rank(ranks, NULL), expected = count_ranks(ranks);
    gkv_status status = store_states(kv, state, set, ranks, err);
    gkv_list_free(ranks);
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
    return share_generation(kv, leader, g, status, err);
}

static gkv_status cut_with_survivors(gkv *kv, gkv_tensor state, int32_t set, generation *g,
                                     gkv_request *cleanups[2], fault *err)
{
    gkv_status status = GKV_E_LOST;
    for (int tries = 0; tries < kv->size && needs_another_try(kv, status); tries++)
        status = cut_with_ranks(kv, state, set, g, cleanups, err);
    return kv->failed ? client_health(kv, err) : status;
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
                         kv->own_shard ? "rank data_dir" : "gradkvd --data-dir");
    return GKV_OK;
}

gkv_status gkv_checkpoint(gkv *kv, const void *state, size_t len_bytes, int replica_set,
                          gkv_request **written)
{
    fault *err = thread_fault();
    if (written)
        *written = NULL;
    TRY(check_durable(kv, err));
    if ((len_bytes > 0 && (!state || is_observer(kv))) || replica_set < 0)
        return fault_set(err, GKV_E_INVALID,
                         "a checkpoint takes a worker's state, and a replica set from 0 up");
    generation g = {0};
    gkv_request *cleanups[2] = {0}, *r = NULL;
    gkv_status status = is_observer(kv) ? await_checkpoint(kv, err) : GKV_OK;
    if (status == GKV_OK)
        status = is_observer(kv) ? cut_everywhere(kv, &g, cleanups, err)
                                 : cut_with_survivors(kv, GKV_U8(state, len_bytes), replica_set, &g,
                                                      cleanups, err);
    if (status == GKV_OK)
        status = await_writing(kv, g, cleanups, &r, err);
    gkv_request_free(cleanups[0]);
    gkv_request_free(cleanups[1]);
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

/* ---- Restoring ---- */

/* Adds the key's value to the list. A key that is missing is GKV_E_NOT_FOUND. */
static gkv_status fetch_blob(gkv *kv, const char *name, gkv_list *into, gkv_tensor *out, fault *err)
{
    gkv_list *described;
    TRY(on_behalf(gkv_stat(kv, name, false, &described), err));
    const gkv_key_info *key = gkv_list_key(described, 0);
    *out = gkv_tensor_of(key->dtype, listing_alloc(into, key->bytes), key->len);
    gkv_list_free(described);
    gkv_status status = out->data ? on_behalf(gkv_pull(kv, name, *out), err) : fault_no_memory(err);
    driver_claim(&kv->driver);
    worker_forget_key(kv->worker, key_id(name));
    driver_release(&kv->driver);
    return status;
}

static gkv_status fetch_residuals(gkv *kv, fault *err)
{
    gkv_list *room = listing_new(LIST_OF_TENSORS);
    gkv_tensor blob = {0};
    gkv_status status =
        room ? fetch_blob(kv, numbered_key("residuals", kv->rank).text, room, &blob, err)
             : fault_no_memory(err);
    kv->had_residuals = status == GKV_OK;
    if (status == GKV_OK) {
        reader r = reader_of(blob.data, blob.len);
        driver_claim(&kv->driver);
        status = worker_get_residuals(kv->worker, &r, err);
        driver_release(&kv->driver);
    }
    gkv_list_free(room);
    return status == GKV_E_NOT_FOUND ? GKV_OK : status;
}

static gkv_status fetch_state(gkv *kv, gkv_list *l, fault *err)
{
    gkv_tensor sets, *state = listing_add(l, sizeof *state);
    if (!state)
        return fault_no_memory(err);
    *state = GKV_U8(listing_alloc(l, 0), 0);
    gkv_status status = fetch_blob(kv, SETS_KEY, l, &sets, err);
    if (status != GKV_OK) /* an observer took it */
        return status == GKV_E_NOT_FOUND ? GKV_OK : status;
    bool listed = sets.dtype == GKV_DTYPE_I32 && (uint64_t)kv->rank < sets.len;
    int32_t set = listed ? ((const int32_t *)sets.data)[kv->rank] : 0;
    status = fetch_blob(kv, numbered_key("state", set).text, l, state, err);
    if (status == GKV_E_NOT_FOUND)
        return fault_set(err, GKV_E_MISMATCH,
                         "the checkpoint of %" PRIu64 " ranks has no state for rank %d", sets.len,
                         (int)kv->rank);
    TRY(status);
    return fetch_residuals(kv, err);
}

static gkv_status install_for_all(gkv *kv, generation *g, fault *err)
{
    catalog c;
    const catalog_entry *installed = NULL;
    uint64_t rounds_lost;
    gkv_status status = catalog_read(kv, &c, err);
    if (status == GKV_OK)
        status = install_newest(kv, &c, true, &installed, &rounds_lost, err);
    if (installed) {
        *g = installed->generation;
        log_info(&kv->log, "restored checkpoint %s, %" PRIu64 " rounds back",
                 generation_text(*g).text, rounds_lost);
    }
    catalog_fini(&c);
    return status;
}

static gkv_status install_with_ranks(gkv *kv, generation *g, fault *err)
{
    gkv_list *ranks;
    TRY(come_to_rest(kv, 0, &ranks, err));
    gkv_status status = GKV_E_LOST;
    for (int leader = 0; leader < kv->size && needs_another_try(kv, status); leader++) {
        if (!took_part(ranks, leader, &(int32_t){0}))
            continue;
        status = kv->rank == leader ? install_for_all(kv, g, err) : GKV_OK;
        status = share_generation(kv, leader, g, status, err);
    }
    gkv_list_free(ranks);
    return kv->failed ? client_health(kv, err) : status;
}

gkv_status gkv_restore(gkv *kv, gkv_list **state)
{
    fault *err = thread_fault();
    TRY(client_check_blocking(kv, err));
    if (!state)
        return fault_set(err, GKV_E_INVALID, "there is nowhere to put the state");
    *state = NULL;
    if (is_observer(kv))
        return fault_set(
            err, GKV_E_UNSUPPORTED,
            "role=observer cannot restore: to read a checkpoint, open with checkpoint=ID");
    /* A newcomer runs its program from the top, while the others are well past this call. */
    if (atomic_exchange(&kv->newcomer, false) || kv->settings.temporary || !kv->durable)
        return GKV_OK;
    generation g = {0};
    TRY(install_with_ranks(kv, &g, err));
    if (g.sequence == 0)
        return GKV_OK;
    driver_claim(&kv->driver);
    worker_rewind(kv->worker);
    driver_release(&kv->driver);
    gkv_list *l = listing_new(LIST_OF_TENSORS);
    gkv_status status = l ? fetch_state(kv, l, err) : fault_no_memory(err);
    return listing_finish(l, status, state, err);
}

#include "client/lib/control/state.h"

#include "client/lib/listing.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SETS_KEY STATE_PREFIX "sets"
#define LAUNCH_KEY STATE_PREFIX "launch"

static short_text numbered_key(const char *what, int number)
{
    short_text out;
    snprintf(out.text, sizeof out.text, STATE_PREFIX "%s/%d", what, number);
    return out;
}

int lowest_present(const int32_t *sets)
{
    int rank = 0;
    while (sets[rank] < 0)
        rank++;
    return rank;
}

void state_remember(gkv *kv, gkv_tensor state)
{
    if (kv->settings.on_loss != ON_LOSS_CONTINUE)
        return;
    writer_fini(&kv->state);
    put_bytes(&kv->state, state.data, state.len);
    kv->has_state = true;
}

static void forget_key(gkv *kv, const char *name)
{
    driver_claim(&kv->driver);
    worker_forget_key(kv->worker, key_id(name));
    driver_release(&kv->driver);
}

/* ---- Storing ---- */

static gkv_status store_blob(gkv *kv, const char *name, gkv_tensor blob, fault *err)
{
    /* What a restore brought is still there, and may have another size. */
    gkv_status status = gkv_delete(kv, name);
    if (status == GKV_OK || status == GKV_E_NOT_FOUND)
        status = gkv_execute(kv,
                             (&(gkv_op){GKV_SET, .key = name, .in = blob,
                                        .options = "optimizer=none consistency=sync"}),
                             1, NULL);
    forget_key(kv, name);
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
static bool is_stale(const char *name, const int32_t *sets, int size)
{
    long number = strtol(strrchr(name, '/') + 1, NULL, 10);
    if (strcmp(name, numbered_key("residuals", (int)number).text) == 0)
        return number < 0 || number >= size || sets[number] < 0;
    if (strcmp(name, numbered_key("state", (int)number).text) != 0)
        return false;
    for (int i = 0; i < size; i++) /* where each rank has its own set, the first is the one */
        if (sets[((uint64_t)number + (uint64_t)i) % (uint64_t)size] == number)
            return false;
    return true;
}

/* What a restore brought would otherwise go into every later checkpoint. */
static gkv_status delete_stale(gkv *kv, const int32_t *sets, fault *err)
{
    gkv_list *keys;
    TRY(on_behalf(gkv_keys(kv, STATE_PREFIX "*/*", &keys), err));
    gkv_status status = GKV_OK;
    for (size_t i = 0; status == GKV_OK && i < gkv_list_count(keys); i++)
        if (is_stale(gkv_list_key(keys, i)->name, sets, kv->size))
            status = on_behalf(gkv_delete(kv, gkv_list_key(keys, i)->name), err);
    gkv_list_free(keys);
    return status;
}

static gkv_status store_for_all(gkv *kv, const int32_t *sets, fault *err)
{
    const settings *s = &kv->settings;
    TRY(delete_stale(kv, sets, err));
    int64_t record[] = {(int64_t)s->launch.id, s->launch.restarts};
    if (s->if_exists == IF_EXISTS_REPLACE && s->launch.id)
        TRY(store_blob(kv, LAUNCH_KEY, GKV_I64(record, COUNT_OF(record)), err));
    int32_t listed[GKV_MAX_RANKS];
    for (int rank = 0; rank < kv->size; rank++)
        listed[rank] = sets[rank] < 0 ? 0 : sets[rank];
    return store_blob(kv, SETS_KEY, GKV_I32(listed, (size_t)kv->size), err);
}

gkv_status state_store(gkv *kv, gkv_tensor state, const int32_t *sets, fault *err)
{
    int first_of_set = 0;
    while (sets[first_of_set] != sets[kv->rank])
        first_of_set++;
    if (kv->rank == first_of_set)
        TRY(store_blob(kv, numbered_key("state", sets[kv->rank]).text, state, err));
    TRY(store_residuals(kv, err));
    return kv->rank == lowest_present(sets) ? store_for_all(kv, sets, err) : GKV_OK;
}

/* ---- Fetching ---- */

/* Adds the key's value to the list. A key that is missing is GKV_E_NOT_FOUND. */
static gkv_status fetch_blob(gkv *kv, const char *name, gkv_list *into, gkv_tensor *out, fault *err)
{
    gkv_list *described;
    TRY(on_behalf(gkv_stat(kv, name, false, &described), err));
    const gkv_key_info *key = gkv_list_key(described, 0);
    *out = gkv_tensor_of(key->dtype, listing_alloc(into, key->bytes), key->len);
    gkv_list_free(described);
    gkv_status status = out->data ? on_behalf(gkv_pull(kv, name, *out), err) : fault_no_memory(err);
    forget_key(kv, name);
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

gkv_status state_fetch(gkv *kv, gkv_list *l, fault *err)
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

gkv_status state_is_of_this_launch(gkv *kv, bool *is, fault *err)
{
    gkv_list *room = listing_new(LIST_OF_TENSORS);
    gkv_tensor blob = {0};
    gkv_status status = room ? fetch_blob(kv, LAUNCH_KEY, room, &blob, err) : fault_no_memory(err);
    const int64_t *record = blob.data;
    *is = status == GKV_OK && blob.dtype == GKV_DTYPE_I64 && blob.len == 2 &&
          (uint64_t)record[0] == kv->settings.launch.id && record[1] < kv->settings.launch.restarts;
    gkv_list_free(room);
    return status == GKV_E_NOT_FOUND ? GKV_OK : status;
}

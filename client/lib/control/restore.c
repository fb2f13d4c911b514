/* Rewinding a run to its newest checkpoint. */
#include "client/lib/control/catalog.h"
#include "client/lib/control/leader.h"
#include "client/lib/control/state.h"
#include "client/lib/listing.h"

#include <inttypes.h>

static gkv_status install_for_all(gkv *kv, void *arg, uint64_t *found, fault *err)
{
    (void)arg;
    catalog c;
    const catalog_entry *installed = NULL;
    uint64_t rounds_lost;
    gkv_status status = catalog_read(kv, &c, err);
    if (status == GKV_OK)
        status = install_newest(kv, &c, true, &installed, &rounds_lost, err);
    *found = installed != NULL;
    if (installed) {
        log_info(&kv->log, "restored checkpoint %s, %" PRIu64 " rounds back",
                 generation_text(installed->generation).text, rounds_lost);
    }
    catalog_fini(&c);
    return status;
}

static gkv_status give_members_state(gkv *kv, gkv_list **state, fault *err)
{
    if (!kv->has_state)
        return GKV_OK;
    gkv_list *l = listing_new(LIST_OF_TENSORS);
    gkv_tensor *copy = l ? listing_add(l, sizeof *copy) : NULL;
    if (copy)
        *copy = GKV_U8(listing_copy(l, kv->state.data, kv->state.len), kv->state.len);
    return listing_finish(l, GKV_OK, state, err);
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
    if (atomic_exchange(&kv->newcomer, false))
        return give_members_state(kv, state, err);
    if (kv->settings.temporary || !kv->durable)
        return GKV_OK;
    int32_t words[GKV_MAX_RANKS];
    uint64_t found[MOST_NEWS] = {0};
    TRY(come_to_rest(kv, 0, words, err));
    TRY(lead(kv, install_for_all, NULL, found, err));
    if (!*found)
        return GKV_OK;
    driver_claim(&kv->driver);
    worker_rewind(kv->worker);
    driver_release(&kv->driver);
    gkv_list *l = listing_new(LIST_OF_TENSORS);
    gkv_status status = l ? state_fetch(kv, l, err) : fault_no_memory(err);
    if (status == GKV_OK)
        state_remember(kv, *gkv_list_tensor(l, 0));
    return listing_finish(l, status, state, err);
}

/* What a checkpoint keeps of a worker, and what a restore makes it forget. */
#include "base/hash.h"
#include "worker/key.h"

#include <stdlib.h>

void worker_put_residuals(const worker *w, writer *out)
{
    LIST_EACH (key, k, &w->all_keys, link) {
        if (!k->residual)
            continue;
        put_u64(out, k->id);
        put_u64(out, k->residual_len);
        put_bytes(out, k->residual, k->residual_len * sizeof *k->residual);
    }
}

gkv_status worker_get_residuals(worker *w, reader *r, fault *err)
{
    while (r->len > 0) {
        uint64_t id = get_u64(r);
        uint64_t len = min_u64(get_u64(r), MAX_KEY_ELEMS);
        const uint8_t *values = get_bytes(r, len * sizeof(float));
        if (r->failed)
            return fault_set(err, GKV_E_DATA, "the checkpoint's residuals are malformed");
        key *k = key_obtain(w, id);
        float *residual = k ? malloc((len + 1) * sizeof *residual) : NULL;
        if (!residual)
            return fault_no_memory(err);
        key_forget(k);
        k->residual = memcpy(residual, values, len * sizeof *residual);
        k->residual_len = len;
        k->restored = true;
        k->birth = 0; /* any: after a dump and a load, the key is a new one of the same name */
    }
    return GKV_OK;
}

void worker_forget_key(worker *w, uint64_t id)
{
    key *k = map_get(&w->keys, id);
    if (k && k->users == 0)
        key_forget(k);
}

void worker_rewind(worker *w)
{
    w->history = hash_u64(w->history, 0);
    LIST_EACH (key, k, &w->all_keys, link)
        if (k->users == 0)
            key_forget(k);
}

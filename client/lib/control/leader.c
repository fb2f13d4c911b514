#include "client/lib/control/leader.h"

gkv_status share_verdict(gkv *kv, int leader, gkv_status status, uint64_t news[MOST_NEWS],
                         fault *err)
{
    uint8_t room[sizeof *err + 128]; /* a lack of memory, too, must be told */
    writer w = WRITER_ON(room);
    for (size_t i = 0; i < MOST_NEWS; i++)
        put_u64(&w, news[i]);
    if (status != GKV_OK)
        put_fault(&w, err);
    gkv_list *all;
    status = on_behalf(gkv_allgather(kv, STATE_PREFIX "verdict",
                                     GKV_U8(w.data, kv->rank == leader ? w.len : 0), &all),
                       err);
    writer_fini(&w);
    TRY(status);
    const gkv_tensor *said = gkv_list_tensor(all, (size_t)leader);
    reader r = reader_of(said->data, said->len);
    for (size_t i = 0; said->len > 0 && i < MOST_NEWS; i++)
        news[i] = get_u64(&r);
    if (said->len == 0 || r.failed)
        fault_format(err, GKV_E_LOST, "rank %d was lost while it worked for all", leader);
    else if (r.len > 0)
        get_fault(&r, err);
    else
        err->status = GKV_OK;
    gkv_list_free(all);
    return err->status;
}

gkv_status lead(gkv *kv, const bool *present, leader_task work, void *arg, uint64_t news[MOST_NEWS],
                fault *err)
{
    gkv_status status = GKV_E_LOST;
    for (int leader = 0; leader < kv->size && needs_another_try(kv, status); leader++) {
        if (present && !present[leader])
            continue;
        status = kv->rank == leader ? work(kv, arg, news, err) : GKV_OK;
        status = share_verdict(kv, leader, status, news, err);
    }
    return kv->failed ? client_health(kv, err) : status;
}

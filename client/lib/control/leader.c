#include "client/lib/control/leader.h"
#include "client/lib/control/checkpoint.h"
#include "client/lib/gather.h"
#include "client/lib/publish/publisher.h"

/* The others bring nothing to the sum, so it is the leader's message, or zeros if that has gone. It
 * is one chunk, and so comes whole or not at all. */
gkv_status share_verdict(gkv *kv, int leader, gkv_status status, uint64_t news[MOST_NEWS],
                         fault *err)
{
    uint8_t room[1 + MOST_NEWS * sizeof *news + sizeof *err + 16] = {0};
    writer w = WRITER_ON(room);
    put_u8(&w, status == GKV_OK ? 1 : 2);
    for (size_t i = 0; i < MOST_NEWS; i++)
        put_u64(&w, news[i]);
    if (status != GKV_OK)
        put_fault(&w, err);
    gkv_op sum = {GKV_ALLREDUCE, .key = STATE_PREFIX "verdict", .out = GKV_U8(room, sizeof room)};
    sum.in = kv->rank == leader ? sum.out : GKV_NO_TENSOR;
    TRY(on_behalf(gkv_execute(kv, &sum, 1, NULL), err));
    reader r = reader_of(room, sizeof room);
    uint8_t outcome = get_u8(&r);
    if (outcome == 0)
        return fault_set(err, GKV_E_LOST, "rank %d was lost while it worked for all", leader);
    for (size_t i = 0; i < MOST_NEWS; i++)
        news[i] = get_u64(&r);
    if (outcome == 1)
        return GKV_OK;
    get_fault(&r, err);
    return err->status;
}

gkv_status lead(gkv *kv, leader_task work, void *arg, uint64_t news[MOST_NEWS], fault *err)
{
    gkv_status status = GKV_E_LOST;
    for (int leader = 0; leader < kv->size && needs_another_try(kv, status); leader++) {
        status = kv->rank == leader ? work(kv, arg, news, err) : GKV_OK;
        status = share_verdict(kv, leader, status, news, err);
    }
    return kv->failed ? client_health(kv, err) : status;
}

gkv_status come_to_rest(gkv *kv, int32_t word, int32_t *words, fault *err)
{
    TRY(await_collective_versions(kv, err));
    TRY(settle_requests(kv, err));
    TRY(await_rounds(kv, err));
    TRY(await_checkpoint(kv, err));
    /* A configure has no answer, so only a barrier tells that it has reached all its shards. */
    if (shard_count(kv) > 1)
        TRY(on_behalf(gkv_barrier(kv), err));
    uint32_t own = (uint32_t)word + 1;
    TRY(gather_entries(kv, STATE_PREFIX "rest", &own, sizeof own, words, err));
    for (int rank = 0; rank < kv->size; rank++)
        words[rank] = (int32_t)((uint32_t)words[rank] - 1);
    return GKV_OK;
}

/* The calls of gradkv.h that give different ranks different values. */
#include "tests/system/workers.h"

#define RANKS 3
#define BLOCK ((size_t)251 * 300) /* whole periods of a ramp */

TestSuite(transfers, .timeout = 120);

static gkv_tensor block_of(gkv_tensor all, int rank)
{
    return GKV_F32((float *)all.data + (size_t)rank * BLOCK, BLOCK);
}

TEST_RANKS(transfers, blocks_are_scattered_and_gathered_in_place, RANKS, NULL)
{
    gkv_tensor all = ramp(RANKS * BLOCK, 0), own = block_of(all, rank);
    for (int other = 0; other < RANKS; other++)
        ramp_fill(block_of(all, other), (float)((rank + 1) * (other + 1)));
    CHECK_OK(gkv_reduce_scatter(kv, "x", all, own, "reduce=mean"));
    CHECK_RAMP(own, 2 * (rank + 1));
    CHECK_OK(gkv_allgather_into(kv, "x", own, all));
    for (int other = 0; other < RANKS; other++)
        CHECK_RAMP(block_of(all, other), 2 * (other + 1));
    CHECK_STATUS(gkv_allgather_into(kv, "x", block_of(all, (rank + 1) % RANKS), all),
                 GKV_E_INVALID);
}

TEST_RANKS(transfers, a_reduce_changes_only_its_root, RANKS, NULL)
{
    gkv_tensor data = ramp(SPANS_SERVERS, (float)rank + 1);
    CHECK_STATUS(gkv_reduce(kv, "x", data, RANKS, NULL), GKV_E_INVALID);
    CHECK_OK(gkv_reduce(kv, "x", data, 1, NULL));
    CHECK_RAMP(data, rank == 1 ? 6 : rank + 1);
}

TEST_RANKS(transfers, a_tensor_is_passed_along_the_ranks, RANKS, NULL)
{
    gkv_tensor data = ramp(SPANS_SERVERS, rank == 0 ? 7 : 0);
    if (rank > 0)
        CHECK_OK(gkv_receive(kv, "x", data, rank - 1));
    if (rank + 1 < RANKS)
        CHECK_OK(gkv_send(kv, "x", data, rank + 1));
    CHECK_RAMP(data, 7);
}

TEST_RANKS(transfers, all_to_all_leaves_out_what_both_ranks_do, RANKS, NULL)
{
    gkv_tensor in[RANKS], out[RANKS];
    for (int other = 0; other < RANKS; other++) {
        in[other] =
            rank > other ? GKV_NO_TENSOR : ramp(BLOCK + rank, (float)(10 * rank + other + 1));
        out[other] = other > rank ? GKV_NO_TENSOR : ramp(BLOCK + other, 0);
    }
    CHECK_OK(gkv_all_to_all(kv, "x", in, out));
    for (int other = 0; other <= rank; other++)
        CHECK_RAMP(out[other], 10 * other + rank + 1);
}

static void receive_from_nobody(int rank, void *arg UNUSED)
{
    gkv *kv = must_open("log=off");
    if (rank == 0) {
        CHECK_STATUS(gkv_receive(kv, "x", ramp(4, 0), 1), GKV_E_LOST);
        CHECK_NAMES_RANK(gkv_error(), 1);
    }
    gkv_close(kv);
}

TEST_BOTH_MODES(transfers, a_receive_from_a_rank_that_has_closed_names_it)
{
    ranks_run(2, receive_from_nobody, NULL);
}

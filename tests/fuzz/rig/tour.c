#include "tests/fuzz/rig/tour.h"

#include "tests/fuzz/target.h"

#include <stdio.h>

#define EXPECT(condition) REQUIRE(!trusting || (condition))

gkv_status tour_open(gkv **kv, const char *directory)
{
    char options[DIRECTORY_BYTES + 100];
    snprintf(options, sizeof options, "mode=allreduce rank=0 size=1 job=tour log=off data_dir='%s'",
             directory);
    return gkv_open(kv, options);
}

static volatile uint64_t kept;

/* Reads all that a list points to, for the sanitizer's sake. */
static void browse(gkv_list *list)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < gkv_list_count(list); i++) {
        const gkv_key_info *key = gkv_list_key(list, i);
        const gkv_job_info *job = gkv_list_job(list, i);
        for (size_t p = 0; key && p < key->part_count; p++)
            sum += strlen(key->name) + strlen(key->options) + strlen(key->parts[p].server);
        for (uint32_t d = 0; key && d < key->ndim; d++)
            sum += key->shape[d];
        for (size_t rank = 0; job && rank < job->rank_count; rank++)
            sum += strlen(job->state) + strlen(job->ranks[rank]->name);
        for (size_t w = 0; job && w < job->wait_count; w++)
            for (size_t m = 0; m < job->waits[w]->missing_count; m++)
                sum += (uint64_t)job->waits[w]->missing[m];
    }
    kept = sum;
    gkv_list_free(list);
}

static gkv_status inspect(gkv *kv, bool trusting)
{
    gkv_list *list;
    TRY(gkv_keys(kv, NULL, &list));
    EXPECT(gkv_list_count(list) == 2);
    browse(list);
    TRY(gkv_stat(kv, "w", true, &list));
    EXPECT(gkv_list_key(list, 0)->summary->min == -1 && gkv_list_key(list, 0)->summary->max == 3);
    browse(list);
    TRY(gkv_jobs(kv, &list));
    EXPECT(gkv_list_job(list, 0)->keys == 2);
    browse(list);
    return GKV_OK;
}

static gkv_status follow_table(gkv *kv, bool trusting)
{
    gkv_changes *first, *next = NULL;
    TRY(gkv_table_changes(kv, "t", NULL, 0, &first));
    bool whole = first->complete && first->count == 2 && first->ids[1] == 9 && first->rows[3] == 4;
    gkv_status status = gkv_delete_rows(kv, "t", (uint64_t[]){5}, 1);
    if (status == GKV_OK)
        status = gkv_table_changes(kv, "t", first->cursor, 0, &next);
    /* With no memory for a journal, every row comes. */
    bool told = next && (next->complete ? next->count == 1 && next->ids[0] == 9
                                        : next->deleted_count == 1 && next->deleted[0] == 5);
    gkv_changes_free(first);
    gkv_changes_free(next);
    TRY(status);
    EXPECT(whole && told);
    return GKV_OK;
}

static gkv_status use_table(gkv *kv, bool trusting)
{
    uint64_t ids[3] = {5, 9}, cursor = 0;
    float rows[6] = {1, 2, 3, 4};
    size_t count = 3;
    TRY(gkv_init_table(kv, "t", "dim=2 init=zeros optimizer=add"));
    TRY(gkv_push_rows(kv, "t", ids, 2, GKV_F32(rows, 4)));
    TRY(gkv_scan_rows(kv, "t", &cursor, ids, &count, GKV_F32(rows, 6)));
    EXPECT(count == 2 && ids[0] + ids[1] == 14 && rows[0] + rows[3] == 5);
    return follow_table(kv, trusting);
}

static gkv_status go_back(gkv *kv, gkv_tensor w, bool trusting)
{
    gkv_list *list;
    TRY(gkv_checkpoint(kv, "state", 5, 0, NULL));
    TRY(gkv_checkpoints(kv, true, &list));
    EXPECT(gkv_list_count(list) == 1);
    browse(list);
    TRY(gkv_pushpull(kv, "w", w, w));
    TRY(gkv_restore(kv, &list));
    EXPECT(list && memcmp(gkv_list_tensor(list, 0)->data, "state", 5) == 0);
    browse(list);
    return gkv_pull(kv, "w", w);
}

gkv_status tour_take(gkv *kv, bool trusting)
{
    float w[3] = {0, 1, 2}, gradient[3] = {1, 0, -1};
    gkv_list *list;
    TRY(gkv_init(kv, "w", GKV_F32(w, 3), "optimizer=sgd lr=1 codec=2bit threshold=1"));
    TRY(gkv_pushpull(kv, "w", GKV_F32(gradient, 3), GKV_F32(w, 3)));
    TRY(use_table(kv, trusting));
    TRY(inspect(kv, trusting));
    TRY(gkv_allgather(kv, "g", GKV_F32(w, 3), &list));
    browse(list);
    TRY(go_back(kv, GKV_F32(w, 3), trusting));
    EXPECT(w[0] == -1 && w[1] == 1 && w[2] == 3);
    return GKV_OK;
}

#include "client/lib/publish/team.h"

#include "client/lib/errors.h"
#include "wire/messages.h"

#include <stdlib.h>

#define EVERY_RANK (-1)

static gkv_status trade(const team *t, int root, gkv_status status, const writer *part,
                        gkv_list **parts, fault *err)
{
    uint8_t room[2 * FAULT_MESSAGE_BYTES];
    writer letter = WRITER_ON(room);
    if (status == GKV_OK) {
        put_u8(&letter, true);
        put_bytes(&letter, part->data, part->len);
        status = letter.failed || part->failed ? fault_no_memory(err) : GKV_OK;
    }
    if (status != GKV_OK) {
        writer_fini(&letter);
        letter = WRITER_ON(room);
        put_u8(&letter, false);
        put_fault(&letter, err);
    }
    gkv_tensor own = GKV_U8(letter.data, letter.len);
    fault why = *err; /* which may be the thread's own */
    gkv_status traded = root == EVERY_RANK ? gkv_allgather(t->kv, t->name, own, parts)
                                           : gkv_gather(t->kv, t->name, own, root, parts);
    writer_fini(&letter);
    *err = traded == GKV_OK ? why : *thread_fault();
    return traded == GKV_OK && !*parts ? status : traded;
}

static gkv_status open_letter(const team *t, const gkv_list *parts, int rank, reader *part,
                              fault *err)
{
    const gkv_tensor *letter = gkv_list_tensor(parts, (size_t)rank);
    if (!letter || letter->len == 0)
        return fault_set(err, GKV_E_LOST, "rank %d has gone in the middle of it", rank);
    *part = reader_of(letter->data, letter->len);
    if (get_u8(part))
        return GKV_OK;
    get_fault(part, err);
    return rank == t->kv->rank || rank == t->leader ? err->status
                                                    : fault_prefix(err, "rank %d", rank);
}

static gkv_status take_roll(team *t, const gkv_list *parts, map *taken, fault *err)
{
    for (int rank = 0; rank < t->size; rank++) {
        reader ids;
        t->members[rank] = gkv_list_tensor(parts, (size_t)rank)->len > 0;
        if (!t->members[rank])
            continue;
        TRY(open_letter(t, parts, rank, &ids, err));
        t->leader = t->leader < 0 ? rank : t->leader;
        while (rank < t->kv->rank && ids.len >= sizeof(uint64_t)) {
            uint64_t id = get_u64(&ids);
            if (!map_get(taken, id) && !map_put(taken, id, t)) {
                fault_format(err, GKV_E_MEMORY, "out of memory");
                client_fail(t->kv, err, 0); /* the others cannot be told */
                return GKV_E_MEMORY;
            }
        }
    }
    return GKV_OK;
}

gkv_status team_form(team *t, gkv_status status, const writer *ids, map *taken, fault *err)
{
    if (!t->collective)
        return status;
    t->size = t->kv->size;
    t->leader = -1;
    t->members = calloc((size_t)t->size, sizeof *t->members);
    gkv_list *parts;
    TRY(trade(t, EVERY_RANK, t->members ? status : fault_no_memory(err), ids, &parts, err));
    status = t->members ? take_roll(t, parts, taken, err) : err->status;
    gkv_list_free(parts);
    return status;
}

gkv_status team_report(const team *t, gkv_status status, writer *part, fault *err)
{
    if (!t->collective)
        return status;
    gkv_list *parts;
    TRY(trade(t, t->leader, status, team_leads(t) ? &(writer){0} : part, &parts, err));
    for (int rank = 0; parts && status == GKV_OK && rank < t->size; rank++) {
        reader theirs;
        if (t->members[rank] && (status = open_letter(t, parts, rank, &theirs, err)) == GKV_OK)
            put_bytes(part, theirs.data, theirs.len);
    }
    gkv_list_free(parts);
    return status;
}

gkv_status team_announce(const team *t, gkv_status status, edition_info *info, fault *err)
{
    if (!t->collective)
        return status;
    uint8_t room[128];
    writer news = WRITER_ON(room);
    put_edition_info(&news, info);
    gkv_list *parts;
    TRY(trade(t, EVERY_RANK, status, &news, &parts, err));
    reader told;
    status = open_letter(t, parts, t->leader, &told, err);
    if (status == GKV_OK)
        *info = get_edition_info(&told);
    gkv_list_free(parts);
    return status;
}

void team_fini(team *t)
{
    free(t->members);
    t->members = NULL;
}

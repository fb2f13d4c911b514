/* Making sure that a read mixes neither rounds nor batches.
 *
 * Each shard answers from one instant, but not from the same instant as the others. So the reader
 * compares: the parts of a key must have one version, and keys that were last written by the same
 * group of keys must come from the same write. If not, it asks again for a version a little ahead,
 * which the shards catch as it goes by. The writer never waits. */
#include "base/hash.h"
#include "worker/state.h"

#include <stdlib.h>

static bool writes(const op *o)
{
    return !o->merged && !o->result.created && (op_pushes(o) || o->kind == GKV_SET);
}

/* The upper half names the set of keys, and the lower half this write of it. One key needs none. */
uint64_t request_tag(const request *r, uint64_t stamp, bool reads)
{
    uint64_t group = 0;
    size_t members = 0;
    for (const op *o = r->ops; r->count > 1 && o < r->ops + r->count; o++) {
        if (reads ? o->kind == GKV_PULL : writes(o)) {
            group += hash_u64(o->id, o->key->birth);
            members++;
        }
    }
    return members > 1 ? (group | 1) << 32 | (uint32_t)stamp : 0;
}

/* What the keys of one group were seen at. */
typedef struct sighting {
    uint64_t batch, version, newest;
    bool writes_differ, versions_differ;
} sighting;

static bool is_checked(const op *o)
{
    return o->kind == GKV_PULL && o->key->spec.consistency == CONSISTENCY_SYNC &&
           !(o->args.flags & GKV_ALLOW_TORN);
}

/* A key that has yet to be written has no group. If all that are read are one, it belongs there. */
static uint32_t group_of(const op *o, uint32_t all_read)
{
    uint64_t batch = o->pieces[0].batch;
    return batch == BATCH_UNWRITTEN ? all_read : batch_group(batch);
}

static bool compare_groups(request *r, uint32_t all_read, map *groups, sighting *room)
{
    for (const op *o = r->ops; o < r->ops + r->count; o++) {
        uint32_t group = is_checked(o) ? group_of(o, all_read) : 0;
        if (group == 0)
            continue;
        sighting *s = map_get(groups, group);
        if (!s) {
            s = room++;
            *s = (sighting){o->pieces[0].batch, o->result.version};
            if (!map_put(groups, group, s))
                return false;
        }
        s->writes_differ |= s->batch != o->pieces[0].batch;
        s->versions_differ |= s->version != o->result.version;
        s->newest = max_u64(s->newest, o->result.version);
        /* If one key has to be read again, it may come from a later write than the others. */
        if (o->version_low != o->result.version)
            s->writes_differ = s->versions_differ = true;
    }
    return true;
}

/* Sets the aim of each pull that must be made again, and returns one of them, or NULL. */
static op *find_torn(request *r)
{
    map groups = {0};
    uint32_t all_read = batch_group(request_tag(r, 0, true));
    sighting *room = all_read ? calloc(r->count, sizeof *room) : NULL;
    if (all_read && (!room || !compare_groups(r, all_read, &groups, room)))
        op_fail_no_memory(r->ops);
    op *torn = NULL;
    uint64_t lead = ((uint64_t)1 << min_u64(r->attempts, 12)) / 2;
    for (op *o = r->ops; o < r->ops + r->count; o++) {
        o->aim = 0;
        if (!is_checked(o))
            continue;
        const sighting *s = map_get(&groups, group_of(o, all_read));
        if (s && s->writes_differ && s->versions_differ)
            o->aim = s->newest + lead;
        else if (o->version_low != o->result.version || o->reply_flags & FLAG_TORN)
            o->aim = o->result.version + lead;
        torn = o->aim ? o : torn;
    }
    map_fini(&groups);
    free(room);
    return torn;
}

/* Whether nobody is going to finish the write that was seen half done. */
static bool is_hopeless(request *r, const op *torn)
{
    const worker *w = r->worker;
    uint64_t versions = 0;
    for (const op *o = r->ops; o < r->ops + r->count; o++)
        versions += o->version_low + o->result.version;
    if (r->attempts == 0 || versions != r->seen_versions) {
        r->seen_versions = versions;
        r->seen_since_us = w->now_us;
        return w->now_us - r->submitted_us >= w->config.stall_timeout_us;
    }
    return torn->reply_flags & FLAG_FAILED || r->cancelled ||
           w->now_us - r->seen_since_us >= w->config.stall_warning_us;
}

static void check_reads(request *r)
{
    op *torn = r->error.status == GKV_OK ? find_torn(r) : NULL;
    /* A rank that was lost in mid-push can leave versions apart until the next regroup. */
    bool tolerated = r->worker->config.survives_loss && r->attempts >= 3;
    if (torn && !tolerated && !is_hopeless(r, torn)) {
        r->attempts++;
        for (op *o = r->ops; o < r->ops + r->count; o++) {
            r->unread += o->aim != 0;
            if (o->aim)
                op_requeue(o, false);
        }
        return;
    }
    if (torn && !tolerated) {
        fault why;
        fault_format(&why, GKV_E_DATA,
                     "key '%s' was caught in the middle of a write that has not finished: start "
                     "the job again, or allow a torn read",
                     torn->args.key);
        op_note_failure(torn, &why);
    }
    /* Finishing the last one may free the request. */
    size_t last = r->count - 1;
    while (r->ops[last].kind != GKV_PULL || r->ops[last].finished)
        last--;
    for (op *o = r->ops, *end = o + last; o <= end; o++)
        if (o->kind == GKV_PULL)
            op_finish(o);
}

void pull_over(op *o)
{
    if (--o->request->unread == 0)
        check_reads(o->request);
}

#include "tests/sim/relays.h"

#include "client/lib/client.h"
#include "shard/bundle.h"
#include "tests/sim/census.h"
#include "tests/sim/os/kernel.h"
#include "worker/key.h"
#include "worker/merge.h"

REAL(gkv_status, handle_bundle, message *m, fault *err);
REAL(gkv_status, merge_take_offer, worker_link *c, const frame *f, slice payload, fault *err);

static void note_if(bool happens, const char *what)
{
    if (happens)
        census_note("a relay", what);
}

STAND_IN(gkv_status, handle_bundle, message *m, fault *err)
{
    const frame *f = m->frame;
    const part *p = map_get(&m->job->parts, f->key);
    member_state state = m->from->run->members[m->from->rank].state;
    uint32_t strands = bundle_count(f->bundle);
    if (p && p->data && f->flags & FLAG_FIRST) {
        uint32_t stripe = strand_of(p->data->len, 0, strands).stripe;
        census_note("a relay", part_is_key(p) ? "serves a key" : "serves a collective");
        note_if(f->flags & FLAG_EMPTY, "only takes results");
        note_if(codec_feeds_back(f->codec), "keeps a residual");
        note_if(strands > 1, "has one of several strands");
        note_if(strands > 1 && p->data->len > (uint64_t)strands * stripe, "has several stripes");
        note_if(strands > 1 && stripe > CODEC_CHUNK_ELEMS, "has stripes of several chunks");
    }
    note_if(state == MEMBER_DRAINING, "sends while it drains");
    note_if(state == MEMBER_LEFT, "sends after it has left");
    return real_handle_bundle(m, err);
}

STAND_IN(gkv_status, merge_take_offer, worker_link *c, const frame *f, slice payload, fault *err)
{
    const key *k = map_get(&c->worker->keys, f->key);
    note_if(!c->sibling, "sums for another host");
    note_if(!c->sibling && c->worker->draining, "sums for another host while it drains");
    note_if(k && key_head(k) && key_head(k)->step.hands_over_residual, "takes restored residuals");
    return real_merge_take_offer(c, f, payload, err);
}

const float *residual_of(gkv *kv, const char *name)
{
    const key *k = map_get(&kv->worker->keys, key_id(name));
    return k ? k->residual : NULL;
}

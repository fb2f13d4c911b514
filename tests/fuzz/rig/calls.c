/* Steps that become what client/lib asks of shards directly. */
#include "tests/fuzz/rig/orders.h"

static void make_call(const client *c, uint32_t index, const step *s, op *call)
{
    static const uint8_t types[CALL_COUNT] = {
        [CALL_LEAVE] = FRAME_LEAVE,
        [CALL_LIST] = FRAME_LIST,
        [CALL_JOBS] = FRAME_JOBS,
        [CALL_SUMMARIZE] = FRAME_SUMMARIZE,
        [CALL_SCAN] = FRAME_SCAN,
        [CALL_MEND] = FRAME_MEND,
        [CALL_EVICT] = FRAME_EVICT,
        [CALL_DROP] = FRAME_DROP,
        [CALL_CUT] = FRAME_CUT,
        [CALL_AWAIT] = FRAME_AWAIT,
        [CALL_CATALOG] = FRAME_CATALOG,
        [CALL_VERIFY] = FRAME_VERIFY,
        [CALL_LOAD] = FRAME_LOAD,
        [CALL_INSTALL] = FRAME_INSTALL,
        [CALL_PRUNE] = FRAME_PRUNE,
        [CALL_REPORT] = FRAME_REPORT,
        [CALL_BEGIN_WRITE] = FRAME_BEGIN_WRITE,
        [CALL_CONFIRM] = FRAME_CONFIRM,
        [CALL_ESTABLISH] = FRAME_ESTABLISH,
        [CALL_CHANGES] = FRAME_CHANGES,
    };
    const sample *key = &samples[s->with % SAMPLE_COUNT];
    uint64_t id = key_id(key->name);
    frame *f = &call->call.frame;
    writer *body = &call->call.body;
    *f =
        (frame){types[s->what % CALL_COUNT], .flags = (s->flags ^ FLAG_WANT) & FLAG_WANT, .key = id,
                .version = s->value, .birth = c->rig->births[id % COUNT_OF(c->rig->births)]};
    generation g = {1, s->value % 4};
    switch (f->type) {
    case FRAME_LIST:
        put_u64(body, id);
        put_u64(body, s->value);
        put_text(body, s->with ? key->name : "*");
        break;
    case FRAME_JOBS:
        put_text(body, "");
        break;
    case FRAME_REPORT:
        put_text(body, c->job);
        break;
    case FRAME_BEGIN_WRITE:
        f->flags = s->value % 2 ? FLAG_EXCLUSIVE : 0;
        break;
    case FRAME_CONFIRM:
        put_confirmation(body, &(confirmation){1, s->with % 2, (uint32_t)s->value});
        break;
    case FRAME_ESTABLISH:
        f->job_birth = 1;
        call->call.one_way = true;
        break;
    case FRAME_SUMMARIZE:
        call->call.shard = place_home(worker_layout(c->worker), id);
        f->len_elems = (uint32_t)min_u64(key->len, index + 5);
        put_f64(body, 0);
        put_f64(body, (double)s->value);
        break;
    case FRAME_SCAN:
        f->len_elems = (uint32_t)s->value;
        f->offset = s->value >> 32;
        break;
    case FRAME_CHANGES:
        f->array = s->value % 2;
        f->len_elems = (uint8_t)(s->value >> 1);
        f->version = (uint8_t)(s->value >> 9);
        f->offset = s->value >> 32;
        break;
    case FRAME_EVICT:
        put_u32(body, (uint32_t)s->value);
        put_text(body, "a reason");
        break;
    case FRAME_INSTALL:
        put_generation(body, g);
        put_u64(body, c->place.run | 1);
        put_u8(body, s->with % 2);
        break;
    case FRAME_PRUNE:
        put_generation(body, g);
        put_generation(body, (generation){1, g.sequence + s->with % 2});
        break;
    default:
        put_generation(body, g);
    }
}

/* What a checkpoint and a restore do to the worker. */
static void rewind_worker(client *c)
{
    writer saved = {0};
    worker_put_residuals(c->worker, &saved);
    worker_rewind(c->worker);
    reader r = reader_of(saved.data, saved.len);
    fault err;
    if ((saved.failed ? fault_no_memory(&err) : worker_get_residuals(c->worker, &r, &err)) !=
        GKV_OK)
        client_note_failure(c, &err);
    writer_fini(&saved);
}

static void on_left(order *o)
{
    worker *w = o->client->worker;
    if (worker_relay_idle(w))
        worker_say_goodbye(w);
}

void client_call(client *c, const step *s)
{
    call_kind kind = s->what % CALL_COUNT;
    if (kind == CALL_REGROUP && c->join_flags & JOIN_HOSTED)
        return; /* a run with hosts keeps its ranks */
    bool needs_rest = kind == CALL_LEAVE || kind == CALL_REGROUP || kind == CALL_REWIND;
    if (!c->seated || (needs_rest && (!c->place.run || !worker_idle(c->worker))))
        return;
    c->seated = kind != CALL_LEAVE && kind != CALL_REGROUP;
    c->place.regrouped = kind == CALL_REGROUP;
    if (kind == CALL_REWIND)
        rewind_worker(c);
    else if (kind == CALL_REGROUP)
        client_regroup(c);
    else
        call_shards(c, rig_shards(c->rig), make_call, s, kind == CALL_LEAVE ? on_left : NULL);
}

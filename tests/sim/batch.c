#include "tests/sim/batch.h"

#include <stdlib.h>
#include <string.h>

/* Async keys start afresh, under another name, since a failure leaves any counts in them. */
const char *key_name(const attempt *t, uint32_t k)
{
    static char names[MAX_ATTEMPTS][MAX_KEYS][3];
    const key_plan *key = &t->world->plan.keys[k];
    char *name = names[t->index][k];
    name[0] = key->name[0];
    name[1] = (char)(key->role == KEY_TALLY && t->index > 0 ? '0' + t->index : 0);
    return name;
}

void op_suit_key(gkv_op *op, const key_plan *k)
{
    static const gkv_op_kind kinds[] = {[GKV_INIT] = GKV_INIT_TABLE,
                                        [GKV_PUSH] = GKV_PUSH_ROWS,
                                        [GKV_PULL] = GKV_PULL_ROWS,
                                        [GKV_SET] = GKV_SET_ROWS};
    if (!k->spec.dim || op->kind > GKV_SET)
        return;
    op->kind = kinds[op->kind];
    if (op->in.dtype || op->out.dtype) {
        op->ids = k->ids;
        op->id_count = k->len / k->unit;
    }
}

batch *batch_new(actor *a)
{
    batch *b = calloc(1, sizeof *b);
    REQUIRE(b, "out of memory");
    b->actor = a;
    return b;
}

gkv_op *batch_add(batch *b, gkv_op_kind kind, uint32_t k)
{
    actor *a = b->actor;
    b->readings[b->count] = (reading){k, a->step, .of_round = kind == GKV_PUSHPULL,
                                      .floor = tally_acked(a->attempt, k)};
    gkv_op *op = &b->ops[b->count++];
    *op = (gkv_op){kind, .key = key_name(a->attempt, k), .priority = (int32_t)below(&a->dice, 3)};
    return op;
}

void batch_read(batch *b)
{
    gkv_op *op = &b->ops[b->count - 1];
    reading *r = &b->readings[b->count - 1];
    pattern junk;
    memset(&junk, 0x5a, sizeof junk);
    bool in_place = op->in.dtype && one_in(&b->actor->dice, 2);
    op->out = in_place ? op->in : tensor_new(&b->actor->attempt->world->plan.keys[r->key], &junk);
    r->tensor = op->out;
}

void batch_read_blocks(batch *b, gkv_tensor all)
{
    actor *a = b->actor;
    const plan *p = &a->attempt->world->plan;
    gkv_op *op = &b->ops[b->count - 1];
    reading *r = &b->readings[b->count - 1];
    op->in = all;
    batch_read(b);
    b->wholes[b->count - 1][0] = op->in.data;
    b->wholes[b->count - 1][1] = op->out.data;
    if (op->kind == GKV_ALLGATHER) {
        op->in = block_of(all, a->index, p->ranks);
        return;
    }
    r->tensor = op->out = block_of(op->out, a->index, p->ranks);
    r->first = a->index * op->out.len;
}

/* Whether it gathers blocks while a rank drains, and so must fail. */
static bool lacks_a_block(const batch *b)
{
    const plan *p = &b->actor->attempt->world->plan;
    for (size_t i = 0; i < b->count; i++)
        if (b->ops[i].kind == GKV_ALLGATHER && b->ops[i].in.len > 0 &&
            p->steps[b->readings[i].step].drained)
            return true;
    return false;
}

static void judge(batch *b, gkv_request *request)
{
    actor *a = b->actor;
    for (size_t i = 0; i < b->count; i++) {
        reading *r = &b->readings[i];
        /* Neither of these waits for an answer. */
        if (!(b->ops[i].flags & GKV_DETACH) && b->ops[i].kind != GKV_CONFIGURE)
            a->acked[r->key] = (uint32_t)max_u64(a->acked[r->key], r->step + 1);
        r->result = *gkv_request_result(request, i);
        if (r->tensor.dtype)
            judge_reading(a, r);
    }
}

/* Without a sanitizer, the junk shows if the library reads the tensor later. */
static void take_back(const gkv_op *op, void *const wholes[2])
{
    void *in = wholes[0] ? wholes[0] : op->in.data, *out = wholes[1] ? wholes[1] : op->out.data;
    if (op->in.data)
        explicit_bzero(op->in.data, op->in.len * dtype_size(op->in.dtype));
    if (out != in)
        free(out);
    free(in);
}

static void on_complete(void *arg, gkv_request *request, gkv_status status)
{
    batch *b = arg;
    REQUIRE(!b->completed, "a request completes twice");
    b->completed = true;
    const attempt *t = b->actor->attempt;
    if (status == GKV_E_LOST && strstr(gkv_error(), "without its root"))
        REQUIRE(t->world->plan.elastic && attempt_is_harmed(t), "%s", gkv_error());
    else if (status == GKV_OK ? lacks_a_block(b) : strstr(gkv_error(), "lacks the block") != NULL)
        REQUIRE(status == GKV_E_LOST && lacks_a_block(b), "an allgather is wrong about a drain");
    else if (status != GKV_OK)
        judge_failure(b->actor, status, gkv_error(), b->submitted_us);
    else if (!b->actor->process.killed)
        judge(b, request);
    for (size_t i = 0; i < b->count; i++)
        take_back(&b->ops[i], b->wholes[i]);
    fibers_wake(b);
}

void batch_submit(batch *b, gkv *kv, list *pending)
{
    list_append(pending, &b->link);
    b->submitted_us = sim_now_us;
    for (size_t i = 0; i < b->count; i++)
        op_suit_key(&b->ops[i], &b->actor->attempt->world->plan.keys[b->readings[i].key]);
    REQUIRE(gkv_submit(kv, b->ops, b->count, &b->request) == GKV_OK, "%s", gkv_error());
    gkv_on_complete(b->request, on_complete, b);
}

void batches_finish(list *pending)
{
    for (batch *b; (b = LIST_POP(pending, batch, link)); free(b)) {
        if (one_in(&b->actor->dice, 2))
            gkv_wait(b->request, GKV_FOREVER);
        while (!b->completed)
            fiber_wait(b, NEVER_US);
        gkv_request_free(b->request);
    }
}

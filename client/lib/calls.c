#include "client/lib/calls.h"

gkv_status calls_new(gkv *kv, audience to, frame f, writer *body, gkv_request **out, fault *err)
{
    const layout *l = worker_layout(kv->worker);
    gkv_status status = body && body->failed ? fault_no_memory(err)
                                             : request_new_blank(kv, OP_CALL, to.count, out, err);
    for (uint32_t i = 0; status == GKV_OK && i < to.count; i++) {
        op *o = &(*out)->core.ops[i];
        o->call.shard = to.of_servers ? l->first_shard[to.first + i] : to.first + i;
        o->call.frame = f;
        if (body)
            put_bytes(&o->call.body, body->data, body->len);
    }
    if (body)
        writer_fini(body);
    return status;
}

gkv_status calls_execute(gkv_request *r, gkv_request **replies, fault *err)
{
    gkv_status status = request_execute(r, err);
    if (status == GKV_OK && replies)
        *replies = r;
    else
        gkv_request_free(r);
    return status;
}

gkv_status call_all(gkv *kv, audience to, frame f, writer *body, gkv_request **replies, fault *err)
{
    gkv_request *r;
    TRY(calls_new(kv, to, f, body, &r, err));
    return calls_execute(r, replies, err);
}

gkv_status call_shard(gkv *kv, uint32_t index, frame f, writer *body, writer *reply, fault *err)
{
    gkv_request *r;
    TRY(call_all(kv, (audience){index, 1}, f, body, &r, err));
    if (reply) {
        *reply = r->core.ops[0].call.body;
        r->core.ops[0].call.body = (writer){0};
    }
    gkv_request_free(r);
    return GKV_OK;
}

gkv_status call_in_turn(gkv *kv, uint32_t first, frame f, writer *body, fault *err)
{
    gkv_status overall = body && body->failed ? fault_no_memory(err) : GKV_E_NOT_FOUND;
    for (uint32_t i = 0; i < shard_count(kv) && (overall == GKV_OK || overall == GKV_E_NOT_FOUND);
         i++) {
        writer copy = {0};
        if (body)
            put_bytes(&copy, body->data, body->len);
        gkv_status status = call_shard(kv, (first + i) % shard_count(kv), f, &copy, NULL, err);
        overall = status == GKV_E_NOT_FOUND ? overall : status;
    }
    if (body)
        writer_fini(body);
    return overall;
}

#include "client/lib/control/reports.h"

#include <stdlib.h>

gkv_status condition_from(const gkv_request *replies, uint64_t most_witnessed, condition *out,
                          fault *err)
{
    size_t count = replies->core.count;
    slot_report *reports = calloc(count, sizeof *reports);
    gkv_status status = reports ? GKV_OK : fault_no_memory(err);
    for (size_t i = 0; status == GKV_OK && i < count; i++) {
        reader reply = reply_of(replies, i);
        status = get_slot_report(&reply, &reports[i], err);
        reports[i].witnessed = min_u64(reports[i].witnessed, most_witnessed);
    }
    if (status == GKV_OK)
        *out = condition_of(reports, count);
    free(reports);
    return status;
}

static gkv_status look(gkv *kv, const char *job, uint64_t most_witnessed, condition *out,
                       fault *err)
{
    writer body = {0};
    put_text(&body, job);
    gkv_request *replies;
    TRY(call_all(kv, every_shard(kv), (frame){FRAME_REPORT}, &body, &replies, err));
    gkv_status status = condition_from(replies, most_witnessed, out, err);
    gkv_request_free(replies);
    return status;
}

/* What was witnessed at the first look, every sound slot has joined by the second. */
gkv_status ask_condition(gkv *kv, const char *job, condition *out, fault *err)
{
    TRY(look(kv, job, UINT64_MAX, out, err));
    return needs_second_look(out) ? look(kv, job, out->all.witnessed, out, err) : GKV_OK;
}

gkv_status explain_condition_of(const gkv *kv, const char *job, const condition *c,
                                job_action action, fault *err)
{
    address_text culprit = name_holder(kv, seat_of(kv, (uint32_t)c->culprit).server);
    address_text witness = name_holder(kv, seat_of(kv, (uint32_t)c->witness).server);
    return condition_explain(c, action, &(condition_names){job, culprit.text, witness.text}, err);
}

gkv_status explain_condition(const gkv *kv, const condition *c, job_action action, fault *err)
{
    return explain_condition_of(kv, kv->settings.job, c, action, err);
}

gkv_status check_condition(const gkv *kv, const condition *c, job_action action, fault *err)
{
    return condition_verdict(c->kind, action) == VERDICT_REFUSE
               ? explain_condition(kv, c, action, err)
               : GKV_OK;
}

gkv_status confirmation_new(gkv *kv, confirmation c, gkv_request **out, fault *err)
{
    writer body = {0};
    put_confirmation(&body, &c);
    return calls_new(kv, every_shard(kv), (frame){FRAME_CONFIRM}, &body, out, err);
}

gkv_status confirm_everywhere(gkv *kv, confirmation c, fault *err)
{
    gkv_request *r;
    TRY(confirmation_new(kv, c, &r, err));
    return calls_execute(r, NULL, err);
}

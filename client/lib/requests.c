#include "client/lib/requests.h"

#include "base/clock.h"
#include "client/lib/control/observe.h"
#include "client/lib/publish/publisher.h"
#include "roster/run.h"

#include <stdlib.h>

enum { STATE_DONE = 1, STATE_CALLBACK_CLAIMED = 2, STATE_CALLBACK_SET = 4 };

static void unref(gkv_request *r)
{
    if (--r->refs == 0) {
        request_fini(&r->core);
        free(r);
    }
}

static void on_reported(request *core)
{
    gkv_request *r = CONTAINER_OF(core, gkv_request, core);
    r->refs++;
    r->kv->unreported--;
    list_append(&r->kv->completed, &r->link);
}

static void on_released(request *core)
{
    unref(CONTAINER_OF(core, gkv_request, core));
}

void request_accept(void *arg, list *item)
{
    gate_admit(arg, CONTAINER_OF(item, gkv_request, link));
}

void request_hand_over(gkv *kv, gkv_request *r)
{
    r->core.reported = on_reported;
    r->core.released = on_released;
    kv->unreported++;
    worker_submit(kv->worker, &r->core, clock_now_us());
}

static gkv_status outcome(const gkv_request *r, fault *err)
{
    if (r->core.error.status != GKV_OK)
        *err = r->core.error;
    return r->core.error.status;
}

static void run_callback(gkv_request *r)
{
    r->callback(r->callback_arg, r, outcome(r, thread_fault()));
}

void requests_complete(gkv *kv)
{
    if (list_empty(&kv->completed))
        return;
    for (gkv_request *r; (r = LIST_POP(&kv->completed, gkv_request, link));) {
        if (!gate_lets_out(kv, r))
            continue;
        if (kv->tracer && r->core.worker)
            tracer_add(kv->tracer, &r->core, clock_now_us());
        if (r->after)
            r->after(r);
        if (atomic_fetch_or(&r->state, STATE_DONE) & STATE_CALLBACK_SET)
            run_callback(r);
        unref(r);
    }
    driver_notify(&kv->driver);
}

static gkv_status allocate(gkv *kv, gkv_request **out, fault *err)
{
    gkv_request *r = malloc(sizeof *r);
    if (!r)
        return fault_no_memory(err);
    r->core.ops = NULL;
    r->kv = kv;
    r->after = NULL;
    r->intent = (intent){ACTION_READ};
    atomic_init(&r->refs, 1);
    atomic_init(&r->state, 0);
    *out = r;
    return GKV_OK;
}

static bool meets_other_ranks(const request *r)
{
    for (const op *o = r->ops; o < r->ops + r->count; o++) {
        if (op_pushes(o) || op_is_collective(o) || o->kind == GKV_DRAIN)
            return true;
    }
    return false;
}

gkv_status request_new(gkv *kv, const gkv_op *ops, size_t count, size_t op_size, gkv_request **out,
                       fault *err)
{
    TRY(check_job(kv, err));
    gkv_request *r;
    TRY(allocate(kv, &r, err));
    gkv_status status =
        request_init(&r->core, ops, count, op_size, &kv->settings.key_defaults, err);
    if (status == GKV_OK)
        r->intent = gate_intent_of(kv, &r->core);
    if (status == GKV_OK && kv->newcomer && meets_other_ranks(&r->core))
        kv->newcomer = false;
    if (status == GKV_OK)
        *out = r;
    else
        unref(r);
    return status;
}

gkv_status request_new_blank(gkv *kv, int kind, size_t count, gkv_request **out, fault *err)
{
    gkv_request *r;
    TRY(allocate(kv, &r, err));
    gkv_status status = request_init_blank(&r->core, kind, count, err);
    if (status == GKV_OK)
        *out = r;
    else
        unref(r);
    return status;
}

static void post(gkv_request *r, bool will_wait)
{
    r->refs++;
    driver_post(&r->kv->driver, &r->link, will_wait);
}

void request_submit(gkv_request *r)
{
    post(r, false);
}

gkv_request *request_share(gkv_request *r)
{
    r->refs++;
    return r;
}

void request_conclude(gkv_request *r, const fault *why)
{
    gkv *kv = r->kv;
    if (why)
        r->core.error = *why;
    driver_claim(&kv->driver);
    list_append(&kv->completed, &r->link);
    requests_complete(kv);
    driver_release(&kv->driver);
}

void request_submit_held(gkv_request *r)
{
    r->refs++;
    request_hand_over(r->kv, r);
}

static bool is_done(void *arg)
{
    const gkv_request *r = arg;
    return r->state & STATE_DONE;
}

/* GKV_OK once it is done, whatever its outcome. */
static gkv_status await(gkv_request *r, uint64_t deadline_us, fault *err)
{
    gkv_status status = client_wait(r->kv, is_done, r, deadline_us);
    if (status == GKV_OK)
        return GKV_OK;
    return fault_set(err, status,
                     status == GKV_E_PENDING ? "the request has not completed yet" : "interrupted");
}

gkv_status request_execute(gkv_request *r, fault *err)
{
    gkv *kv = r->kv;
    post(r, true);
    if (await(r, UINT64_MAX, err) == GKV_OK)
        return outcome(r, err);
    fault why;
    fault_format(&why, GKV_E_ABORTED, "%s was interrupted",
                 name_rank((uint32_t)kv->rank, &kv->greeting.who).text);
    client_fail(kv, &why, 0);
    while (await(r, UINT64_MAX, err) != GKV_OK)
        continue;
    return fault_set(err, GKV_E_INTERRUPTED, "interrupted");
}

gkv_status settle_requests(gkv *kv, fault *err)
{
    gkv_request *r;
    TRY(request_new_blank(kv, OP_SETTLE, 1, &r, err));
    gkv_status status = request_execute(r, err);
    unref(r);
    return status;
}

/* ---- The public calls ---- */

/* A collective version takes several gathers, and a rank that drains has no part in those. */
static bool would_desert_version(gkv *kv, const gkv_op *ops, size_t count)
{
    return count == 1 && ops && ops->kind == GKV_DRAIN && has_collective_version(kv);
}

gkv_status gkv_submit_sized(gkv *kv, const gkv_op *ops, size_t count, size_t op_size,
                            gkv_request **submitted)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    if (!submitted)
        return fault_set(err, GKV_E_INVALID, "gkv_submit needs somewhere to put the request");
    *submitted = NULL;
    TRY(client_check(kv, err));
    if (would_desert_version(kv, ops, count))
        return fault_set(err, GKV_E_BUSY,
                         "cannot start a drain while a collective version is being published: wait "
                         "for that first");
    TRY(request_new(kv, ops, count, op_size, submitted, err));
    post(*submitted, false);
    return GKV_OK;
}

gkv_status gkv_execute_sized(gkv *kv, const gkv_op *ops, size_t count, size_t op_size,
                             gkv_request **completed)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    if (completed)
        *completed = NULL;
    TRY(client_check_blocking(kv, err));
    TRY(learn_job(kv, err));
    if (would_desert_version(kv, ops, count))
        TRY(await_collective_versions(kv, err));
    gkv_request *r;
    TRY(request_new(kv, ops, count, op_size, &r, err));
    gkv_status status = request_execute(r, err);
    if (status == GKV_OK && completed)
        *completed = r;
    else
        unref(r);
    return status;
}

gkv_status gkv_wait(gkv_request *r, double timeout_s)
{
    fault *err = thread_fault();
    if (!r)
        return fault_set(err, GKV_E_INVALID, "the request is NULL");
    if (is_done(r))
        return outcome(r, err);
    TRY(timeout_s == 0 ? client_check(r->kv, err) : client_check_blocking(r->kv, err));
    if (timeout_s == 0)
        return fault_set(err, GKV_E_PENDING, "the request has not completed yet");
    bool bounded = timeout_s > 0 && timeout_s < 1e12;
    TRY(await(r, bounded ? clock_now_us() + (uint64_t)(timeout_s * 1e6) : UINT64_MAX, err));
    return outcome(r, err);
}

gkv_status gkv_on_complete(gkv_request *r, gkv_callback callback, void *arg)
{
    if (!r || !callback ||
        atomic_fetch_or(&r->state, STATE_CALLBACK_CLAIMED) & STATE_CALLBACK_CLAIMED)
        return fault_set(thread_fault(), GKV_E_INVALID, "a request takes exactly one callback");
    r->callback = callback;
    r->callback_arg = arg;
    if (atomic_fetch_or(&r->state, STATE_CALLBACK_SET) & STATE_DONE)
        run_callback(r);
    return GKV_OK;
}

void gkv_cancel(gkv_request *r)
{
    if (r)
        r->core.cancelled = true;
}

const gkv_result *gkv_request_result(gkv_request *r, size_t index)
{
    bool good = r && is_done(r) && r->core.error.status == GKV_OK && index < r->core.count;
    return good ? &r->core.ops[index].result : NULL;
}

void gkv_request_free(gkv_request *r)
{
    if (r)
        unref(r);
}

#include "client/lib/control/gate.h"

#include "client/lib/control/reports.h"

static void pump(gkv *kv);

void gate_init(gate *g)
{
    *g = (gate){.job_replaced = g->job_replaced};
    list_init(&g->queued);
    list_init(&g->finished);
}

intent gate_intent_of(const gkv *kv, const request *r)
{
    intent all = {ACTION_READ};
    if (!is_observer(kv) && kv->gate.announced)
        return all;
    EACH_OP (o, r) {
        bool alters = o->kind == GKV_SET || o->kind == GKV_DELETE || o->kind == GKV_CONFIGURE;
        if (is_observer(kv) ? alters || o->kind == GKV_INIT
                            : (alters || op_pushes(o)) && !is_state_key(o->args.key))
            all.action = ACTION_WRITE;
        all.creates |= o->kind == GKV_INIT || o->args.kind == GKV_SET;
    }
    return all;
}

/* Makes calls of the gate's own, and goes on with `then` whatever becomes of them. Without the
 * memory for them the connection fails, and the gate no longer keeps anything. */
static void ask(gkv *kv, gkv_status made, gkv_request *calls, const fault *why,
                void (*then)(gkv_request *calls))
{
    kv->gate.phase = made == GKV_OK ? GATE_ASKING : GATE_SHUT;
    if (made != GKV_OK) {
        client_fail(kv, why, 0);
        return;
    }
    calls->after = then;
    request_submit_held(calls);
    gkv_request_free(calls);
}

static void confirm(gkv *kv, confirmation c, void (*then)(gkv_request *calls))
{
    gkv_request *calls = NULL;
    fault why;
    gkv_status made = confirmation_new(kv, c, &calls, &why);
    ask(kv, made, calls, &why, then);
}

/* ---- A rank ---- */

static void after_announcing(gkv_request *calls)
{
    gkv *kv = calls->kv;
    kv->gate.announced = true;
    kv->gate.phase = GATE_SHUT;
    if (calls->core.error.status != GKV_OK)
        client_fail(kv, &calls->core.error, 0);
    pump(kv);
}

/* ---- The end of an observer's write ---- */

static void complete_finished(gkv *kv, const fault *failure)
{
    for (gkv_request *r; (r = LIST_POP(&kv->gate.finished, gkv_request, link));) {
        if (failure && r->core.error.status == GKV_OK)
            r->core.error = *failure;
        list_append(&kv->completed, &r->link);
    }
}

static void after_ending(gkv_request *calls)
{
    calls->kv->gate.phase = GATE_SHUT;
    complete_finished(calls->kv, NULL);
    pump(calls->kv);
}

static void after_finishing(gkv_request *calls)
{
    gkv *kv = calls->kv;
    bool told = calls->core.error.status == GKV_OK;
    LIST_EACH (gkv_request, r, &kv->gate.finished, link)
        if (!told && r->core.error.status == GKV_OK)
            r->core.error = calls->core.error;
    confirm(kv, (confirmation){told ? kv->gate.id : 0, 0, CONFIRM_WITNESSED | CONFIRM_END_WRITE},
            after_ending);
    pump(kv);
}

/* No slot lets a run begin until all know that the write is whole. */
static void end_write(gkv *kv)
{
    gate *g = &kv->gate;
    uint32_t finished = CONFIRM_FINISHED | (g->joined ? CONFIRM_WITNESSED : 0);
    if (g->news)
        confirm(kv, (confirmation){g->id, 0, g->news | finished}, after_finishing);
    else
        confirm(kv, (confirmation){.flags = CONFIRM_END_WRITE}, after_ending);
}

/* ---- Its beginning ---- */

/* The first request that waits ends with that, once the write has been taken back. */
static void turn_away(gkv *kv, const fault *why)
{
    gkv_request *r = LIST_POP(&kv->gate.queued, gkv_request, link);
    if (!r)
        return;
    r->core.error = *why;
    if (r->core.count > 0)
        op_explain(r->core.ops, &r->core.error);
    list_append(kv->gate.holds ? &kv->completed : &kv->gate.finished, &r->link);
}

static void after_beginning(gkv_request *calls);

static void begin_write(gkv *kv)
{
    gkv_request *calls = NULL;
    fault why;
    frame f = {FRAME_BEGIN_WRITE, .flags = kv->gate.alone ? FLAG_EXCLUSIVE : 0};
    gkv_status made = calls_new(kv, every_shard(kv), f, NULL, &calls, &why);
    ask(kv, made, calls, &why, after_beginning);
}

static void after_beginning(gkv_request *calls)
{
    gkv *kv = calls->kv;
    gate *g = &kv->gate;
    fault *err = &calls->core.error;
    g->phase = GATE_OPEN;
    uint64_t most_witnessed = g->looked_twice ? g->found.all.witnessed : UINT64_MAX;
    if (err->status != GKV_OK || condition_from(calls, most_witnessed, &g->found, err) != GKV_OK) {
        turn_away(kv, err);
    } else if (needs_second_look(&g->found) && !g->looked_twice) {
        g->looked_twice = true;
        begin_write(kv);
    }
    if (err->status == GKV_OK)
        kv->job_birth = g->found.all.birth;
    g->id = id_after(g->found.all.last_id, g->found.all.birth_offer);
    pump(kv);
}

static bool lacks_job(const gate *g)
{
    return g->found.kind == JOB_ABSENT || g->found.kind == JOB_LOST;
}

static void after_making_job(gkv_request *calls)
{
    gkv *kv = calls->kv;
    kv->gate.phase = GATE_OPEN;
    fault loss;
    if (kv->gate.found.kind == JOB_LOST &&
        explain_condition(kv, &kv->gate.found, ACTION_WRITE, &loss))
        log_warn(&kv->log, "%s: it starts empty", loss.message);
    if (calls->core.error.status == GKV_OK) {
        kv->gate.found.kind = JOB_AT_REST;
        kv->job_birth = kv->gate.found.all.birth_offer;
    } else {
        turn_away(kv, &calls->core.error);
    }
    pump(kv);
}

/* So that a slot which takes the write for whole can tell an old copy of another, even if the
 * observer dies before it has told them all. */
static bool must_join(const gkv *kv, const intent *wish)
{
    return wish->action == ACTION_WRITE && wish->holds >= 0 && !kv->gate.joined &&
           !lacks_job(&kv->gate) && kv->durable && slot_count(kv) > 1;
}

static void after_joining(gkv_request *calls)
{
    gkv *kv = calls->kv;
    kv->gate.phase = GATE_OPEN;
    kv->gate.joined = calls->core.error.status == GKV_OK;
    if (!kv->gate.joined)
        turn_away(kv, &calls->core.error);
    pump(kv);
}

/* ---- Requests ---- */

static void let_in(gkv *kv, gkv_request *r)
{
    list_remove(&r->link);
    request_hand_over(kv, r);
}

/* Takes the first request one step further. False if it has to wait for the write to end. */
static bool advance_write(gkv *kv, gkv_request *r)
{
    gate *g = &kv->gate;
    intent *wish = &r->intent;
    bool alone = wish->action != ACTION_WRITE;
    fault why;
    if (g->phase == GATE_SHUT) {
        g->alone = alone;
        g->looked_twice = g->joined = false;
        g->news = 0;
        begin_write(kv);
    } else if (!g->holds && (!list_empty(&g->finished) || (alone && !g->alone))) {
        return false;
    } else if (wish->holds >= 0 && check_condition(kv, &g->found, wish->action, &why) != GKV_OK) {
        turn_away(kv, &why);
    } else if (wish->creates && lacks_job(g)) {
        confirm(kv, (confirmation){g->id, g->found.all.birth_offer}, after_making_job);
    } else if (must_join(kv, wish)) {
        confirm(kv, (confirmation){g->id}, after_joining);
    } else {
        g->news |=
            wish->action == ACTION_WRITE && wish->holds >= 0 && !lacks_job(g) ? CONFIRM_TOUCHED : 0;
        g->holds += wish->holds;
        g->active++;
        wish->active = true;
        let_in(kv, r);
    }
    return true;
}

static void pump(gkv *kv)
{
    gate *g = &kv->gate;
    for (gkv_request *r;
         g->phase != GATE_ASKING && (r = LIST_HEAD_OF(&g->queued, gkv_request, link));) {
        if (r->intent.action == ACTION_READ || kv->failed || g->announced)
            let_in(kv, r);
        else if (!is_observer(kv))
            confirm(kv, (confirmation){kv->run, 0, CONFIRM_WITNESSED | CONFIRM_TOUCHED},
                    after_announcing);
        else if (!advance_write(kv, r))
            break;
    }
    if (g->phase == GATE_OPEN && g->active == 0 && g->holds == 0)
        end_write(kv);
    if (g->phase == GATE_SHUT && kv->failed) {
        complete_finished(kv, &kv->failure);
        LIST_EACH (gkv_request, r, &g->queued, link)
            let_in(kv, r);
    }
}

/* A write, or a wait for a version, goes on from what its caller knows of the job. */
static bool relies_on_job(const gkv_request *r)
{
    EACH_OP (o, &r->core)
        if (o->kind == GKV_PULL && o->args.flags & GKV_NEWER)
            return true;
    return r->intent.action != ACTION_READ;
}

void gate_admit(gkv *kv, gkv_request *r)
{
    if (kv->gate.job_replaced && !kv->failed && relies_on_job(r)) {
        kv->gate.job_replaced = false;
        fault_format(&r->core.error, GKV_E_DATA,
                     "job '%s' was lost or replaced while this observer was cut off, so this call "
                     "did nothing: repeat it if it is meant for the job as it is now",
                     kv->settings.job);
        list_append(&kv->completed, &r->link);
        return;
    }
    if (r->intent.action == ACTION_READ && list_empty(&kv->gate.queued)) {
        request_hand_over(kv, r);
        return;
    }
    list_append(&kv->gate.queued, &r->link);
    pump(kv);
}

bool gate_lets_out(gkv *kv, gkv_request *r)
{
    gate *g = &kv->gate;
    if (!r->intent.active)
        return true;
    r->intent.active = false;
    g->active--;
    bool waits = g->holds == 0;
    if (waits)
        list_append(&g->finished, &r->link);
    pump(kv);
    return !waits;
}

void gate_cancel_all(gkv *kv)
{
    LIST_EACH (gkv_request, r, &kv->gate.queued, link)
        r->core.cancelled = true;
}

bool gate_is_idle(const gkv *kv)
{
    return kv->gate.phase != GATE_ASKING && list_empty(&kv->gate.queued) &&
           list_empty(&kv->gate.finished);
}

static gkv_status pass(gkv *kv, intent wish, fault *err)
{
    gkv_request *r;
    TRY(request_new_blank(kv, OP_SETTLE, 1, &r, err));
    r->intent = wish;
    return calls_execute(r, NULL, err);
}

gkv_status gate_hold(gkv *kv, job_action action, fault *err)
{
    return pass(kv, (intent){action, .holds = 1}, err);
}

gkv_status gate_release(gkv *kv, uint32_t news, gkv_status status, fault *err)
{
    driver_claim(&kv->driver);
    kv->gate.news |= news;
    driver_release(&kv->driver);
    fault why;
    if (pass(kv, (intent){ACTION_WRITE, .holds = -1}, &why) == GKV_OK)
        return status;
    client_fail(kv, &why, 0);
    return status != GKV_OK ? status : (*err = why).status;
}

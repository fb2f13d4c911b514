#include "shard/routes.h"

#include "shard/access.h"
#include "shard/adjust.h"
#include "shard/admin.h"
#include "shard/bundle.h"
#include "shard/checkpoint.h"
#include "shard/clip.h"
#include "shard/collective.h"
#include "shard/contribute.h"
#include "shard/declare.h"
#include "shard/following.h"
#include "shard/inspect.h"
#include "shard/members.h"
#include "shard/pin.h"
#include "shard/publishing.h"
#include "shard/restore.h"
#include "shard/row_changes.h"
#include "shard/rows.h"
#include "shard/standing.h"

typedef enum sender {
    FROM_ANYONE,
    FROM_READER, /* anyone in a job */
    FROM_WRITER, /* a member, or an observer that may write, between runs */
    FROM_MEMBER, /* of the live run, and not excused from it */
    FROM_RELAY,  /* a member, even one that drains or has left */
    FROM_AUTHOR, /* anyone who could be a writer */
    FROM_ADMIN,
    FROM_RESTORER, /* a member, or an observer that writes alone or has a job of its own */
} sender;

/* A frame that breaks the protocol always costs its connection. Otherwise: */
typedef enum penalty {
    REFUSE,   /* the request */
    DISMISS,  /* the client */
    FAIL_RUN, /* since a contribution would be lost */
} penalty;

typedef struct route {
    gkv_status (*handle)(message *m, fault *err);
    sender from;
    penalty on_failure;
    effect on_job;
    uint32_t since_version;
} route;

static const route routes[FRAME_TYPE_LIMIT] = {
    [FRAME_FAIL] = {handle_fail, FROM_ANYONE, REFUSE, STANDS_ASIDE},
    [FRAME_DECLARE] = {handle_declare, FROM_WRITER},
    [FRAME_CREATE] = {handle_create, FROM_WRITER},
    [FRAME_COMMIT] = {handle_commit, FROM_READER},
    [FRAME_DELETE] = {handle_delete, FROM_WRITER, REFUSE, ALTERS},
    [FRAME_CONFIGURE] = {handle_configure, FROM_WRITER, FAIL_RUN, ALTERS},
    [FRAME_SET] = {handle_set, FROM_WRITER, REFUSE, ALTERS},
    [FRAME_OPEN] = {handle_open, FROM_MEMBER, FAIL_RUN},
    [FRAME_PUSH] = {handle_push, FROM_MEMBER, FAIL_RUN, ALTERS},
    [FRAME_PULL] = {handle_pull, FROM_READER},
    [FRAME_FETCH] = {handle_fetch, FROM_READER, .since_version = 2},
    [FRAME_UNPIN] = {handle_unpin, FROM_READER, .since_version = 2},
    [FRAME_BUNDLE] = {handle_bundle, FROM_RELAY, FAIL_RUN, ALTERS, 2},
    [FRAME_CLIP] = {handle_clip, FROM_RELAY, FAIL_RUN, ALTERS, 2},
    [FRAME_PUSH_ROWS] = {handle_push, FROM_MEMBER, FAIL_RUN, ALTERS},
    [FRAME_PULL_ROWS] = {handle_rows, FROM_READER},
    [FRAME_SET_ROWS] = {handle_rows, FROM_WRITER, REFUSE, ALTERS},
    [FRAME_DELETE_ROWS] = {handle_rows, FROM_WRITER, REFUSE, ALTERS},
    [FRAME_SCAN] = {handle_scan, FROM_READER},
    [FRAME_CHANGES] = {handle_changes, FROM_READER, .since_version = 2},
    [FRAME_JOIN] = {handle_join, FROM_ANYONE, DISMISS},
    [FRAME_ENTER] = {handle_enter, FROM_ANYONE},
    [FRAME_DRAIN] = {handle_drain, FROM_MEMBER},
    [FRAME_LEAVE] = {handle_leave, FROM_MEMBER},
    [FRAME_ESTABLISH] = {handle_establish, FROM_READER},
    [FRAME_MEND] = {handle_mend, FROM_WRITER},
    [FRAME_WHY] = {handle_why, FROM_ANYONE, REFUSE, STANDS_ASIDE},
    [FRAME_LIST] = {handle_list, FROM_READER},
    [FRAME_SUMMARIZE] = {handle_summarize, FROM_READER},
    [FRAME_JOBS] = {handle_jobs, FROM_ANYONE, REFUSE, STANDS_ASIDE},
    [FRAME_DROP] = {handle_drop, FROM_ADMIN},
    [FRAME_EVICT] = {handle_evict, FROM_ADMIN, REFUSE, STANDS_ASIDE},
    [FRAME_REPORT] = {handle_report, FROM_ANYONE, REFUSE, STANDS_ASIDE, .since_version = 2},
    [FRAME_BEGIN_WRITE] = {handle_begin_write, FROM_AUTHOR, .since_version = 2},
    [FRAME_CONFIRM] = {handle_confirm, FROM_AUTHOR, .since_version = 2},
    [FRAME_DESCRIBE] = {handle_describe, FROM_MEMBER, .since_version = 2},
    [FRAME_OFFER] = {handle_for_relay, FROM_READER, FAIL_RUN, .since_version = 2},
    [FRAME_SHARE] = {handle_for_relay, FROM_READER, FAIL_RUN, .since_version = 2},
    [FRAME_EXCUSE] = {handle_for_relay, FROM_READER, FAIL_RUN, .since_version = 2},
    [FRAME_RETURN] = {handle_for_relay, FROM_READER, FAIL_RUN, .since_version = 2},
    [FRAME_CUT] = {handle_cut, FROM_WRITER},
    [FRAME_AWAIT] = {handle_await, FROM_READER},
    [FRAME_CATALOG] = {handle_catalog, FROM_READER},
    [FRAME_VERIFY] = {handle_verify, FROM_READER},
    [FRAME_LOAD] = {handle_load, FROM_RESTORER},
    [FRAME_INSTALL] = {handle_install, FROM_RESTORER},
    [FRAME_PRUNE] = {handle_prune, FROM_WRITER},

    [FRAME_LOOK] = {handle_look, FROM_READER, .since_version = 2},
    [FRAME_DRAFT] = {handle_draft, FROM_AUTHOR, .since_version = 2},
    [FRAME_STAGE] = {handle_stage, FROM_AUTHOR, .since_version = 2},
    [FRAME_SEAL] = {handle_seal, FROM_AUTHOR, .since_version = 2},
    [FRAME_PROMOTE] = {handle_promote, FROM_AUTHOR, .since_version = 2},
    [FRAME_READ] = {handle_read, FROM_READER, .since_version = 2},
    [FRAME_PUBLICATIONS] = {handle_publications, FROM_READER, .since_version = 2},
    [FRAME_UNPUBLISH] = {handle_unpublish, FROM_AUTHOR, .since_version = 2},
};

effect route_effect(const frame *f)
{
    return routes[f->type].on_job;
}

static sender sender_of(const frame *f)
{
    /* A set has been allowed or refused with its first frame. */
    bool sets = f->type == FRAME_SET || f->type == FRAME_SET_ROWS || f->type == FRAME_DELETE_ROWS;
    bool reads =
        (f->type == FRAME_DECLARE && f->flags & FLAG_LOOKUP) || (sets && !(f->flags & FLAG_FIRST));
    if (f->type == FRAME_OPEN && f->flags & FLAG_RELAYED)
        return FROM_RELAY;
    return reads ? FROM_READER : routes[f->type].from;
}

static gkv_status check_sender(const peer *p, const frame *f, fault *err)
{
    sender needed = sender_of(f);
    if (needed != FROM_ANYONE && !p->job)
        return fault_protocol(err, "a frame of type %u before entering a job", f->type);
    if (needed == FROM_RESTORER)
        needed = p->job->is_view ? FROM_READER : p->write.alone ? FROM_WRITER : FROM_MEMBER;
    if ((needed == FROM_RELAY && !p->run) ||
        (needed == FROM_MEMBER && (!p->run || p->run->members[p->rank].state != MEMBER_ACTIVE)))
        return fault_protocol(err, "a frame of type %u from outside the run", f->type);
    if (needed == FROM_ADMIN && p->rights.role < GRANT_ADMIN)
        return fault_set(
            err, GKV_E_DENIED,
            "credential '%s' is not an admin's, which 'gradkv keygen --role admin' makes",
            p->rights.name);
    if ((needed != FROM_WRITER && needed != FROM_AUTHOR) || p->run)
        return GKV_OK;
    if (p->job->is_view)
        return fault_set(err, GKV_E_UNSUPPORTED, "a checkpoint cannot be written to");
    if (p->rights.role < GRANT_WRITE)
        return fault_set(err, GKV_E_DENIED, "credential '%s' may only read", p->rights.name);
    if (needed == FROM_AUTHOR || p->write.serial)
        return GKV_OK;
    return job_check_action(p->job, p, f->type == FRAME_CUT ? ACTION_CHECKPOINT : ACTION_WRITE,
                            err);
}

/* Keeps what recovery needs to know. A run that fails before it has changed any key, as when its
 * ranks declare the wrong model, gives no cause for a rollback. */
static void note_effect(const peer *p, const frame *f)
{
    job *j = p->job;
    if (routes[f->type].on_job != ALTERS ||
        ((f->type == FRAME_SET || f->type == FRAME_PUSH || f->type == FRAME_BUNDLE) &&
         !(f->flags & FLAG_FIRST)))
        return;
    history h = j->slot.history;
    bool is_news = !h.touched || (p->run && !h.failed);
    const part *target =
        is_news || j->restoring.installed.sequence ? map_get(&j->parts, f->key) : NULL;
    if (!target || !target->data || (!target->data->ready && p->run && !is_state_key(target->name)))
        return;
    if (part_is_key(target) || codec_feeds_back(target->data->spec.pull_codec))
        j->restoring.installed = (generation){0};
    h.touched = true;
    h.failed |= p->run != NULL;
    if (is_news && part_is_key(target) && !is_state_key(target->name))
        job_rewrite_history(j, h);
}

static void penalize(peer *p, const frame *f, const fault *why)
{
    penalty cost = routes[f->type].on_failure;
    if (p->job)
        p->job->stats.refused_requests++;
    if (cost == DISMISS && !p->run)
        peer_dismiss(p, why);
    else if (cost == FAIL_RUN && p->job && p->run)
        job_fail(p->job, why);
    else
        peer_refuse(p, f, why);
}

gkv_status route_frame(peer *from, const frame *f, slice *payload, fault *err)
{
    if (!routes[f->type].handle || routes[f->type].since_version > from->version)
        return fault_protocol(err, "a frame of type %u, which is not for a server", f->type);
    if (f->flags & FLAG_RECEIPT)
        outbox_add(&from->out, &(frame){FRAME_RECEIPT}, NULL);
    message m = {from, from->job, f, payload, reader_of(payload->data, payload->len)};
    gkv_status status = check_sender(from, f, err);
    if (status == GKV_OK) {
        note_effect(from, f);
        status = routes[f->type].handle(&m, err);
    }
    if (status == GKV_OK || status == GKV_E_PROTOCOL)
        return status;
    penalize(from, f, err);
    return GKV_OK;
}

#include "client/lib/control/recovery.h"

#include "base/clock.h"
#include "base/map.h"
#include "client/lib/control/catalog.h"
#include "client/lib/control/reports.h"
#include "client/lib/control/state.h"
#include "client/lib/keys.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* What the parts of one key were found at. */
typedef struct finding {
    list link;
    uint64_t id, newest, steps;
    uint32_t birth;
    bool torn;
    char name[];
} finding;

typedef struct survey {
    map by_id;
    list findings;
} survey;

static gkv_status note_part(void *arg, const part_info *info, fault *err)
{
    survey *s = arg;
    uint64_t id = key_id(info->name);
    finding *f = map_get(&s->by_id, id);
    if (!f) {
        f = calloc(1, sizeof *f + strlen(info->name) + 1);
        if (!f || !map_put(&s->by_id, id, f)) {
            free(f);
            return fault_no_memory(err);
        }
        *f = (finding){.id = id, .newest = info->version, .birth = info->birth};
        memcpy(f->name, info->name, strlen(info->name) + 1);
        list_append(&s->findings, &f->link);
    }
    if (info->birth == f->birth) {
        f->torn |= info->torn != TORN_NOT || info->version != f->newest;
        f->newest = max_u64(f->newest, info->version);
        f->steps = max_u64(f->steps, info->steps);
    }
    return GKV_OK;
}

static gkv_status mend(gkv *kv, const survey *s, fault *err)
{
    enum { MOST_NAMED = 10 };
    char names[FAULT_MESSAGE_BYTES] = "";
    size_t count = 0;
    LIST_EACH (finding, f, &s->findings, link) {
        if (!f->torn)
            continue;
        TRY(call_all(kv, every_shard(kv),
                     (frame){FRAME_MEND, .key = f->id, .steps = f->steps, .version = f->newest},
                     NULL, NULL, err));
        if (count++ < MOST_NAMED)
            text_append(names, sizeof names, "%s'%s'", *names ? ", " : "", f->name);
    }
    if (count > 0)
        log_warn(&kv->log, "job '%s' goes on from %zu key%s caught in the middle of a round: %s%s",
                 kv->settings.job, count, count == 1 ? "" : "s", names,
                 count > MOST_NAMED ? ", ..." : "");
    return call_all(kv, every_shard(kv), (frame){FRAME_MEND}, NULL, NULL, err);
}

gkv_status mend_keys(gkv *kv, fault *err)
{
    survey s = {0};
    list_init(&s.findings);
    gkv_status status = list_parts(kv, "*", FLAG_ALL_PARTS, note_part, &s, err);
    if (status == GKV_OK)
        status = mend(kv, &s, err);
    LIST_EACH (finding, f, &s.findings, link)
        free(f);
    map_fini(&s.by_id);
    return status;
}

static gkv_status count_key(void *arg, const part_info *info, fault *err)
{
    (void)info, (void)err;
    ++*(uint64_t *)arg;
    return GKV_OK;
}

static gkv_status tell_of_rollback(gkv *kv, condition *found, const catalog_entry *installed,
                                   uint64_t rounds_lost, fault *err)
{
    char discarded[64] = "whatever came after it";
    if (found->all.keys > 0 || rounds_lost > 0)
        snprintf(discarded, sizeof discarded, "%" PRIu64 " round%s", rounds_lost,
                 rounds_lost == 1 ? "" : "s");
    uint64_t now_s = clock_read_us(CLOCK_REALTIME) / 1000000;
    log_warn(&kv->log, "job '%s' goes back to checkpoint %s, of %" PRIu64 " s ago, and discards %s",
             kv->settings.job, generation_text(installed->generation).text,
             now_s - min_u64(now_s, installed->written_s), discarded);
    found->all.keys = 0;
    return list_parts(kv, "*", 0, count_key, &found->all.keys, err);
}

static gkv_status empty_job(gkv *kv, condition *found, fault *err)
{
    found->all.keys = 0;
    return install_generation(kv, (generation){0}, false, &(uint64_t){0}, err);
}

/* `*done` says whether the job now is as a checkpoint had it. With `own_only`, that must be one
 * that this launch has taken. */
static gkv_status roll_back(gkv *kv, condition *found, bool own_only, bool *done, fault *err)
{
    const settings *s = &kv->settings;
    catalog c;
    const catalog_entry *installed = NULL;
    uint64_t rounds_lost;
    gkv_status status = catalog_read(kv, &c, err);
    if (status == GKV_OK && c.count > 0 && s->if_exists == IF_EXISTS_FAIL && !is_observer(kv))
        status =
            fault_set(err, GKV_E_EXISTS, "job '%s' has checkpoints, and if_exists=fail", s->job);
    if (status == GKV_OK)
        status = install_newest(kv, &c, false, &installed, &rounds_lost, err);
    *done = installed != NULL;
    if (installed && own_only)
        status = state_is_of_this_launch(kv, done, err);
    if (installed && status == GKV_OK)
        status = *done ? tell_of_rollback(kv, found, installed, rounds_lost, err)
                       : empty_job(kv, found, err);
    catalog_fini(&c);
    return status;
}

/* The shards have emptied their memory already. A launcher that starts the ranks again gives them
 * the same options, and does not mean them to lose what they have done so far. */
static gkv_status replace_job(gkv *kv, condition *found, fault *err)
{
    bool resumed = false;
    gkv_status status =
        kv->settings.launch.restarts > 0 ? roll_back(kv, found, true, &resumed, err) : GKV_OK;
    if (resumed || (status != GKV_OK && status != GKV_E_DATA && status != GKV_E_MISMATCH))
        return status;
    writer body = {0};
    put_generation(&body, (generation){UINT64_MAX, UINT32_MAX});
    return call_all(kv, every_server(kv), (frame){FRAME_PRUNE}, &body, NULL, err);
}

static gkv_status do_without_checkpoint(gkv *kv, condition *found, job_action action, fault *err)
{
    verdict v = condition_verdict(found->kind, action);
    if (v == VERDICT_ROLL_BACK_OR_MEND)
        return mend_keys(kv, err);
    explain_condition(kv, found, action, err);
    if (v == VERDICT_ROLL_BACK_OR_REFUSE && found->all.touched)
        return err->status;
    if (v == VERDICT_ROLL_BACK_OR_REFUSE)
        log_warn(&kv->log,
                 "a server has lost its part of job '%s', which starts afresh since it had not "
                 "been updated",
                 kv->settings.job);
    else if (found->all.forgotten)
        log_warn(
            &kv->log,
            "job '%s' was lost when its servers crashed, and has no checkpoint: it starts empty",
            kv->settings.job);
    bool alike = v == VERDICT_ROLL_BACK_OR_EMPTY && found->all.birth;
    return alike ? GKV_OK : empty_job(kv, found, err);
}

/* `err` says why no checkpoint will do. */
static gkv_status explain_dead_end(gkv *kv, const condition *found, job_action action, fault *err)
{
    fault loss;
    explain_condition(kv, found, action, &loss);
    return fault_set(err, GKV_E_DATA, "%s; %s", err->message, loss.message);
}

gkv_status put_in_order(gkv *kv, condition *found, job_action action, fault *err)
{
    verdict v = condition_verdict(found->kind, action);
    bool durable = found->all.durable && !kv->settings.temporary, done = false;
    if (durable && action == ACTION_OPEN && kv->settings.if_exists == IF_EXISTS_REPLACE)
        return replace_job(kv, found, err);
    if (v == VERDICT_GO)
        return GKV_OK;
    if (v == VERDICT_REFUSE || v == VERDICT_WAIT)
        return explain_condition(kv, found, action, err);
    gkv_status status = durable ? roll_back(kv, found, false, &done, err) : GKV_OK;
    if (status == GKV_E_DATA && v == VERDICT_ROLL_BACK_OR_MEND && !kv->failed)
        log_warn(&kv->log, "%s", err->message);
    else if (status == GKV_E_DATA && v == VERDICT_ROLL_BACK_OR_REFUSE && !kv->failed)
        return explain_dead_end(kv, found, action, err);
    else if (status != GKV_OK || done)
        return status;
    return do_without_checkpoint(kv, found, action, err);
}

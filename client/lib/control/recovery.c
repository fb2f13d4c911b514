#include "client/lib/control/recovery.h"

#include "base/clock.h"
#include "base/map.h"
#include "client/lib/control/catalog.h"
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
        f->torn |= info->torn || info->version != f->newest;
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

static gkv_status roll_back(gkv *kv, job_state *found, const catalog *c, bool *done, fault *err)
{
    const catalog_entry *installed;
    uint64_t rounds_lost;
    TRY(install_newest(kv, c, false, &installed, &rounds_lost, err));
    *done = installed != NULL;
    if (!installed)
        return GKV_OK;
    char discarded[64] = "whatever came after it";
    if (found->keys > 0 || rounds_lost > 0)
        snprintf(discarded, sizeof discarded, "%" PRIu64 " round%s", rounds_lost,
                 rounds_lost == 1 ? "" : "s");
    uint64_t now_s = clock_read_us(CLOCK_REALTIME) / 1000000;
    log_warn(&kv->log, "job '%s' goes back to checkpoint %s, of %" PRIu64 " s ago, and discards %s",
             kv->settings.job, generation_text(installed->generation).text,
             now_s - min_u64(now_s, installed->written_s), discarded);
    found->keys = 0;
    return list_parts(kv, "*", 0, count_key, &found->keys, err);
}

static gkv_status erase_checkpoints(gkv *kv, fault *err)
{
    writer body = {0};
    put_generation(&body, (generation){UINT64_MAX, UINT32_MAX});
    return call_all(kv, every_server(kv), (frame){FRAME_PRUNE}, &body, NULL, err);
}

/* `*done` says whether the job now is as a checkpoint had it. */
static gkv_status consult_checkpoints(gkv *kv, job_state *found, const fault *lost, bool *done,
                                      fault *err)
{
    const settings *s = &kv->settings;
    if (s->if_exists == IF_EXISTS_REPLACE)
        return erase_checkpoints(kv, err);
    bool blank = found->keys == 0 && !found->touched;
    if (!lost && found->clean && !blank)
        return GKV_OK;
    catalog c;
    gkv_status status = catalog_read(kv, &c, err);
    if (status == GKV_OK && c.count > 0 && s->if_exists == IF_EXISTS_FAIL)
        status =
            fault_set(err, GKV_E_EXISTS, "job '%s' has checkpoints, and if_exists=fail", s->job);
    if (status == GKV_OK)
        status = roll_back(kv, found, &c, done, err);
    catalog_fini(&c);
    if (status != GKV_E_DATA || lost || blank)
        return status;
    log_warn(&kv->log, "%s", err->message);
    return GKV_OK;
}

gkv_status recover(gkv *kv, job_state *found, const fault *lost, fault *err)
{
    bool done = false;
    if (kv->durable && !kv->settings.temporary)
        TRY(consult_checkpoints(kv, found, lost, &done, err));
    if (done)
        return GKV_OK;
    if (lost && found->touched)
        return (*err = *lost).status;
    if (lost) {
        log_warn(&kv->log,
                 "a server has lost its part of job '%s', which starts afresh since it had "
                 "not been updated",
                 kv->settings.job);
        found->keys = 0;
        return install_generation(kv, (generation){0}, false, &(uint64_t){0}, err);
    }
    return found->clean ? GKV_OK : mend_keys(kv, err);
}

gkv_status view_checkpoint(gkv *kv, fault *err)
{
    const char *wanted = kv->settings.checkpoint;
    catalog c;
    const catalog_entry *chosen = NULL;
    uint64_t rounds_lost;
    gkv_status status = catalog_read(kv, &c, err);
    if (status == GKV_OK && strcmp(wanted, "latest") == 0)
        status = install_newest(kv, &c, false, &chosen, &rounds_lost, err);
    for (size_t i = 0; status == GKV_OK && !chosen && i < c.count; i++) {
        if (strcmp(generation_text(c.entries[i].generation).text, wanted) == 0) {
            chosen = &c.entries[i];
            status = install_generation(kv, chosen->generation, false, &rounds_lost, err);
        }
    }
    if (status == GKV_OK && !chosen)
        status = fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no checkpoint %s", kv->settings.job,
                           strcmp(wanted, "latest") == 0 ? "yet" : wanted);
    catalog_fini(&c);
    return status;
}

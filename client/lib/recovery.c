/* Going on from what a failure left behind. */
#include "base/map.h"
#include "base/text.h"
#include "client/lib/client.h"

#include <stdlib.h>

/* What the parts of one key were found at. */
typedef struct finding {
    list link;
    uint64_t id, newest;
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
        TRY(call_shards(kv, 0, (frame){FRAME_MEND, .key = f->id, .version = f->newest}, NULL, NULL,
                        err));
        if (count++ < MOST_NAMED)
            text_append(names, sizeof names, "%s'%s'", *names ? ", " : "", f->name);
    }
    if (count > 0)
        log_warn(&kv->log, "job '%s' goes on from %zu key%s caught in the middle of a round: %s%s",
                 kv->settings.job, count, count == 1 ? "" : "s", names,
                 count > MOST_NAMED ? ", ..." : "");
    return call_shards(kv, 0, (frame){FRAME_MEND}, NULL, NULL, err);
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

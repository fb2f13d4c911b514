#include "client/lib/publish/commit.h"

#include "base/clock.h"
#include "base/text.h"

static gkv_status look_everywhere(const aside *a, uint64_t *last_serial, bool *has_version,
                                  fault *err)
{
    gkv_request *r;
    TRY(look_new(a, every_shard(a->kv), 0, NULL, &r, err));
    TRY(calls_execute(r, &r, err));
    gkv_status status = GKV_OK;
    *last_serial = 0;
    for (size_t i = 0; status == GKV_OK && i < r->core.count; i++) {
        sighting seen;
        reader reply = reply_of(r, i);
        status = get_sighting(&reply, &seen, err);
        *last_serial = max_u64(*last_serial, seen.last_serial);
        *has_version |= seen.current.serial != 0;
    }
    gkv_request_free(r);
    return status;
}

gkv_status reach_servers(aside *a, uint64_t *last_serial, fault *err)
{
    uint64_t deadline_us = clock_now_us() + a->parent->settings.connect_timeout_us;
    for (int tries = 1;; tries++) {
        bool was_open = a->kv != NULL, has_version = false;
        gkv_status status = aside_open(a, deadline_us, err);
        if (status == GKV_OK)
            status = look_everywhere(a, last_serial, &has_version, err);
        /* The job may have been dropped and made anew with a map, which only a new aside finds. */
        if (status == GKV_OK && was_open && !has_version && a->kv->in_cluster && !a->kv->roaming) {
            aside_close(a);
            continue;
        }
        if (!is_passing(status) || (tries > 1 && clock_now_us() >= deadline_us))
            return status;
        if (tries == 2)
            log_warn(&a->parent->log, "publication '%s' waits for its servers: %s", a->name,
                     err->message);
        TRY(aside_pause(a, deadline_us, err));
    }
}

/* To the home, or to all the other shards. */
static gkv_status call_with_info(const aside *a, bool home, frame_type type,
                                 const edition_info *info, gkv_request **replies, fault *err)
{
    uint32_t home_index = aside_home(a);
    audience to = home ? (audience){home_index, 1} : (audience){0, shard_count(a->kv) - 1};
    writer body = {0};
    put_edition_info(&body, info);
    gkv_request *r;
    TRY(calls_new(a->kv, to, (frame){type, .serial = info->serial}, &body, &r, err));
    EACH_OP (o, &r->core)
        o->call.shard += !home && o->call.shard >= home_index;
    return calls_execute(r, replies, err);
}

/* `*begun` gets what the shards have begun, which has no serial if one of them could not yet. */
static gkv_status try_draft(const aside *a, bool home, const edition_info *wanted,
                            edition_info *begun, fault *err)
{
    gkv_request *r;
    TRY(call_with_info(a, home, FRAME_DRAFT, wanted, &r, err));
    gkv_status status = GKV_OK;
    *begun = *wanted;
    for (size_t i = 0; status == GKV_OK && begun->serial && i < r->core.count; i++) {
        reader reply = reply_of(r, i);
        *begun = get_edition_info(&reply);
        status = check_read(&reply, "draft", err);
    }
    gkv_request_free(r);
    return status;
}

static gkv_status draft_on(const aside *a, bool home, edition_info *info, fault *err)
{
    uint64_t patience_us = a->parent->settings.stall_timeout_us;
    for (uint64_t deadline_us = clock_now_us() + patience_us; clock_now_us() < deadline_us;) {
        edition_info begun;
        TRY(try_draft(a, home, info, &begun, err));
        if (begun.serial) {
            *info = begun;
            return GKV_OK;
        }
        TRY(aside_pause(a, deadline_us, err));
    }
    return fault_set(err, GKV_E_TIMEOUT,
                     "gave up after %s (stall_timeout) on a server's disk, which is still writing "
                     "an earlier version",
                     text_duration(patience_us).text);
}

/* The home first: from then on, no other publisher's draft can be committed. */
gkv_status draft_edition(const aside *a, uint64_t last_serial, edition_info *info, fault *err)
{
    *info = (edition_info){last_serial + 1};
    TRY(draft_on(a, true, info, err));
    return draft_on(a, false, info, err);
}

gkv_status commit_edition(const aside *a, const edition_info *info, fault *err)
{
    TRY(call_with_info(a, false, FRAME_SEAL, info, NULL, err));
    if (call_with_info(a, true, FRAME_SEAL, info, NULL, err) != GKV_OK)
        return a->kv->failed ? fault_prefix(err, "the version may or may not count") : err->status;
    fault ignored; /* the next version does it too, and it only frees the one before */
    call_with_info(a, false, FRAME_PROMOTE, info, NULL, &ignored);
    return GKV_OK;
}

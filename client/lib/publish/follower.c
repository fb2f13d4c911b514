/* A follower: waiting for a version, pinning it on every shard, and getting it. */
#include "base/clock.h"
#include "client/lib/errors.h"
#include "client/lib/publish/selection.h"

#include <inttypes.h>
#include <stdlib.h>

struct gkv_follower {
    aside aside;
    wishes wishes;
    download download;
    edition_info held;      /* the last that it has fetched */
    uint64_t passed_serial; /* of an edition that it cannot have */
    fault trouble;          /* why, or why the servers are out of reach; GKV_OK if neither */

    selection selection;
    gkv_fetched fetched; /* with no version unless the copy is all of that one */
};

static void free_follower(aside *a)
{
    gkv_follower *f = CONTAINER_OF(a, gkv_follower, aside);
    aside_fini(a);
    wishes_fini(&f->wishes);
    download_fini(&f->download);
    selection_fini(&f->selection);
    free(f);
}

gkv_status gkv_follow(gkv *kv, const char *name, const gkv_slice *slices, size_t count,
                      uint32_t flags, gkv_follower **follower)
{
    fault *err = thread_fault();
    if (!follower)
        return fault_set(err, GKV_E_INVALID, "gkv_follow needs somewhere to put the follower");
    *follower = NULL;
    gkv_follower *f = calloc(1, sizeof *f);
    if (!f)
        return fault_no_memory(err);
    gkv_status status = aside_init(&f->aside, kv, name, err);
    if (status == GKV_OK)
        status = wishes_init(&f->wishes, slices, count, flags, err);
    if (status != GKV_OK) {
        free_follower(&f->aside);
        return status;
    }
    if (kv->settings.temporary && kv->size == 1)
        log_warn(&kv->log,
                 "following '%s' in a temporary job of its own: to follow another program, give "
                 "job=NAME role=observer",
                 name);
    pthread_mutex_lock(&kv->asides.lock);
    aside_register(&f->aside, free_follower);
    pthread_mutex_unlock(&kv->asides.lock);
    *follower = f;
    return GKV_OK;
}

void gkv_follower_free(gkv_follower *follower)
{
    if (follower && client_check(follower->aside.parent, &(fault){0}) == GKV_OK)
        free_follower(&follower->aside);
}

void gkv_follower_on_progress(gkv_follower *follower,
                              void (*progress)(void *arg, uint64_t done_bytes, uint64_t all_bytes),
                              void *arg)
{
    follower->download.progress = progress;
    follower->download.progress_arg = arg;
}

/* ---- Finding a version ---- */

static gkv_status read_sighting(const gkv_request *r, size_t index, sighting *seen, fault *err)
{
    reader reply = reply_of(r, index);
    return get_sighting(&reply, seen, err);
}

static gkv_status look(const gkv_follower *f, audience to, unsigned how, gkv_request **replies,
                       fault *err)
{
    gkv_request *r;
    TRY(look_new(&f->aside, to, how, &f->held, &r, err));
    return calls_execute(r, replies, err);
}

static audience home_of(const gkv_follower *f)
{
    return (audience){aside_home(&f->aside), 1};
}

static gkv_status look_home(const gkv_follower *f, edition_info *newest, fault *err)
{
    gkv_request *r;
    sighting seen;
    TRY(look(f, home_of(f), 0, &r, err));
    gkv_status status = read_sighting(r, 0, &seen, err);
    gkv_request_free(r);
    *newest = seen.current;
    return status;
}

/* A look that is left waiting is answered with the next. */
static gkv_status await_change(const gkv_follower *f, uint64_t serial, uint64_t deadline_us,
                               fault *err)
{
    uint64_t now_us = clock_now_us();
    if (now_us >= deadline_us)
        return GKV_E_PENDING;
    gkv_request *r;
    TRY(look_new(&f->aside, home_of(f), LOOK_WAITS, &f->held, &r, err));
    r->core.ops->call.frame.serial = serial;
    r->core.ops->call.patient = true;
    request_submit(r);
    double timeout_s = deadline_us == UINT64_MAX ? -1 : (double)(deadline_us - now_us) / 1e6;
    gkv_status status = on_behalf(gkv_wait(r, timeout_s), err);
    gkv_request_free(r);
    return status;
}

/* Warns once for each stretch of trouble. */
static void note_trouble(gkv_follower *f, const fault *why)
{
    if (f->trouble.status != why->status)
        log_warn(&f->aside.parent->log, "publication '%s': %s; its follower waits", f->aside.name,
                 why->message);
    f->trouble = *why;
}

static bool is_news(gkv_follower *f, const edition_info *newest)
{
    if (!newest->serial || newest->serial == f->held.serial || newest->serial == f->passed_serial)
        return false;
    if (newest->history != f->held.history || newest->version > f->held.version)
        return true;
    fault why;
    fault_format(&why, GKV_E_DATA,
                 "its servers have gone back from version %" PRIu64 " to %" PRIu64, f->held.version,
                 newest->version);
    note_trouble(f, &why);
    return false;
}

/* Pins what every shard has at about one instant. `*lacking` gets a server that does not have the
 * home's edition, or UINT32_MAX. */
static gkv_status pin_newest(const gkv_follower *f, edition_info *pinned, uint32_t *lacking,
                             fault *err)
{
    gkv *kv = f->aside.kv;
    gkv_request *r;
    sighting seen;
    TRY(look(f, every_shard(kv), LOOK_PINS, &r, err));
    gkv_status status = read_sighting(r, aside_home(&f->aside), &seen, err);
    *pinned = seen.current;
    *lacking = UINT32_MAX;
    for (uint32_t i = 0; status == GKV_OK && i < shard_count(kv); i++) {
        status = read_sighting(r, i, &seen, err);
        if (seen.current.serial != pinned->serial && seen.sealed.serial != pinned->serial)
            *lacking = seat_of(kv, i).server;
    }
    gkv_request_free(r);
    return status;
}

/* ---- Getting it ---- */

static gkv_status transfer(gkv_follower *f, const edition_info *info, fault *err)
{
    selection next = {0};
    gkv_status status = download_manifest(&f->download, &f->aside, info, &next.manifest, err);
    if (status == GKV_OK)
        status = selection_make(&next, &f->wishes, err);
    if (status == GKV_OK) {
        f->fetched = (gkv_fetched){0};
        status = selection_want_pages(&next, &f->download, err);
    }
    if (status == GKV_OK)
        status = download_pages(&f->download, &f->aside, info->serial, err);
    if (status != GKV_OK) {
        selection_fini(&next);
        return fault_prefix(err, "version %" PRIu64, info->version);
    }
    selection_fini(&f->selection);
    f->selection = next;
    f->held = *info;
    f->fetched =
        (gkv_fetched){info->version, info->history, next.manifest.note, next.manifest.note_bytes,
                      next.tensors,  next.count};
    return GKV_OK;
}

/* A shard that lacks an edition may only have moved on to the next. But if the home had it before
 * the shard was asked, and still has it afterwards, it is lost. */
static gkv_status judge_lack(gkv_follower *f, const edition_info *pinned, uint32_t server,
                             fault *err)
{
    edition_info newest;
    TRY(look_home(f, &newest, err));
    if (newest.serial != pinned->serial)
        return GKV_OK;
    fault why;
    fault_format(&why, GKV_E_DATA, "server %s has lost its part of version %" PRIu64,
                 name_holder(f->aside.kv, server).text, pinned->version);
    note_trouble(f, &why);
    f->passed_serial = pinned->serial;
    return GKV_OK;
}

/* GKV_E_BUSY if it is worth another try at once. */
static gkv_status take_newest(gkv_follower *f, uint64_t seen_serial, fault *err)
{
    edition_info pinned;
    uint32_t lacking;
    TRY(pin_newest(f, &pinned, &lacking, err));
    gkv_status status = GKV_E_BUSY;
    if (lacking == UINT32_MAX && is_news(f, &pinned))
        status = transfer(f, &pinned, err);
    else if (lacking != UINT32_MAX && pinned.serial == seen_serial)
        TRY(judge_lack(f, &pinned, lacking, err));
    if (status == GKV_OK || status == GKV_E_BUSY)
        look(f, every_shard(f->aside.kv), 0, NULL, &(fault){0}); /* which lets the pins go */
    return status;
}

static gkv_status try_fetch(gkv_follower *f, uint64_t deadline_us, fault *err)
{
    if (!f->aside.kv || f->aside.kv->failed)
        f->passed_serial = 0;
    TRY(aside_open(&f->aside, deadline_us, err));
    edition_info newest;
    TRY(look_home(f, &newest, err));
    if (is_passing(f->trouble.status))
        f->trouble.status = GKV_OK;
    while (!is_news(f, &newest)) {
        TRY(await_change(f, newest.serial, deadline_us, err));
        TRY(look_home(f, &newest, err));
    }
    return take_newest(f, newest.serial, err);
}

static gkv_status fetch(gkv_follower *f, uint64_t deadline_us, fault *err)
{
    for (int tries = 1;; tries++) {
        gkv_status status = try_fetch(f, deadline_us, err);
        if (status == GKV_OK || status == GKV_E_PENDING)
            return status;
        if (status != GKV_E_BUSY)
            aside_close(&f->aside);
        if (status != GKV_E_BUSY && !is_passing(status))
            return status;
        if (tries > 1 && is_passing(status))
            note_trouble(f, err);
        if (tries > 1 && clock_now_us() >= deadline_us)
            return GKV_E_PENDING;
        if (tries > 1 && is_passing(status))
            TRY(aside_pause(&f->aside, deadline_us, err));
    }
}

static gkv_status check_follower(const gkv_follower *f, fault *err)
{
    return f ? GKV_OK : fault_set(err, GKV_E_INVALID, "the follower is NULL");
}

gkv_status gkv_follower_fetch(gkv_follower *follower, double timeout_s, const gkv_fetched **fetched)
{
    fault *err = thread_fault();
    TRY(check_follower(follower, err));
    TRY(client_check_blocking(follower->aside.parent, err));
    bool bounded = timeout_s >= 0 && timeout_s < 1e12;
    fault why;
    gkv_status status =
        fetch(follower, bounded ? clock_now_us() + (uint64_t)(timeout_s * 1e6) : UINT64_MAX, &why);
    aside_count_bytes(&follower->aside);
    if (fetched)
        *fetched = status == GKV_OK ? &follower->fetched : NULL;

    fault *trouble = &follower->trouble;
    if (status == GKV_OK)
        return trouble->status = GKV_OK;
    if (status != GKV_E_PENDING)
        return fault_set(err, status, "publication '%s': %s", follower->aside.name, why.message);
    return fault_set(err, status, "publication '%s' has no %s%s%s", follower->aside.name,
                     follower->held.serial ? "newer version" : "version yet",
                     trouble->status ? ": " : "", trouble->status ? trouble->message : "");
}

gkv_status gkv_follower_apply(gkv_follower *follower, size_t first, void *const *outs, size_t count)
{
    fault *err = thread_fault();
    TRY(check_follower(follower, err));
    const gkv_fetched *fetched = &follower->fetched;
    if (!fetched->version)
        return fault_set(err, GKV_E_INVALID,
                         "publication '%s': there is nothing to apply until a fetch has succeeded",
                         follower->aside.name);
    if (first > fetched->tensor_count || count > fetched->tensor_count - first || (count && !outs))
        return fault_set(err, GKV_E_INVALID,
                         "publication '%s' has %zu tensors, and needs a place or NULL for each",
                         follower->aside.name, fetched->tensor_count);
    for (size_t i = 0; i < count; i++)
        if (outs[i])
            selection_copy(&follower->selection, first + i, &follower->download.copy, outs[i]);
    return GKV_OK;
}

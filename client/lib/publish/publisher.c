#include "client/lib/publish/publisher.h"

#include "base/hash.h"
#include "base/thread.h"
#include "client/lib/errors.h"
#include "client/lib/publish/commit.h"
#include "client/lib/publish/team.h"
#include "client/lib/publish/upload.h"
#include "wire/generation.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Where a box's digests are to go, and those of which pages. */
typedef struct digest_gap {
    size_t at, first_page, count;
} digest_gap;

/* One connection's publisher of one name. Whoever has set `busy` may use all of it. */
typedef struct publisher {
    aside aside;
    atomic_bool busy, busy_with_ranks, interrupted;
    pthread_t thread;
    bool has_thread;
    upload upload;

    /* Of the version under way. */
    team team;
    manifest manifest;
    writer gaps; /* an array */
    writer note;
    fault failure; /* of reading the tensors, which the other ranks have yet to hear of */
    gkv_request *request;
} publisher;

/* ---- Reading the caller's tensors ---- */

typedef struct own_box {
    tensor_box box;
    size_t first_page;
} own_box;

static gkv_status describe_boxes(own_box *boxes, const gkv_named_tensor *tensors, size_t count,
                                 writer *ids, fault *err)
{
    for (size_t i = 0; i < count; i++) {
        tensor_box *box = &boxes[i].box;
        TRY(box_describe(box, &tensors[i], err));
        if (box->run.bytes > 0 && !box->of.data)
            return fault_set(err, GKV_E_INVALID, "tensor '%s' has no data", box->of.name);
        put_u64(ids, box->run.id);
    }
    return GKV_OK;
}

/* The same for the boxes that are one in memory. */
static uint64_t tie_of(const tensor_box *box)
{
    const gkv_named_tensor *t = &box->of;
    uint64_t tie = hash_text(t->dtype, (uintptr_t)t->data);
    tie = hash_bytes(t->start, t->ndim * sizeof *t->start, tie);
    return hash_bytes(t->extent, t->ndim * sizeof *t->extent, tie);
}

static gkv_status add_box(publisher *p, own_box *own, map *ties, fault *err)
{
    tensor_box *box = &own->box;
    const own_box *twin = box->run.bytes ? map_get(ties, tie_of(box)) : NULL;
    if (twin) {
        box->run = twin->box.run;
        own->first_page = twin->first_page;
    } else if (box->run.bytes) {
        TRY(upload_add(&p->upload, &box->run, box->of.data, &own->first_page, err));
        if (!map_put(ties, tie_of(box), own))
            return fault_no_memory(err);
    }
    writer *w = &p->manifest.bytes;
    put_box(w, box);
    digest_gap gap = {w->len, own->first_page, run_pages(&box->run)};
    put_bytes(&p->gaps, &gap, sizeof gap);
    for (size_t i = 0; i < gap.count; i++)
        put_u64(w, 0);
    return w->failed || p->gaps.failed ? fault_no_memory(err) : GKV_OK;
}

static gkv_status add_boxes(publisher *p, own_box *boxes, size_t count, const map *taken,
                            fault *err)
{
    map ties = {0};
    gkv_status status = GKV_OK;
    for (own_box *own = boxes; status == GKV_OK && own < boxes + count; own++)
        if (!map_get(taken, own->box.run.id))
            status = add_box(p, own, &ties, err);
    map_fini(&ties);
    return status;
}

static gkv_status take_note(publisher *p, const void *note, size_t note_bytes, fault *err)
{
    if (note_bytes > GKV_MAX_NOTE_BYTES || (note_bytes > 0 && !note))
        return fault_set(err, GKV_E_INVALID, "a note needs its bytes, and has at most 16 MiB");
    put_bytes(&p->note, note, note_bytes);
    return p->note.failed ? fault_no_memory(err) : GKV_OK;
}

/* Fails only if every rank does. A later failure is kept until the ranks next meet. */
static gkv_status read_tensors(publisher *p, gkv_status status, const gkv_named_tensor *tensors,
                               size_t count, fault *err)
{
    own_box *boxes = calloc(count + 1, sizeof *boxes);
    writer ids = {0};
    map taken = {0};
    if (status == GKV_OK && count > 0 && !tensors)
        status = fault_set(err, GKV_E_INVALID, "the tensors are NULL");
    if (status == GKV_OK)
        status = boxes ? describe_boxes(boxes, tensors, count, &ids, err) : fault_no_memory(err);
    status = team_form(&p->team, status, &ids, &taken, err);
    p->failure.status = GKV_OK;
    if (status == GKV_OK && boxes)
        add_boxes(p, boxes, count, &taken, &p->failure);
    map_fini(&taken);
    writer_fini(&ids);
    free(boxes);
    return status;
}

/* ---- Sending ---- */

static void fill_in_digests(publisher *p)
{
    const digest_gap *gaps = (const digest_gap *)p->gaps.data;
    for (size_t i = 0; i < p->gaps.len / sizeof *gaps; i++) {
        uint64_t *digests = (uint64_t *)(p->manifest.bytes.data + gaps[i].at);
        for (size_t page = 0; page < gaps[i].count; page++)
            digests[page] = upload_page_digest(&p->upload, gaps[i].first_page + page);
    }
}

/* For the leader, which has every rank's boxes. */
static gkv_status begin_edition(publisher *p, uint64_t last_serial, edition_info *info, fault *err)
{
    manifest *m = &p->manifest;
    put_manifest_end(&m->bytes, p->note.data, p->note.len);
    TRY(manifest_parse(m, err));
    page_run run = manifest_run(m->bytes.len);
    gkv_status status = upload_add(&p->upload, &run, m->bytes.data, &(size_t){0}, err);
    upload_digest(&p->upload);
    TRY(status);
    TRY(draft_edition(&p->aside, last_serial, info, err));
    info->tensor_count = m->tensor_count;
    info->tensor_bytes = m->tensor_bytes;
    info->manifest_bytes = m->bytes.len;
    info->manifest_digest = hash_bytes(m->bytes.data, m->bytes.len, 0);
    return GKV_OK;
}

static gkv_status send_version(publisher *p, edition_info *info, fault *err)
{
    const team *t = &p->team;
    uint64_t last_serial = 0;
    upload_digest(&p->upload);
    gkv_status status = (*err = p->failure).status;
    if (status == GKV_OK) {
        fill_in_digests(p);
        status = reach_servers(&p->aside, &last_serial, err);
    }
    status = team_report(t, status, &p->manifest.bytes, err);
    if (status == GKV_OK && team_leads(t))
        status = begin_edition(p, last_serial, info, err);
    TRY(team_announce(t, status, info, err));

    status = upload_send(&p->upload, &p->aside, info->serial, err);
    status = team_report(t, status, &(writer){0}, err);
    if (status == GKV_OK && team_leads(t))
        status = commit_edition(&p->aside, info, err);
    return team_announce(t, status, info, err);
}

/* Completes the request, and leaves the publisher to whoever comes next. */
static void conclude(publisher *p, gkv_status status, fault *err)
{
    if (status != GKV_OK) {
        fault_prefix(err, "publication '%s'", p->aside.name);
        aside_close(&p->aside); /* which ends its draft */
    }
    aside_count_bytes(&p->aside);
    team_fini(&p->team);
    manifest_fini(&p->manifest);
    writer_fini(&p->gaps);
    writer_fini(&p->note);
    gkv_request *r = p->request;
    p->busy_with_ranks = p->busy = false;
    request_conclude(r, status == GKV_OK ? NULL : err);
}

static gkv_status finish_version(publisher *p, fault *err)
{
    edition_info info = {0};
    gkv_status status = send_version(p, &info, err);
    p->request->core.ops->result.version = info.version;
    conclude(p, status, err);
    return status;
}

/* Nobody may be waiting to hear of a failure, so it is logged too. */
static void *finish_in_background(void *arg)
{
    publisher *p = arg;
    fault why;
    interrupt_this_thread_by(&p->interrupted);
    if (finish_version(p, &why) != GKV_OK)
        log_warn(&p->aside.parent->log, "%s", why.message);
    return NULL;
}

/* ---- A connection's publishers ---- */

static bool is_free(void *arg)
{
    return !((publisher *)arg)->busy;
}

static void join_thread(publisher *p)
{
    pthread_mutex_t *lock = &p->aside.parent->asides.lock;
    pthread_mutex_lock(lock); /* it may have finished before its starter has noted it */
    bool has_thread = p->has_thread;
    p->has_thread = false;
    pthread_mutex_unlock(lock);
    if (has_thread)
        pthread_join(p->thread, NULL);
}

static void free_publisher(aside *a)
{
    publisher *p = CONTAINER_OF(a, publisher, aside);
    p->interrupted = client_wait(a->parent, is_free, p, UINT64_MAX) != GKV_OK;
    join_thread(p);
    aside_fini(a);
    upload_fini(&p->upload);
    free(p);
}

static publisher *publisher_of(aside *a)
{
    return a->free_owner == free_publisher ? CONTAINER_OF(a, publisher, aside) : NULL;
}

/* With the parent's lock. */
static gkv_status find_or_add(const aside *like, publisher **out, fault *err)
{
    LIST_EACH (aside, a, &like->parent->asides.all, link)
        if ((*out = publisher_of(a)) && strcmp(a->name, like->name) == 0)
            return GKV_OK;
    publisher *p = *out = calloc(1, sizeof *p);
    if (!p)
        return fault_no_memory(err);
    p->aside = *like;
    aside_register(&p->aside, free_publisher);
    return GKV_OK;
}

static gkv_status claim_publisher(const aside *like, publisher **out, fault *err)
{
    gkv *kv = like->parent;
    pthread_mutex_lock(&kv->asides.lock);
    gkv_status status = find_or_add(like, out, err);
    pthread_mutex_unlock(&kv->asides.lock);
    TRY(status);
    while (atomic_exchange(&(*out)->busy, true))
        if (client_wait(kv, is_free, *out, UINT64_MAX) != GKV_OK)
            return fault_set(err, GKV_E_INTERRUPTED, "interrupted");
    join_thread(*out);
    return GKV_OK;
}

bool has_collective_version(gkv *kv)
{
    bool busy = false;
    pthread_mutex_lock(&kv->asides.lock);
    LIST_EACH (aside, a, &kv->asides.all, link)
        busy |= publisher_of(a) && publisher_of(a)->busy_with_ranks;
    pthread_mutex_unlock(&kv->asides.lock);
    return busy;
}

static bool has_no_collective_version(void *arg)
{
    return !has_collective_version(arg);
}

gkv_status await_collective_versions(gkv *kv, fault *err)
{
    if (client_wait(kv, has_no_collective_version, kv, UINT64_MAX) != GKV_OK)
        return fault_set(err, GKV_E_INTERRUPTED, "interrupted");
    return GKV_OK;
}

/* ---- The public call ---- */

static gkv_status begin_version(gkv *kv, const char *name, uint32_t flags, publisher **out,
                                gkv_request **handle, fault *err)
{
    aside like;
    TRY(aside_init(&like, kv, name, err));
    if (flags & ~(uint32_t)(GKV_COLLECTIVE | GKV_ONCE))
        return fault_set(err, GKV_E_INVALID, "gkv_publish does not know the flags %#x", flags);
    if (flags & GKV_COLLECTIVE && is_observer(kv))
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "role=observer cannot publish collectively: it is not part of a run");
    TRY(request_new_blank(kv, OP_SETTLE, 1, handle, err));
    TRY(claim_publisher(&like, out, err));
    publisher *p = *out;
    p->request = request_share(*handle);
    p->team = (team){kv, flags & GKV_COLLECTIVE};
    p->busy_with_ranks = p->team.collective;
    snprintf(p->team.name, sizeof p->team.name, STATE_PREFIX "publish/%016" PRIx64,
             publication_id(name));
    upload_begin(&p->upload, !(flags & GKV_ONCE));
    return GKV_OK;
}

/* Where there is no thread to be had, the caller's does the work. */
static gkv_status carry_on(publisher *p, gkv_status status, bool in_background, fault *err)
{
    if (status != GKV_OK) {
        conclude(p, status, err);
        return status;
    }
    pthread_mutex_t *lock = &p->aside.parent->asides.lock;
    pthread_mutex_lock(lock);
    bool started = p->has_thread =
        in_background &&
        thread_start(&p->thread, "gradkv-publish", finish_in_background, p, err) == GKV_OK;
    pthread_mutex_unlock(lock);
    return started ? GKV_OK : finish_version(p, err);
}

gkv_status gkv_publish(gkv *kv, const char *name, const gkv_named_tensor *tensors, size_t count,
                       const void *note, size_t note_bytes, uint32_t flags, uint64_t *version,
                       gkv_request **published)
{
    fault why = {GKV_OK};
    publisher *p;
    gkv_request *r = NULL;
    gkv_status status = begin_version(kv, name, flags, &p, &r, &why);
    if (status == GKV_OK) {
        status = read_tensors(p, take_note(p, note, note_bytes, &why), tensors, count, &why);
        status = carry_on(p, status, published != NULL, &why);
    }
    if (version)
        *version = status == GKV_OK && !published ? r->core.ops->result.version : 0;
    if (published)
        *published = status == GKV_OK ? request_share(r) : NULL;
    gkv_request_free(r);
    if (status != GKV_OK)
        *thread_fault() = why;
    return status;
}

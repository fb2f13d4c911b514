#include "client/lib/control/catalog.h"

#include "client/lib/listing.h"

#include <stdlib.h>

static gkv_status add_holding(catalog *c, const holding *h, fault *err)
{
    size_t at = 0;
    while (at < c->count && generation_compare(c->entries[at].generation, h->generation) > 0)
        at++;
    if (at == c->count || generation_compare(c->entries[at].generation, h->generation) != 0) {
        catalog_entry *entries = realloc(c->entries, (c->count + 1) * sizeof *entries);
        if (!entries)
            return fault_no_memory(err);
        memmove(entries + at + 1, entries + at, (c->count++ - at) * sizeof *entries);
        entries[at] = (catalog_entry){h->generation};
        c->entries = entries;
    }
    catalog_entry *e = &c->entries[at];
    e->holders += h->complete;
    e->confirmed |= h->confirmed;
    e->bytes += h->bytes;
    e->written_s = max_u64(e->written_s, h->written_s);
    return GKV_OK;
}

static gkv_status add_holdings(gkv *kv, catalog *c, uint32_t server, reader reply, fault *err)
{
    uint32_t servers = slot_count(kv);
    for (holding h; get_holding(&reply, &h);) {
        if (h.complete && (h.server != server || h.servers != servers))
            return fault_set(
                err, GKV_E_MISMATCH,
                "the checkpoints of job '%s' are from %s %u of %u, which is now %u of %u: "
                "give the same ones in the same order, or move the job by dump and load",
                kv->settings.job, has_servers(kv) ? "server" : "rank number", h.server + 1,
                h.servers, server + 1, servers);
        TRY(add_holding(c, &h, err));
    }
    return check_read(&reply, "list of checkpoints", err);
}

/* A server confirms the checkpoints that it keeps, and only then removes the others. */
static void note_pruned(catalog *c, reader reply)
{
    generation newest = {0};
    holding h;
    for (reader r = reply; get_holding(&r, &h);)
        if (h.confirmed && generation_compare(h.generation, newest) > 0)
            newest = h.generation;
    for (size_t i = 0; i < c->count; i++) {
        catalog_entry *e = &c->entries[i];
        bool kept = e->whole || generation_compare(e->generation, newest) >= 0;
        for (reader r = reply; !kept && get_holding(&r, &h);)
            kept =
                generation_compare(h.generation, e->generation) == 0 && (h.confirmed || h.complete);
        e->pruned |= !kept;
    }
}

static gkv_status read_once(gkv *kv, catalog *out, fault *err)
{
    *out = (catalog){0};
    gkv_request *r;
    TRY(call_all(kv, every_server(kv), (frame){FRAME_CATALOG}, NULL, &r, err));
    gkv_status status = GKV_OK;
    for (uint32_t i = 0; status == GKV_OK && i < r->core.count; i++)
        status = add_holdings(kv, out, i, reply_of(r, i), err);
    for (size_t i = 0; i < out->count; i++)
        out->entries[i].whole = out->entries[i].holders == r->core.count;
    for (uint32_t i = 0; status == GKV_OK && i < r->core.count; i++)
        note_pruned(out, reply_of(r, i));
    gkv_request_free(r);
    return status;
}

static bool looks_damaged(const catalog_entry *e)
{
    return !e->whole && e->confirmed && !e->pruned;
}

static bool has_damaged(const catalog *c, const generation *only)
{
    for (size_t i = 0; i < c->count; i++) {
        const catalog_entry *e = &c->entries[i];
        if (looks_damaged(e) && (!only || generation_equal(e->generation, *only)))
            return true;
    }
    return false;
}

/* The servers answer at different moments, between which a run may finish a checkpoint or remove
 * one. So only what looks damaged twice is. */
gkv_status catalog_read(gkv *kv, catalog *out, fault *err)
{
    TRY(read_once(kv, out, err));
    if (!has_damaged(out, NULL))
        return GKV_OK;
    catalog first = *out;
    gkv_status status = read_once(kv, out, err);
    for (size_t i = 0; i < out->count; i++) {
        catalog_entry *e = &out->entries[i];
        e->confirmed &= e->whole || has_damaged(&first, &e->generation);
    }
    catalog_fini(&first);
    return status;
}

void catalog_fini(catalog *c)
{
    free(c->entries);
}

gkv_status install_generation(gkv *kv, generation g, bool keep_unused, uint64_t *rounds_lost,
                              fault *err)
{
    writer body = {0};
    put_generation(&body, g);
    frame load = {FRAME_LOAD, .flags = keep_unused ? FLAG_KEEP : 0};
    if (call_all(kv, every_shard(kv), load, &body, NULL, err) != GKV_OK) {
        fault ignored; /* the shards that could load it give its room back */
        put_generation(&body, (generation){0});
        call_all(kv, every_shard(kv), load, &body, NULL, &ignored);
        return err->status;
    }
    put_generation(&body, g);
    put_u64(&body, kv->run ? kv->run : kv->gate.id | 1);
    put_u8(&body, keep_unused);
    gkv_request *replies;
    if (call_all(kv, every_shard(kv), (frame){FRAME_INSTALL}, &body, &replies, err) != GKV_OK) {
        if (!is_observer(kv)) /* some keys have gone */
            client_fail(kv, err, kv->failed ? 0 : FLAG_EVERYONE);
        return err->status;
    }
    *rounds_lost = 0;
    for (size_t i = 0; i < replies->core.count; i++) {
        reader reply = reply_of(replies, i);
        *rounds_lost = max_u64(*rounds_lost, get_u64(&reply));
    }
    gkv_request_free(replies);
    return GKV_OK;
}

gkv_status install_newest(gkv *kv, const catalog *c, bool keep_unused,
                          const catalog_entry **installed, uint64_t *rounds_lost, fault *err)
{
    fault newest = {GKV_OK};
    *installed = NULL;
    for (size_t i = 0; i < c->count; i++) {
        const catalog_entry *e = &c->entries[i];
        /* One that a crash cut short was never acknowledged, and is no loss. */
        if (!e->whole && !looks_damaged(e))
            continue;
        gkv_status status =
            e->whole ? install_generation(kv, e->generation, keep_unused, rounds_lost, err)
                     : fault_set(err, GKV_E_DATA, "some of its files are missing");
        if (status == GKV_OK && newest.status != GKV_OK) {
            log_warn(&kv->log, "job '%s' falls back to checkpoint %s", kv->settings.job,
                     generation_text(e->generation).text);
            kv->unusable = (generation_range){e->generation, c->entries[0].generation};
        }
        if (status == GKV_OK) {
            *installed = e;
            return GKV_OK;
        }
        if (kv->failed || (status != GKV_E_DATA && status != GKV_E_SYSTEM))
            return status;
        log_warn(&kv->log, "checkpoint %s of job '%s' is unusable: %s",
                 generation_text(e->generation).text, kv->settings.job, err->message);
        if (newest.status == GKV_OK)
            newest = *err;
    }
    if (newest.status == GKV_OK)
        return GKV_OK;
    return fault_set(err, GKV_E_DATA, "job '%s' has no usable checkpoint: %s", kv->settings.job,
                     newest.message);
}

/* A live run may have pruned it since it was listed. */
static bool is_still_whole(gkv *kv, generation g)
{
    catalog c;
    fault ignored;
    bool whole = catalog_read(kv, &c, &ignored) != GKV_OK;
    for (size_t i = 0; i < c.count; i++)
        whole |= c.entries[i].whole && generation_compare(c.entries[i].generation, g) == 0;
    catalog_fini(&c);
    return whole;
}

static gkv_status describe(gkv *kv, gkv_list *l, const catalog_entry *e, bool verify, fault *err)
{
    if (e->pruned)
        return GKV_OK;
    const char *problem = e->whole       ? ""
                          : e->confirmed ? "some of its files are missing"
                                         : "it was not finished";
    if (e->whole && verify) {
        writer body = {0};
        put_generation(&body, e->generation);
        if (call_all(kv, every_server(kv), (frame){FRAME_VERIFY}, &body, NULL, err) != GKV_OK)
            problem = err->message;
        TRY(client_health(kv, err));
        if (*problem && !is_still_whole(kv, e->generation))
            return GKV_OK;
    }
    gkv_checkpoint_info *info = listing_add(l, sizeof *info);
    if (info)
        *info = (gkv_checkpoint_info){listing_text(l, generation_text(e->generation).text),
                                      listing_text(l, problem), (int64_t)e->written_s, e->bytes,
                                      *problem && (e->whole || e->confirmed)};
    return GKV_OK;
}

gkv_status gkv_checkpoints(gkv *kv, bool verify, gkv_list **checkpoints)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    TRY(client_check_blocking(kv, err));
    TRY(listing_expect(checkpoints, err));
    if (!kv->settings.job)
        return check_job(kv, err);
    catalog c;
    gkv_status status = catalog_read(kv, &c, err);
    gkv_list *l = listing_new(LIST_OF_CHECKPOINTS);
    for (size_t i = 0; l && status == GKV_OK && i < c.count; i++)
        status = describe(kv, l, &c.entries[i], verify, err);
    catalog_fini(&c);
    return listing_finish(l, status, checkpoints, err);
}

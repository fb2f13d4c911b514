#include "client/lib/publish/shelf.h"

#include "base/text.h"
#include "client/lib/errors.h"
#include "client/lib/listing.h"
#include "client/lib/publish/aside.h"
#include "wire/messages.h"

/* The home first, so that the publication is gone at one instant. */
gkv_status unpublish_everywhere(gkv *kv, const char *name, fault *err)
{
    writer body = {0};
    put_text(&body, name);
    return call_in_turn(kv, home_shard(kv, name), (frame){FRAME_UNPUBLISH}, &body, err);
}

gkv_status gkv_unpublish(gkv *kv, const char *name)
{
    fault *err = thread_fault();
    aside a;
    TRY(aside_init(&a, kv, name, err));
    TRY(aside_open(&a, UINT64_MAX, err));
    gkv_status status = unpublish_everywhere(a.kv, name, err);
    aside_fini(&a);
    return status;
}

static gkv_follower_info get_follower(reader *r)
{
    gkv_follower_info follower;
    follower.name = get_text(r, PEER_TEXT_BYTES);
    follower.address = get_text(r, ADDRESS_TEXT_BYTES);
    follower.version = get_u64(r);
    return follower;
}

static void take_followers(gkv_list *l, gkv_publication_info *info, reader records)
{
    size_t count = 0;
    for (reader counting = records; get_follower(&counting), !counting.failed;)
        count++;
    const gkv_follower_info **followers = listing_alloc(l, count * sizeof(gkv_follower_info *));
    gkv_follower_info *infos = listing_alloc(l, count * sizeof *infos);
    for (size_t i = 0; followers && infos && i < count; i++) {
        gkv_follower_info told = get_follower(&records);
        infos[i] = (gkv_follower_info){listing_text(l, told.name), listing_text(l, told.address),
                                       told.version};
        followers[i] = &infos[i];
    }
    info->followers = followers;
    info->follower_count = count;
}

static gkv_status take_page(gkv_list *l, reader reply, char after[GKV_MAX_KEY_BYTES + 1],
                            fault *err)
{
    while (reply.len > 0) {
        const char *name = get_text(&reply, GKV_MAX_KEY_BYTES);
        edition_info newest = get_edition_info(&reply);
        reader followers = get_record(&reply);
        reply.failed |= strcmp(name, after) <= 0;
        TRY(check_read(&reply, "list of publications", err));
        text_copy(after, GKV_MAX_KEY_BYTES + 1, name);
        gkv_publication_info *info = listing_add(l, sizeof *info);
        if (!info)
            return fault_no_memory(err);
        *info =
            (gkv_publication_info){listing_text(l, name), newest.version, (int64_t)newest.time_s,
                                   newest.tensor_count, newest.tensor_bytes};
        take_followers(l, info, followers);
    }
    return GKV_OK;
}

static gkv_status ask_server(gkv *kv, uint32_t server, gkv_list *l, fault *err)
{
    char after[GKV_MAX_KEY_BYTES + 1] = "";
    for (bool more = true; more;) {
        writer body = {0};
        put_text(&body, after);
        gkv_request *r;
        TRY(call_all(kv, (audience){server, 1, true}, (frame){FRAME_PUBLICATIONS}, &body, &r, err));
        more = reply_of(r, 0).len > 0;
        gkv_status status = take_page(l, reply_of(r, 0), after, err);
        gkv_request_free(r);
        TRY(status);
    }
    return GKV_OK;
}

gkv_status gkv_publications(gkv *kv, gkv_list **publications)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    TRY(client_check_blocking(kv, err));
    TRY(listing_expect(publications, err));
    if (!kv->settings.job)
        return check_job(kv, err);
    gkv_list *l = listing_new(LIST_OF_PUBLICATIONS);
    gkv_status status = l ? GKV_OK : fault_no_memory(err);
    uint32_t servers = has_servers(kv) ? slot_count(kv) : 0;
    for (uint32_t server = 0; status == GKV_OK && server < servers; server++)
        status = ask_server(kv, server, l, err);
    if (status == GKV_OK)
        listing_sort(l);
    return listing_finish(l, status, publications, err);
}

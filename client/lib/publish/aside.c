#include "client/lib/publish/aside.h"

#include "base/clock.h"
#include "base/text.h"
#include "wire/messages.h"

#include <stdlib.h>

#define PAUSE_US 50000
#define LEAST_DIAL_US 1000000

gkv_status aside_init(aside *a, gkv *parent, const char *name, fault *err)
{
    *a = (aside){parent};
    list_init(&a->link);
    TRY(client_check_blocking(parent, err));
    TRY(check_name("publication", name, GKV_MAX_KEY_BYTES, err));
    if (!has_servers(parent))
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "mode=allreduce has nowhere to keep publications: give mode=ps or "
                         "mode=hybrid, servers=host:port and job=NAME");
    text_copy(a->name, sizeof a->name, name);
    return parent->settings.job ? GKV_OK : check_job(parent, err);
}

void aside_register(aside *a, void (*free_owner)(aside *a))
{
    a->free_owner = free_owner;
    list_append(&a->parent->asides.all, &a->link);
}

void aside_fini(aside *a)
{
    aside_close(a);
    if (list_empty(&a->link))
        return;
    pthread_mutex_lock(&a->parent->asides.lock);
    list_remove(&a->link);
    pthread_mutex_unlock(&a->parent->asides.lock);
}

/* Whatever the job's condition is, since publications have no part in that. */
static gkv_status enter(gkv *kv, fault *err)
{
    gkv_request *r;
    TRY(calls_new(kv, every_shard(kv), (frame){FRAME_ENTER}, NULL, &r, err));
    EACH_OP (o, &r->core)
        put_entry(&o->call.body, &(entry){kv->settings.job, .seat = seat_of(kv, o->call.shard)});
    return calls_execute(r, NULL, err);
}

static gkv_status start(gkv *kv, gkv *parent, uint64_t patience_us, fault *err)
{
    const settings *s = &parent->settings;
    TRY(client_branch(kv, parent, s->servers, s->job, patience_us, err));
    return enter(kv, err);
}

gkv_status aside_open(aside *a, uint64_t deadline_us, fault *err)
{
    if (a->kv && !a->kv->failed)
        return GKV_OK;
    aside_close(a);
    uint64_t now_us = clock_now_us(), left_us = deadline_us - min_u64(now_us, deadline_us);
    a->kv = calloc(1, sizeof *a->kv);
    if (!a->kv)
        return fault_no_memory(err);
    gkv_status status =
        start(a->kv, a->parent,
              max_u64(min_u64(left_us, a->parent->settings.timeout_us), LEAST_DIAL_US), err);
    if (status != GKV_OK)
        aside_close(a);
    return status;
}

void aside_count_bytes(aside *a)
{
    if (!a->kv || !a->kv->loop)
        return;
    uint64_t in_bytes = a->kv->loop->bytes_in, out_bytes = a->kv->loop->bytes_out;
    a->parent->asides.bytes_in += in_bytes - a->counted_in_bytes;
    a->parent->asides.bytes_out += out_bytes - a->counted_out_bytes;
    a->counted_in_bytes = in_bytes;
    a->counted_out_bytes = out_bytes;
}

void aside_close(aside *a)
{
    gkv *kv = a->kv;
    if (!kv)
        return;
    aside_count_bytes(a);
    a->kv = NULL;
    a->counted_in_bytes = a->counted_out_bytes = 0;
    client_free(kv);
}

gkv_status aside_pause(const aside *a, uint64_t deadline_us, fault *err)
{
    return client_pause(a->parent, min_u64(deadline_us, clock_now_us() + PAUSE_US), err);
}

uint32_t home_shard(const gkv *kv, const char *name)
{
    const layout *l = worker_layout(kv->worker);
    return l->first_shard[publication_server(publication_id(name), l->servers)];
}

gkv_status look_new(const aside *a, audience to, unsigned how, const edition_info *held,
                    gkv_request **out, fault *err)
{
    writer body = {0};
    put_u8(&body, (uint8_t)(how | (held ? LOOK_FOLLOWS : 0)));
    put_text(&body, a->name);
    put_u64(&body, held ? held->history : 0);
    put_u64(&body, held ? held->version : 0);
    return calls_new(a->kv, to, (frame){FRAME_LOOK}, &body, out, err);
}

void asides_free(gkv *parent)
{
    for (aside *a; (a = LIST_POP(&parent->asides.all, aside, link));)
        a->free_owner(a);
}

void asides_close_descriptors(gkv *parent)
{
    LIST_EACH (aside, a, &parent->asides.all, link)
        if (a->kv && a->kv->loop)
            conns_close_descriptors(a->kv->loop);
}

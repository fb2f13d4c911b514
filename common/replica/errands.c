/* The shard's requests to the disk. Each copy does them on its own. */
#include "replica/state.h"

void errands_take(void *arg, disk_request *e)
{
    replica *r = arg;
    disk_errand *next = &e->errand;
    *next = (disk_errand){.number = ++r->disk_number};
    list_append(&r->disk_errands, &next->link);
    errands_send(r);
}

static disk_request *request_of(disk_errand *e)
{
    return CONTAINER_OF(e, disk_request, errand);
}

void errands_send(replica *r)
{
    LIST_EACH (disk_errand, e, &r->disk_errands, link) {
        if (e->sent || r->files.under_way)
            continue;
        e->sent = true;
        r->config.disk.send(r->config.disk.arg, request_of(e));
    }
}

disk_errand *errand_find(const replica *r, uint64_t number)
{
    LIST_EACH (disk_errand, e, &r->disk_errands, link)
        if (e->number == number)
            return e;
    return NULL;
}

void errand_hand_back(replica *r, disk_errand *e)
{
    list_remove(&e->link);
    shard_disk_done(request_of(e), r->now_us);
}

void replica_disk_done(replica *r, disk_request *e, uint64_t now_us)
{
    if (r->standing.role == ROLE_PRIMARY)
        replica_set_time(r, now_us);
    if (!e->owner) {
        files_disk_done(r, e);
    } else if (r->stopped) {
        errand_hand_back(r, &e->errand);
    } else {
        e->errand.done = true;
        if (r->standing.role == ROLE_FOLLOWING) {
            put_u64(&r->tether.disk_news, e->errand.number);
            progress_due(r);
        }
    }
    if (!r->stopped)
        primary_settle(r);
}

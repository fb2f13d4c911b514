/* The shard's requests to the disk. Each copy does them on its own. */
#include "replica/state.h"

#include "base/text.h"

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

void errands_settle(replica *r)
{
    bool is_alone = !r->tether.seeded;
    LIST_EACH (disk_errand, e, &r->disk_errands, link) {
        if (!e->done || !(e->done_there || is_alone))
            continue;
        uint64_t number = e->number;
        fault outcome = request_of(e)->error;
        errand_hand_back(r, e);
        carrier c;
        if (log_begin(r, LOG_DISK, &c)) {
            carry_number(&c, number);
            carry_fault(&c, &outcome);
            log_end(r, &c);
        }
    }
}

/* What has failed on the primary's disk has failed for the slot. */
bool errands_play(replica *r, carrier *c)
{
    disk_errand *e = errand_find(r, carry_number(c, 0));
    fault outcome = {GKV_OK};
    carry_fault(c, &outcome);
    if (!e || !e->done)
        return false;
    fault *own = &request_of(e)->error;
    if (outcome.status != GKV_OK)
        *own = outcome;
    else if (own->status != GKV_OK)
        break_copy(r, own);
    errand_hand_back(r, e);
    return true;
}

/* ---- A backup whose disk hangs ---- */

static bool has_its_turn(const replica *r, disk_errand *e)
{
    LIST_EACH (disk_errand, first, &r->disk_errands, link)
        if (!first->done && request_of(first)->queue == request_of(e)->queue)
            return first == e && e->sent;
    return false;
}

static bool stalls(const replica *r, const disk_request *e, uint64_t own_now_us)
{
    return own_now_us > e->progress_us + r->config.disk_patience_us;
}

bool errands_stall(const replica *r, uint64_t own_now_us)
{
    LIST_EACH (disk_errand, e, &r->disk_errands, link)
        if (has_its_turn(r, e) && stalls(r, request_of(e), own_now_us))
            return true;
    return r->files.request && stalls(r, r->files.request, own_now_us);
}

/* A request that waits for a backup which is only slow gets on, as far as its client is to know. */
void errands_mind_backup(replica *r, uint64_t own_now_us)
{
    tether *t = &r->tether;
    if (!t->connected)
        return;
    bool is_stalled = t->troubles & DISK_STALLS, waits = r->files.under_way && !r->files.request;
    uint64_t progress_us = r->files.request ? r->files.request->progress_us : own_now_us;
    LIST_EACH (disk_errand, e, &r->disk_errands, link) {
        waits |= e->done;
        if (!is_stalled && (e->done || !e->sent))
            request_of(e)->progress_us = max_u64(request_of(e)->progress_us, progress_us);
    }
    if (!is_stalled || !waits) {
        t->excused_us = r->now_us;
    } else if (r->now_us - t->excused_us >= r->config.disk_patience_us) {
        fault why;
        fault_format(&why, GKV_E_TIMEOUT, "its disk has done nothing for %s (twice --peer-timeout)",
                     text_duration(2 * r->config.disk_patience_us).text);
        tether_cut(r, &why);
    }
}

/* ---- From the disk ---- */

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

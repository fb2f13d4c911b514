#include "server/cluster/copy.h"

#include "base/clock.h"
#include "base/thread.h"
#include "host/disk_threads.h"
#include "net/conn.h"
#include "net/postbox.h"
#include "server/saves.h"

#include <event2/event.h>
#include <stdlib.h>

typedef struct letter {
    list link;
    enum { FROM_CLIENT, FROM_PRIMARY, FROM_RECRUITER } kind;
    arrival caller;
    welcome answer;
    uint64_t backup_id;
} letter;

struct copy {
    copy_config config;
    logger log; /* of its shard */
    pthread_t thread;
    struct event_base *base;
    postbox letters;

    /* Its thread's. */
    loop loop;
    store *store;
    disk_threads *disk_threads;
    replica *replica;
    conn *tether; /* valid while the replica has a link */
    struct event *timer;
    uint64_t tick_us, ticked_us;
    task work;
    uint64_t backup_id;
    bool has_mail, ends, saves;

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t visited;
    copy_report report;
    struct {
        bool given;
        uint64_t backup_id;
    } orders[COPY_ORDER_COUNT];
    void (*visit)(void *arg, const shard *s);
    void *visit_arg;
};

static const replica_standing *standing_of(const copy *c)
{
    return replica_get_standing(c->replica);
}

static bool has_backup(const copy *c)
{
    return standing_of(c)->backing == BACKING_SEEDING || standing_of(c)->backing == BACKING_WHOLE;
}

/* ---- Time, work and reports ---- */

static void publish_report(copy *c)
{
    const replica_standing *now = standing_of(c);
    pthread_mutex_lock(&c->lock);
    copy_report *r = &c->report;
    bool is_news = r->standing.role != now->role || r->standing.backing != now->backing ||
                   r->backup_id != c->backup_id || r->has_files != (c->store != NULL);
    r->standing.sent_bytes = now->sent_bytes;
    if (is_news)
        *r = (copy_report){*now, c->backup_id, .has_files = c->store != NULL};
    pthread_mutex_unlock(&c->lock);
    if (is_news)
        c->config.changed(c->config.arg);
}

static void stir(void *arg)
{
    copy *c = arg;
    loop_defer(&c->loop, &c->work);
}

static void do_work(task *t)
{
    copy *c = CONTAINER_OF(t, copy, work);
    if (replica_work(c->replica, clock_now_us()))
        stir(c);
    publish_report(c);
}

static void keep_time(copy *c)
{
    uint64_t period_us = shard_tick_period_us(replica_shard(c->replica));
    if (period_us < c->tick_us) {
        struct timeval period = timeval_from_us(period_us);
        event_add(c->timer, &period);
        c->tick_us = period_us;
    }
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    copy *c = arg;
    uint64_t now_us = clock_now_us(), pause_us = clock_pause_us(&c->ticked_us, now_us, c->tick_us);
    if (pause_us)
        replica_forgive(c->replica, pause_us, now_us);
    replica_tick(c->replica, now_us);
    c->tick_us = UINT64_MAX;
    stir(c);
}

static void on_disk_done(void *arg, disk_request *e)
{
    replica_disk_done(((copy *)arg)->replica, e, clock_now_us());
}

/* ---- Letters ---- */

static void serve_client(copy *c, letter *l)
{
    arrival *client = &l->caller;
    address_text from = address_format(&client->peer);
    visitor v = {&client->greeting, &client->rights, from.text};
    fault why;
    if (replica_admit(c->replica, &v, clock_now_us(), &why) != GKV_OK) {
        acceptor_refuse(&client->stream, &why);
        return;
    }
    if (acceptor_welcome(client, l->answer, &why) != GKV_OK)
        return;
    conn *to = conn_new(&c->loop, client->stream, shard_pool(replica_shard(c->replica)),
                        client->greeting.timeout_us);
    if (to)
        conn_attach(to, replica_connect(c->replica, client->greeting.errand.id, conn_wake, to));
}

static bool tie(copy *c, stream s, uint64_t timeout_us)
{
    return (c->tether = conn_new(&c->loop, s, shard_pool(replica_shard(c->replica)), timeout_us));
}

static void follow_primary(copy *c, letter *l)
{
    fault why;
    if (acceptor_welcome(&l->caller, l->answer, &why) == GKV_OK &&
        tie(c, l->caller.stream, l->caller.greeting.timeout_us))
        conn_attach(c->tether, replica_follow(c->replica, conn_wake, c->tether));
    else
        c->ends = true;
}

static void recruit_backup(copy *c, letter *l)
{
    if (standing_of(c)->role != ROLE_PRIMARY || standing_of(c)->backing != BACKING_NONE) {
        stream_close(&l->caller.stream);
        return;
    }
    c->backup_id = l->backup_id;
    if (tie(c, l->caller.stream, c->config.peer_timeout_us))
        conn_attach(c->tether, replica_recruit(c->replica, conn_wake, c->tether));
    stir(c);
}

static letter *take_letter(copy *c)
{
    list *next = postbox_take(&c->letters);
    return next ? CONTAINER_OF(next, letter, link) : NULL;
}

static void obey(copy *c, copy_order order, uint64_t backup_id)
{
    bool fits = backup_id == c->backup_id;
    if (order == ORDER_DISMISS && fits && has_backup(c))
        replica_dismiss_backup(c->replica);
    if (order == ORDER_YIELD && fits && standing_of(c)->backing == BACKING_WHOLE)
        conn_close(c->tether, &(fault){GKV_E_ABORTED, "it is to take over"}, CONN_QUIET);
    if (order == ORDER_GO_ALONE && fits && standing_of(c)->backing == BACKING_LOST)
        replica_go_alone(c->replica);
    if (order == ORDER_PROMOTE && standing_of(c)->role == ROLE_ORPHANED)
        replica_promote(c->replica, clock_now_us());
    c->ends |= order == ORDER_DISCARD || order == ORDER_SAVE;
    c->saves |= order == ORDER_SAVE;
}

static void take_orders(copy *c)
{
    for (copy_order order = 0; order < COPY_ORDER_COUNT; order++) {
        pthread_mutex_lock(&c->lock);
        bool given = c->orders[order].given;
        uint64_t backup_id = c->orders[order].backup_id;
        c->orders[order].given = false;
        pthread_mutex_unlock(&c->lock);
        if (given)
            obey(c, order, backup_id);
    }
}

static void read_mail(copy *c)
{
    static void (*const readers[])(copy *, letter *) = {[FROM_CLIENT] = serve_client,
                                                        [FROM_PRIMARY] = follow_primary,
                                                        [FROM_RECRUITER] = recruit_backup};
    c->has_mail = false;
    take_orders(c);
    for (letter *next; !c->ends && (next = take_letter(c)); free(next))
        readers[next->kind](c, next);
    pthread_mutex_lock(&c->lock);
    if (c->visit && standing_of(c)->role == ROLE_PRIMARY)
        c->visit(c->visit_arg, replica_shard(c->replica));
    c->visit = NULL;
    pthread_cond_broadcast(&c->visited);
    pthread_mutex_unlock(&c->lock);
}

static void on_mail(void *arg)
{
    ((copy *)arg)->has_mail = true;
}

/* ---- Its thread ---- */

static gkv_status use_saves(copy *c, gkv_status (*use)(const saves *s, fault *err), fault *err)
{
    shard *only = replica_shard(c->replica);
    return c->store ? use(&(saves){c->store, &only, 1, &c->log, c->config.notifier}, err) : GKV_OK;
}

static gkv_status prepare(copy *c, fault *err)
{
    const copy_config *config = &c->config;
    /* Whatever --sum says, as only our own kernels give every copy the same bits. */
    replica_config own = {{kernels_best(), .only_job = config->job},
                          &c->log,
                          config->budget,
                          .stir = stir,
                          c,
                          config->peer_timeout_us};
    if (config->directory) {
        TRY(store_open(&c->store, config->directory, err));
        TRY(disk_threads_new(&c->disk_threads, c->base, c->store, on_disk_done, c, err));
        own.disk = disk_threads_disk(c->disk_threads);
    }
    c->timer = evtimer_new(c->base, on_timer, c);
    c->replica =
        replica_new(&own, config->is_primary, clock_read_us(CLOCK_REALTIME) - clock_now_us());
    if (!c->timer || !c->replica)
        return fault_no_memory(err);
    return config->is_primary ? use_saves(c, saves_load, err) : GKV_OK;
}

/* A disk that is stuck keeps the replica, which is then never freed. */
static gkv_status wind_up(copy *c, fault *err)
{
    fault why = {GKV_E_LOST, "a server is shutting down, and no other could take its slots"};
    /* An orphan may have written itself into the map, and not have heard so. */
    bool saves_slot =
        c->saves && (standing_of(c)->role == ROLE_PRIMARY || standing_of(c)->role == ROLE_ORPHANED);
    if (c->replica) {
        replica_stop(c->replica, &why, saves_slot);
        loop_run_tasks(&c->loop);
        conns_free(&c->loop, &why);
        replica_empty(c->replica, &why);
    }
    if (!disk_threads_free(c->disk_threads, DISK_PATIENCE_US))
        return fault_set(err, GKV_E_TIMEOUT, "the disk does nothing");
    gkv_status status = saves_slot ? use_saves(c, saves_write, err) : GKV_OK;
    replica_free(c->replica);
    store_close(c->store);
    return status;
}

static void *run(void *arg)
{
    copy *c = arg;
    fault trouble = {GKV_OK}, failure = {GKV_OK};
    c->ends = prepare(c, &trouble) != GKV_OK;
    if (!c->ends)
        publish_report(c);
    while (!c->ends) {
        keep_time(c);
        loop_turn(&c->loop);
        if (c->has_mail)
            read_mail(c);
    }
    wind_up(c, &failure);

    pthread_mutex_lock(&c->lock);
    c->report = (copy_report){{ROLE_BROKEN, .trouble = trouble}, .has_ended = true, failure};
    c->visit = NULL;
    pthread_cond_broadcast(&c->visited);
    pthread_mutex_unlock(&c->lock);
    c->config.changed(c->config.arg);
    return NULL;
}

/* ---- For other threads ---- */

static void dismantle(copy *c)
{
    if (c->letters.on_mail)
        for (letter *next; (next = take_letter(c)); free(next))
            stream_close(&next->caller.stream);
    postbox_fini(&c->letters);
    if (c->timer)
        event_free(c->timer);
    if (c->base)
        event_base_free(c->base);
    pthread_cond_destroy(&c->visited);
    pthread_mutex_destroy(&c->lock);
    free((char *)c->config.directory);
    free(c);
}

static gkv_status launch(copy *c, const char *directory, fault *err)
{
    struct event_config *flags = event_config_new();
    if (flags) {
        event_config_set_flag(flags, EVENT_BASE_FLAG_NOLOCK);
        c->base = event_base_new_with_config(flags);
        event_config_free(flags);
    }
    c->config.directory = directory ? strdup(directory) : NULL;
    if (!c->base || (directory && !c->config.directory))
        return fault_errno(err, "cannot make an event loop");
    loop_init(&c->loop, c->base);
    TRY(postbox_init(&c->letters, c->base, on_mail, c, err));
    return thread_start(&c->thread, "slot", run, c, err);
}

gkv_status copy_start(copy **out, const copy_config *config, fault *err)
{
    copy *c = malloc(sizeof *c);
    if (!c)
        return fault_no_memory(err);
    *c = (copy){*config, *config->log, .tick_us = UINT64_MAX, .work.run = do_work};
    /* Every slot sees the same comings and goings, so the first speaks for the job. */
    c->log.level =
        config->slot == 0 ? c->log.level : (int)min_u64((uint64_t)c->log.level, GKV_LOG_ERROR);
    c->report.standing.role = config->is_primary ? ROLE_PRIMARY : ROLE_FOLLOWING;
    list_init(&c->work.link);
    pthread_mutex_init(&c->lock, NULL);
    cond_init_monotonic(&c->visited);
    gkv_status status = launch(c, config->directory, err);
    if (status == GKV_OK)
        *out = c;
    else
        dismantle(c);
    return status;
}

gkv_status copy_free(copy *c, fault *err)
{
    pthread_join(c->thread, NULL);
    gkv_status status = (*err = c->report.failure).status;
    if (status != GKV_E_TIMEOUT)
        dismantle(c);
    return status;
}

copy_report copy_get_report(copy *c)
{
    pthread_mutex_lock(&c->lock);
    copy_report report = c->report;
    pthread_mutex_unlock(&c->lock);
    return report;
}

static void post(copy *c, letter *l)
{
    letter *kept = malloc(sizeof *kept);
    if (!kept) {
        stream_close(&l->caller.stream);
        if (l->kind == FROM_PRIMARY)
            copy_command(c, ORDER_DISCARD, 0);
        return;
    }
    *kept = *l;
    postbox_post(&c->letters, &kept->link);
}

void copy_serve(copy *c, arrival *client, const welcome *answer)
{
    post(c, &(letter){.kind = FROM_CLIENT, *client, *answer});
}

void copy_follow(copy *c, arrival *primary, const welcome *answer)
{
    post(c, &(letter){.kind = FROM_PRIMARY, *primary, *answer});
}

void copy_recruit(copy *c, stream backup, uint64_t backup_id)
{
    post(c, &(letter){.kind = FROM_RECRUITER, .caller.stream = backup, .backup_id = backup_id});
}

void copy_command(copy *c, copy_order order, uint64_t backup_id)
{
    pthread_mutex_lock(&c->lock);
    c->orders[order].given = true;
    c->orders[order].backup_id = backup_id;
    pthread_mutex_unlock(&c->lock);
    postbox_post(&c->letters, NULL);
}

bool copy_visit(copy *c, void (*visit)(void *arg, const shard *s), void *arg)
{
    uint64_t deadline_us = clock_now_us() + 1000000;
    pthread_mutex_lock(&c->lock);
    c->visit = c->report.has_ended ? NULL : visit;
    c->visit_arg = arg;
    postbox_post(&c->letters, NULL);
    while (c->visit && clock_now_us() < deadline_us)
        cond_wait_until(&c->visited, &c->lock, deadline_us);
    bool done = !c->visit;
    c->visit = NULL;
    pthread_mutex_unlock(&c->lock);
    return done;
}

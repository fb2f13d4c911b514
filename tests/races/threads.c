/* A worker that uses one connection from many threads, in every way at once. */
#include "gradkv.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STEPS 40
#define LONGEST 100003

typedef struct trader {
    const char *key;
    size_t len;
    void (*trade)(struct trader *t);
    float values[LONGEST];
    gkv_op op;
    sem_t called_back;
    pthread_t thread;
} trader;

static gkv *kv;
static atomic_bool finished;

static void require(bool ok, const char *what)
{
    if (!ok) {
        fprintf(stderr, "threads: %s\n", what);
        abort();
    }
}

static void check(gkv_status status)
{
    require(status == GKV_OK, gkv_error());
}

static void by_blocking(trader *t)
{
    check(gkv_execute(kv, &t->op, 1, NULL));
}

static void by_push_and_pull(trader *t)
{
    check(gkv_push(kv, t->key, t->op.in));
    check(gkv_pull(kv, t->key, t->op.out));
}

static void by_short_waits(trader *t)
{
    gkv_request *request;
    gkv_status status;
    check(gkv_submit(kv, &t->op, 1, &request));
    do
        status = gkv_wait(request, 0.001);
    while (status == GKV_E_PENDING);
    check(status);
    gkv_request_free(request);
}

static void wake(void *arg, gkv_request *request, gkv_status status)
{
    (void)request;
    require(status == GKV_OK, gkv_status_name(status));
    sem_post(&((trader *)arg)->called_back);
}

static void by_callback(trader *t)
{
    gkv_request *request;
    check(gkv_submit(kv, &t->op, 1, &request));
    check(gkv_on_complete(request, wake, t));
    gkv_request_free(request);
    sem_wait(&t->called_back);
}

static void by_allreduce(trader *t)
{
    check(gkv_allreduce(kv, t->key, t->op.in, NULL));
}

static void *trade(void *arg)
{
    trader *t = arg;
    gkv_tensor tensor = GKV_F32(t->values, t->len);
    t->op = (gkv_op){.kind = GKV_PUSHPULL, .key = t->key, .in = tensor, .out = tensor};
    check(gkv_init(kv, t->key, tensor, NULL));
    for (int step = 0; step < STEPS; step++) {
        for (size_t i = 0; i < t->len; i++)
            t->values[i] = (float)step;
        t->trade(t);
        for (size_t i = 0; i < t->len; i++)
            require(t->values[i] == (float)(step * gkv_size(kv)), t->key);
    }
    return NULL;
}

static void *inspect(void *arg)
{
    while (!finished) {
        gkv_list *list;
        check(gkv_keys(kv, NULL, &list));
        gkv_list_free(list);
        if (strcmp(gkv_mode(kv), "ps") == 0) {
            check(gkv_jobs(kv, &list));
            gkv_list_free(list);
        }
        check(gkv_health(kv));
        require(gkv_bytes_sent(kv) > 0 && gkv_bytes_received(kv) > 0, "no bytes were counted");
    }
    return arg;
}

int main(void)
{
    static trader traders[] = {
        {"small, blocking", 1, by_blocking},          {"large, blocking", LONGEST, by_blocking},
        {"push and pull", LONGEST, by_push_and_pull}, {"short waits", LONGEST, by_short_waits},
        {"small, callback", 7, by_callback},          {"large, callback", LONGEST, by_callback},
        {"allreduce", LONGEST, by_allreduce},
    };
    size_t count = sizeof traders / sizeof *traders;
    pthread_t inspector;
    check(gkv_open(&kv, NULL));
    require(pthread_create(&inspector, NULL, inspect, NULL) == 0, "no thread");
    for (trader *t = traders; t < traders + count; t++) {
        sem_init(&t->called_back, 0, 0);
        require(pthread_create(&t->thread, NULL, trade, t) == 0, "no thread");
    }
    for (trader *t = traders; t < traders + count; t++)
        pthread_join(t->thread, NULL);
    finished = true;
    pthread_join(inspector, NULL);
    check(gkv_close(kv));
    return 0;
}

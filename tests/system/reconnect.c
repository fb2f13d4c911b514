/* What only C can show of an observer's reconnection. */
#include "tests/system/workers.h"

#include <pthread.h>
#include <stdatomic.h>

TestSuite(reconnect, .timeout = 120);

static test_daemon start_at_fixed_port(void)
{
    test_daemon d = daemon_start(ARGV("--listen", socket_reserve_address()));
    use_daemon(d);
    return d;
}

static void restart(test_daemon *d, const char *lanes)
{
    process_stop(d->process);
    *d = daemon_start(ARGV("--listen", d->address, "--threads", lanes));
}

Test(reconnect, the_rest_of_a_replacement_is_refused)
{
    test_daemon d = start_at_fixed_port();
    gkv *kv = must_open("role=observer job=j");
    CHECK_OK(gkv_begin_replace(kv));
    CHECK_OK(gkv_set(kv, "first", ramp(4, 1)));
    restart(&d, "1");
    for (int i = 0; i < 3; i++)
        CHECK_STATUS(gkv_set(kv, "second", ramp(4, 2)), GKV_E_LOST);
    CHECK_STATUS(gkv_end_replace(kv), GKV_E_LOST);

    CHECK_STATUS(gkv_begin_replace(kv), GKV_E_DATA);
    CHECK_CONTAINS(gkv_error(), "job 'j' was lost or replaced");
    CHECK_OK(gkv_begin_replace(kv));
    CHECK_OK(gkv_set(kv, "first", ramp(4, 1)));
    CHECK_OK(gkv_end_replace(kv));
    CHECK_OK(gkv_close(kv));
}

typedef struct lister {
    gkv *kv;
    atomic_int successes;
    atomic_bool *enough;
    pthread_t thread;
} lister;

static void *list_keys(void *arg)
{
    lister *l = arg;
    while (!*l->enough) {
        gkv_list *keys = NULL;
        gkv_health(l->kv);
        l->successes += gkv_keys(l->kv, NULL, &keys) == GKV_OK;
        gkv_list_free(keys);
    }
    return NULL;
}

Test(reconnect, the_number_of_shards_changes_under_no_call)
{
    test_daemon d = start_at_fixed_port();
    gkv *kv = must_open("role=observer job=j log=error");
    atomic_bool enough = false;
    lister all[3];
    for (lister *l = all; l < all + 3; l++) {
        *l = (lister){kv, .enough = &enough};
        CHECK(pthread_create(&l->thread, NULL, list_keys, l) == 0);
    }
    for (int round = 0; round < 6; round++) {
        restart(&d, round % 2 ? "1" : "5");
        AWAIT(gkv_set(kv, "w", ramp(300000, 1)) == GKV_OK);
        for (lister *l = all; l < all + 3; l++) {
            l->successes = 0;
            AWAIT(l->successes > 1);
        }
    }
    enough = true;
    for (lister *l = all; l < all + 3; l++)
        pthread_join(l->thread, NULL);
    CHECK_OK(gkv_close(kv));
}

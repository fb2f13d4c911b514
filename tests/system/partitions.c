/* A link that is cut without a word. Within twice the timeout, each rank has its error or goes on.
 *
 * Every process has a network namespace, joined to the others by a bridge and to nothing else. */
#include "tests/system/workers.h"

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(partitions, .timeout = 120);

enum { RANKS = 3, SERVER_0 = RANKS, SERVER_1, HOSTS, EVERYONE = -1, TIMEOUT_MS = 2000 };

typedef struct partition {
    const char *options;
    int victim, cut_off_from;
    const char *blamed; /* in the other ranks' errors; NULL if they go on */
} partition;

static const partition partitions[] = {
    {"on_loss=fail", 2, EVERYONE, "rank 2"},
    {"on_loss=fail", 1, SERVER_1, "rank 1"},
    {"on_loss=fail", SERVER_1, EVERYONE, "10.77.0.5:7411"},
    {"on_loss=continue", SERVER_0, EVERYONE, "10.77.0.4:7411"},
    {"on_loss=continue", 0, EVERYONE},
    {"on_loss=continue", 1, SERVER_0},
    {"on_loss=continue", 1, SERVER_1},
    {"mode=allreduce", 0, EVERYONE, "rank 0"},
    {"mode=allreduce", 1, 2, "lost rank"},
};

/* ---- The network ---- */

#define IP(...) RUN_OK("sh", "-c", "printf %s \"$0\" | ip -batch -", scratch_text(__VA_ARGS__))

static int enter_new_namespace(void)
{
    CHECK(unshare(CLONE_NEWNET) == 0);
    return open("/proc/thread-self/ns/net", O_RDONLY);
}

/* What this process starts next runs on the new host, at 10.77.0.(host + 1). */
static void enter_new_host(int hub, int host)
{
    int own = enter_new_namespace();
    CHECK(setns(hub, CLONE_NEWNET) == 0);
    IP("link add port%d up master switch type veth peer name eth0 netns /proc/%d/fd/%d\n", host,
       getpid(), own);
    CHECK(setns(own, CLONE_NEWNET) == 0);
    IP("address add 10.77.0.%d/24 dev eth0\n"
       "link set eth0 up\n"
       "link set lo up\n",
       host + 1);
}

/* Both kinds of cut leave the carrier up. Two isolated ports reach all but each other. */
static void cut(const partition *p)
{
    if (p->cut_off_from == EVERYONE)
        IP("link set port%d nomaster\n", p->victim);
    else
        IP("link set port%d type bridge_slave isolated on\n"
           "link set port%d type bridge_slave isolated on\n",
           p->victim, p->cut_off_from);
}

/* ---- The ranks ---- */

typedef struct scene {
    const partition *partition;
    _Atomic uint64_t cut_us;
} scene;

static bool lacks_one_rank(gkv_tensor sum)
{
    for (size_t i = 0; i < sum.len; i++)
        if (((float *)sum.data)[i] != (float)((RANKS - 1) * (i % 251 + 1)))
            return false;
    return true;
}

static void train(int rank, void *arg)
{
    const scene *s = arg;
    const partition *p = s->partition;
    gkv *kv = must_open(scratch_text("%s insecure=true timeout=%dms", p->options, TIMEOUT_MS));
    gkv_tensor own = ramp(200001, 1), sum = ramp(own.len, 0);
    CHECK_OK(gkv_init(kv, "w", sum, NULL));
    gkv_status status;
    while ((status = gkv_pushpull(kv, "w", own, sum)) == GKV_OK && !lacks_one_rank(sum))
        puts("training");

    uint64_t waited_ms = (clock_now_us() - s->cut_us) / 1000;
    fprintf(stderr, "after %d ms: %s\n", (int)waited_ms, status ? gkv_error() : "goes on");
    CHECK(waited_ms < 2 * (uint64_t)TIMEOUT_MS);
    CHECK_STATUS(status, p->blamed || rank == p->victim ? GKV_E_LOST : GKV_OK);
    if (p->blamed && rank != p->victim)
        CHECK_CONTAINS(gkv_error(), p->blamed);
    CHECK_STATUS(gkv_close(kv), status);
}

static void play(const partition *p)
{
    scene *s = scratch_shared(sizeof *s);
    s->partition = p;
    bool has_servers = strcmp(p->options, "mode=allreduce") != 0;
    if (has_servers)
        use_addresses("10.77.0.4,10.77.0.5");
    else
        setenv("GRADKV_ROOT", "10.77.0.1:7411", 1);

    int hub = enter_new_namespace();
    IP("link add switch up type bridge\n");
    process *ranks[RANKS + 1] = {0};
    for (int host = has_servers ? HOSTS : RANKS; host-- > 0;) {
        enter_new_host(hub, host);
        if (host < RANKS)
            ranks[host] = rank_start(host, RANKS, train, s);
        else
            daemon_start(ARGV("--listen", scratch_text("10.77.0.%d:7411", host + 1), "--insecure",
                              "--threads", "2"));
    }
    CHECK(setns(hub, CLONE_NEWNET) == 0);
    for (int rank = 0; rank < RANKS; rank++)
        process_await_line(ranks[rank], "training");
    s->cut_us = clock_now_us();
    cut(p);
    ranks_join(ranks);
    for (int rank = 0; rank < RANKS; rank++)
        printf("rank %d %s", rank, strstr(ranks[rank]->err, "after "));
}

/* They are played all at once, since each is mostly waiting. */
Test(partitions, every_rank_has_its_error_or_goes_on_within_twice_the_timeout)
{
    if (RUN("unshare", "--net", "ip", "link", "add", "type", "bridge")->status != 0)
        cr_skip_test("network namespaces need root and iproute2");
    process *plays[COUNT_OF(partitions) + 1] = {0};
    for (size_t i = 0; i < COUNT_OF(partitions); i++) {
        plays[i] = process_fork(scratch_text("partition %zu", i));
        if (!plays[i]) {
            play(&partitions[i]);
            process_exit(0);
        }
    }
    ranks_join(plays);
    for (size_t i = 0; i < COUNT_OF(partitions); i++)
        cr_log_info("partition %zu\n%s", i, plays[i]->out);
}

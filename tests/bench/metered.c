/* metered pushpull|allreduce SWITCH TRIAL: a gradkv worker that also counts what the links carry.
 *
 * SWITCH is the network namespace that has the far end of each host's link, as port0, port1 and so
 * on. For each, rank 0 prints a line of JSON with the bytes of a timed step. */
#include "tests/bench/check.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_PORTS 64

typedef struct worker {
    gkv *kv;
    bool pushpull, declared;
    const char *switch_path;
    size_t port_count;
    struct {
        double from_host_bytes, to_host_bytes;
    } ports[MAX_PORTS];
} worker;

static void enter(int namespace_fd)
{
    if (setns(namespace_fd, CLONE_NEWNET) != 0)
        die("cannot change the network namespace");
    close(namespace_fd);
}

static FILE *open_counters(const char *namespace_path)
{
    int home_fd = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    enter(open(namespace_path, O_RDONLY | O_CLOEXEC));
    FILE *counters = fopen("/proc/thread-self/net/dev", "re");
    enter(home_fd);
    if (!counters)
        die("cannot read the counters of %s", namespace_path);
    return counters;
}

/* A line has a device's name, 8 counts of what it received, and 8 of what it sent. Bytes lead. */
static void add_counters(worker *w, double factor)
{
    FILE *counters = open_counters(w->switch_path);
    for (char line[512]; fgets(line, sizeof line, counters);) {
        char *at = strstr(line, "port");
        size_t port = at ? strtoul(at + strlen("port"), &at, 10) : MAX_PORTS;
        if (port >= MAX_PORTS)
            continue;
        double counts[9];
        for (size_t i = 0; i < COUNT_OF(counts); i++)
            counts[i] = strtod(at + 1, &at);
        w->ports[port].from_host_bytes += factor * counts[0];
        w->ports[port].to_host_bytes += factor * counts[8];
        w->port_count = max_u64(w->port_count, port + 1);
    }
    fclose(counters);
}

/* Between the barriers the links are idle. */
static void meter(const trial *t, bool finished, void *arg)
{
    worker *w = arg;
    check(gkv_barrier(w->kv));
    if (gkv_rank(w->kv) == 0)
        add_counters(w, (finished ? 1.0 : -1.0) / t->steps);
    check(gkv_barrier(w->kv));
}

static void declare(worker *w, size_t len_elems)
{
    float *zeros = must_alloc(len_elems, sizeof *zeros);
    check(gkv_init(w->kv, "w", GKV_F32(zeros, len_elems), NULL));
    free(zeros);
    w->declared = true;
}

static void step(const trial *t, void *arg)
{
    worker *w = arg;
    gkv_tensor values = GKV_F32(t->values, t->total_elems);
    if (w->pushpull && !w->declared)
        declare(w, t->total_elems);
    check(w->pushpull ? gkv_pushpull(w->kv, "w", values, values)
                      : gkv_allreduce(w->kv, "w", values, NULL));
}

int main(int argc, char **argv)
{
    if (argc != 4)
        die("usage: metered pushpull|allreduce SWITCH TRIAL");
    worker w = {.pushpull = strcmp(argv[1], "pushpull") == 0, .switch_path = argv[2]};
    check(gkv_open(&w.kv, NULL));
    trial_run_metered(argv[3], gkv_rank(w.kv), gkv_size(w.kv), step, meter, &w);
    for (size_t i = 0; i < w.port_count; i++)
        printf("{\"from_host_bytes\": %.0f, \"to_host_bytes\": %.0f}\n", w.ports[i].from_host_bytes,
               w.ports[i].to_host_bytes);
    check(gkv_close(w.kv));
    return 0;
}

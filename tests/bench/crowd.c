/* Many ranks as threads of one process, and what they cost a daemon on this machine.
 *
 *     crowd RANKS DAEMON_PID
 *
 * Prints a line of JSON for each phase, with the daemon's CPU time for one call of one rank. */
#include "tests/bench/check.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

enum { KEY_ELEMS = 1024 };

typedef struct member {
    pthread_t thread;
    pthread_barrier_t *gate; /* where all members and the main thread meet */
    int rank, size;
    gkv *kv;
    float in[KEY_ELEMS], out[KEY_ELEMS];
} member;

static void join(member *m)
{
    char options[64];
    snprintf(options, sizeof options, "rank=%d size=%d", m->rank, m->size);
    check(gkv_open(&m->kv, options));
}

static void declare(member *m)
{
    check(gkv_init(m->kv, "w", GKV_F32(m->out, KEY_ELEMS), NULL));
    for (size_t i = 0; i < KEY_ELEMS; i++)
        m->in[i] = 1;
}

static void step(member *m)
{
    m->out[KEY_ELEMS - 1] = 0;
    check(gkv_pushpull(m->kv, "w", GKV_F32(m->in, KEY_ELEMS), GKV_F32(m->out, KEY_ELEMS)));
    if (m->out[KEY_ELEMS - 1] != (float)m->size)
        die("rank %d has a wrong sum", m->rank);
}

static void barrier(member *m)
{
    check(gkv_barrier(m->kv));
}

static void checkpoint_shared(member *m)
{
    check(gkv_checkpoint(m->kv, "state", 5, 0, NULL));
}

static void checkpoint_own(member *m)
{
    check(gkv_checkpoint(m->kv, &m->rank, sizeof m->rank, m->rank, NULL));
}

static const struct phase {
    const char *name; /* NULL if it only prepares the next */
    void (*call)(member *);
    int repeats;
} phases[] = {
    {"open", join, 1},
    {NULL, declare, 1},
    {NULL, step, 5},
    {"step", step, 40},
    {"barrier", barrier, 40},
    {"checkpoint", checkpoint_shared, 3},
    {"checkpoint, a state for each rank", checkpoint_own, 3},
};

static void *take_part(void *arg)
{
    member *m = arg;
    for (const struct phase *phase = phases; phase < phases + COUNT_OF(phases); phase++) {
        pthread_barrier_wait(m->gate);
        for (int i = 0; i < phase->repeats; i++)
            phase->call(m);
        pthread_barrier_wait(m->gate);
    }
    pthread_barrier_wait(m->gate);
    check(gkv_close(m->kv));
    return NULL;
}

/* The clock of a thread that is running lags by up to a tick, and the daemon may still be clearing
 * up. So this waits, for a second at most, until the clock stands still. */
static double settled_cpu_us(clockid_t clock)
{
    double cpu_us = -1;
    for (int i = 0; i < 50; i++) {
        struct timespec now;
        if (clock_gettime(clock, &now) != 0)
            die("the daemon has gone");
        double before_us = cpu_us;
        cpu_us = (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
        if (cpu_us == before_us)
            break;
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    }
    return cpu_us;
}

static void allow_all_descriptors(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

int main(int argc, char **argv)
{
    if (argc != 3)
        die("usage: crowd RANKS DAEMON_PID");
    int size = (int)must_parse(argv[1]);
    clockid_t clock;
    int error = clock_getcpuclockid((pid_t)must_parse(argv[2]), &clock);
    if (error)
        die("cannot read the CPU time of process %s: %s", argv[2], strerror(error));
    allow_all_descriptors();

    pthread_barrier_t gate;
    pthread_barrier_init(&gate, NULL, (unsigned)size + 1);
    member *members = must_alloc((size_t)size, sizeof *members);
    for (int rank = 0; rank < size; rank++) {
        members[rank] = (member){.gate = &gate, .rank = rank, .size = size};
        error = pthread_create(&members[rank].thread, NULL, take_part, &members[rank]);
        if (error)
            die("cannot start the thread of rank %d: %s", rank, strerror(error));
    }

    for (const struct phase *phase = phases; phase < phases + COUNT_OF(phases); phase++) {
        double before_us = settled_cpu_us(clock);
        pthread_barrier_wait(&gate);
        pthread_barrier_wait(&gate);
        double cpu_us = (settled_cpu_us(clock) - before_us) / phase->repeats / size;
        if (phase->name)
            printf("{\"phase\": \"%s\", \"cpu_us\": %.3f}\n", phase->name, cpu_us);
        fflush(stdout);
    }

    pthread_barrier_wait(&gate);
    for (int rank = 0; rank < size; rank++)
        pthread_join(members[rank].thread, NULL);
    pthread_barrier_destroy(&gate);
    free(members);
    return 0;
}

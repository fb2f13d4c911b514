/* bare_memory TRIAL...: the least that an allreduce of two processes in shared memory must do.
 *
 * Each has a core to itself, and spins. It copies a chunk of its values into one of its two
 * buffers, and adds the other's chunk to them while they are still in the cache. */
#include "tests/bench/trial.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define RANKS 2
#define CHUNK_ELEMS (128 * KIB / sizeof(float))

typedef struct buffer {
    _Alignas(128) _Atomic uint64_t chunk; /* which one it holds, from 1 */
    _Alignas(128) float values[CHUNK_ELEMS];
} buffer;

typedef struct node {
    buffer *own, *other; /* two of each */
    uint64_t chunk;
} node;

static void relax(void)
{
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static void add(float *restrict sum, const float *restrict values, size_t len)
{
    for (size_t i = 0; i < len; i++)
        sum[i] += values[i];
}

/* Nothing is acknowledged: a rank that offers a chunk has finished with the one before. */
static void step(const trial *t, void *arg)
{
    node *n = arg;
    for (size_t at = 0; at < t->total_elems; at += CHUNK_ELEMS) {
        size_t len = min_u64(t->total_elems - at, CHUNK_ELEMS);
        uint64_t chunk = ++n->chunk;
        buffer *own = &n->own[chunk % 2], *other = &n->other[chunk % 2];
        memcpy(own->values, t->values + at, len * sizeof(float));
        atomic_store_explicit(&own->chunk, chunk, memory_order_release);
        while (atomic_load_explicit(&other->chunk, memory_order_acquire) != chunk)
            relax();
        add(t->values + at, other->values, len);
    }
}

static void take_core(int rank)
{
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) < RANKS)
        die("it needs %d cores", RANKS);
    for (int core = 0, index = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && index++ != rank)
            CPU_CLR(core, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
}

int main(int argc, char **argv)
{
    buffer(*buffers)[2] = mmap(NULL, RANKS * sizeof *buffers, PROT_READ | PROT_WRITE,
                               MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED)
        die("out of memory");
    for (int rank = 0; rank < RANKS; rank++) {
        pid_t child = fork();
        if (child < 0)
            die("cannot fork");
        if (child > 0)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL); /* or it would spin for a rank that has failed */
        take_core(rank);
        node n = {buffers[rank], buffers[!rank]};
        for (int i = 1; i < argc; i++)
            trial_run(argv[i], rank, RANKS, step, &n);
        return 0;
    }
    for (int status; wait(&status) > 0;)
        if (status != 0)
            die("a rank has failed");
    return 0;
}

/* Runs the library and its servers on a simulated machine, one seed after another. */
#include "tests/sim/census.h"
#include "tests/sim/play.h"

#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* A leak shows only when a process exits, so each takes a few seeds. */
#define SEEDS_PER_PROCESS 100
#define SEED_LIMIT_S 300
#define MOST_FAILURES 20

static int only = -1; /* the one play of all seeds */

static _Noreturn void usage(const char *program)
{
    fprintf(stderr,
            "usage: %s [--seed FIRST] [--count SEEDS] [--life | --relays | --publish | --replicas] "
            "[--verbose] [--census]\n",
            program);
    exit(2);
}

static uint64_t number(const char *program, const char *text)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (*text < '0' || *text > '9' || *end)
        usage(program);
    return value;
}

static play play_of(uint64_t seed)
{
    if (only >= 0)
        return (play)only;
    return seed % 3 == 0    ? PLAY_LIFE
           : seed % 12 == 1 ? PLAY_PUBLICATION
           : seed % 12 == 2 ? PLAY_REPLICAS
                            : PLAY_TRAINING;
}

static void simulate(uint64_t seed)
{
    play kind = play_of(seed);
    if (kind == PLAY_LIFE)
        simulate_life(seed);
    else if (kind == PLAY_PUBLICATION)
        simulate_publication(seed);
    else
        simulate_training(seed, kind);
}

/* Runs seeds in a child, which counts `*seed` up to `end`. False if it fails. */
static bool run_seeds(uint64_t *seed, uint64_t end)
{
    pid_t child = fork();
    if (child == 0) {
        for (; *seed < end; ++*seed) {
            alarm(SEED_LIMIT_S);
            census_next_seed();
            simulate(*seed);
        }
        exit(EXIT_SUCCESS);
    }
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"seed", required_argument, NULL, 's'},
        {"count", required_argument, NULL, 'n'},
        {"verbose", no_argument, NULL, 'v'},
        {"census", no_argument, NULL, 'c'},
        {"life", no_argument, &only, PLAY_LIFE},
        {"relays", no_argument, &only, PLAY_RELAYS},
        {"publish", no_argument, &only, PLAY_PUBLICATION},
        {"replicas", no_argument, &only, PLAY_REPLICAS},
        {0},
    };
    uint64_t first = 1, count = 1, failed = 0;
    bool wants_census = false;
    const char *flag = NULL; /* that names the play */
    for (int c, index = 0; (c = getopt_long(argc, argv, "s:n:vc", options, &index)) != -1;) {
        if (c == 's' || c == 'n')
            *(c == 's' ? &first : &count) = number(*argv, optarg);
        else if (c == 0)
            flag = options[index].name;
        else if (c == 'v')
            sim_verbose = true;
        else if (c == 'c')
            wants_census = true;
        else
            usage(*argv);
    }
    uint64_t *seed =
        mmap(NULL, sizeof *seed, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (optind < argc || count == 0 || seed == MAP_FAILED || !census_open())
        usage(*argv);
    clearenv(); /* where the library would find options, and a launcher */
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* Memory that stays with the process need not be faulted in for each seed. */
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    mallopt(M_TRIM_THRESHOLD, GIB);

    for (*seed = first; *seed < first + count && failed < MOST_FAILURES;) {
        uint64_t from = *seed, end = min_u64(first + count, from + SEEDS_PER_PROCESS);
        if (run_seeds(seed, end))
            continue;
        failed++;
        printf("FAILED: %s%s%s", *argv, flag ? " --" : "", flag ? flag : "");
        if (*seed == end)
            printf(" --seed %" PRIu64 " --count %" PRIu64 "\n", from, end - from);
        else
            printf(" --seed %" PRIu64 " --verbose\n", (*seed)++);
    }
    if (wants_census)
        census_print();
    printf("%" PRIu64 " passed, %" PRIu64 " failed\n", *seed - first - failed, failed);
    return failed > 0;
}

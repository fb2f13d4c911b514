/* Runs the library and its servers on a simulated machine, one seed after another. */
#include "tests/sim/census.h"
#include "tests/sim/launcher.h"
#include "tests/sim/life/life.h"
#include "tests/sim/os/kernel.h"
#include "tests/sim/publish/publish.h"

#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* A leak shows only when a process exits, so each takes a few seeds. */
#define SEEDS_PER_PROCESS 100
#define SEED_LIMIT_S 300
#define MOST_FAILURES 20

static const char *only = ""; /* the one kind of seed, as its flag names it */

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

static void simulate(uint64_t seed)
{
    if (*only ? strcmp(only, "life") == 0 : seed % 3 == 0)
        simulate_life(seed);
    else if (*only ? strcmp(only, "publish") == 0 : seed % 12 == 1)
        simulate_publication(seed);
    else
        simulate_training(seed, strcmp(only, "relays") == 0 ? THEME_RELAYS
                                : *only || seed % 12 == 2   ? THEME_REPLICAS
                                                            : THEME_ANY);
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
        {"life", no_argument, NULL, 'l'},
        {"verbose", no_argument, NULL, 'v'},
        {"census", no_argument, NULL, 'c'},
        {"relays", no_argument, NULL, 'r'},
        {"publish", no_argument, NULL, 'p'},
        {"replicas", no_argument, NULL, 'm'},
        {0},
    };
    uint64_t first = 1, count = 1, failed = 0;
    bool wants_census = false;
    for (int c; (c = getopt_long(argc, argv, "s:n:lrpmvc", options, NULL)) != -1;) {
        if (c == 's' || c == 'n')
            *(c == 's' ? &first : &count) = number(*argv, optarg);
        else if (c == 'l' || c == 'r' || c == 'p' || c == 'm')
            only = c == 'l' ? "life" : c == 'r' ? "relays" : c == 'p' ? "publish" : "replicas";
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
        printf("FAILED: %s%s%s", *argv, *only ? " --" : "", only);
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

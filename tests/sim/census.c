#include "tests/sim/census.h"

#include "tests/sim/os/kernel.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MAX_LINES 256

typedef struct line {
    const char *topic, *what;
    uint64_t seeds, times, last_seed;
} line;

static struct {
    uint64_t seed;
    size_t count;
    line lines[MAX_LINES];
} * census;

bool census_open(void)
{
    census = mmap(NULL, sizeof *census, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return census != MAP_FAILED;
}

static int compare_lines(const void *a, const void *b)
{
    const line *x = a, *y = b;
    int order = strcmp(x->topic, y->topic);
    return order ? order : strcmp(x->what, y->what);
}

void census_note(const char *topic, const char *what)
{
    line wanted = {topic, what};
    line *l = bsearch(&wanted, census->lines, census->count, sizeof *l, compare_lines);
    if (!l) {
        REQUIRE(census->count < MAX_LINES, "the census is full");
        for (l = &census->lines[census->count++];
             l > census->lines && compare_lines(l - 1, &wanted) > 0; l--)
            *l = l[-1];
        *l = wanted;
    }
    l->times++;
    l->seeds += l->last_seed != census->seed;
    l->last_seed = census->seed;
}

void census_next_seed(void)
{
    census->seed++;
}

void census_print(void)
{
    printf("%9s %10s\n", "seeds", "times");
    for (const line *l = census->lines; l < census->lines + census->count; l++)
        printf("%9" PRIu64 " %10" PRIu64 "  %s: %s\n", l->seeds, l->times, l->topic, l->what);
}

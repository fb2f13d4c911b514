#include "server/machine.h"

#include "base/util.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* The file's first or second number. 0 for no file, and for "max" or -1, which mean no limit. */
static uint64_t read_number(const char *directory, const char *name, int index)
{
    char path[PATH_MAX], text[64] = "", *at = text;
    int len = snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = len < PATH_MAX ? fopen(path, "re") : NULL;
    if (!file)
        return 0;
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    long long value = 0;
    for (int i = 0; i <= index; i++)
        value = strtoll(at, &at, 10);
    return value > 0 ? (uint64_t)value : 0;
}

static void lower(uint64_t *value, uint64_t limit, uint64_t per)
{
    if (limit > 0 && per > 0)
        *value = min_u64(*value, ceil_div(limit, per));
}

/* A limit may be set on any ancestor, and under the names of either version of cgroups. */
static void apply_cgroup(machine *m, const char *root, const char *controller, const char *group)
{
    char dir[PATH_MAX];
    int mount_len = snprintf(dir, sizeof dir, "%s/sys/fs/cgroup/%s", root, controller);
    if (mount_len >= PATH_MAX)
        return;
    snprintf(dir + mount_len, sizeof dir - (size_t)mount_len, "%s", group);
    for (char *end = strchr(dir, '\0'); end; end = strrchr(dir + mount_len, '/')) {
        *end = '\0';
        lower(&m->memory_bytes, read_number(dir, "memory.max", 0), 1);
        lower(&m->memory_bytes, read_number(dir, "memory.limit_in_bytes", 0), 1);
        lower(&m->cores, read_number(dir, "cpu.max", 0), read_number(dir, "cpu.max", 1));
        lower(&m->cores, read_number(dir, "cpu.cfs_quota_us", 0),
              read_number(dir, "cpu.cfs_period_us", 0));
    }
}

machine machine_measure(const char *root)
{
    machine m = {(uint64_t)sysconf(_SC_NPROCESSORS_ONLN),
                 (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE)};
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        m.cores = (uint64_t)CPU_COUNT(&allowed);

    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    if (!file)
        return m;
    while (fgets(line, sizeof line, file)) { /* ID:CONTROLLER:GROUP */
        char *rest = line;
        strsep(&rest, ":");
        const char *controller = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (group)
            apply_cgroup(&m, root, controller, group);
    }
    fclose(file);
    return m;
}

void machine_allow_descriptors(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

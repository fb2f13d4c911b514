/* Preloaded into a program, makes its disk fail in the way that the file $BAD_DISK names, for as
 * long as that file exists. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_ordered(const char *fault)
{
    char order[32] = "";
    const char *path = getenv("BAD_DISK");
    int fd = path ? open(path, O_RDONLY) : -1;
    bool ordered = fd >= 0 && read(fd, order, sizeof order - 1) > 0 && strcmp(order, fault) == 0;
    if (fd >= 0)
        close(fd);
    return ordered;
}

static int fail(void)
{
    errno = EIO;
    return -1;
}

FILE *fopen(const char *filename, const char *modes)
{
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    return real(*modes == 'w' && is_ordered("full") ? "/dev/full" : filename, modes);
}

int fsync(int fd)
{
    struct stat info;
    bool is_file = fstat(fd, &info) == 0 && S_ISREG(info.st_mode);
    while (is_file && is_ordered("stall"))
        usleep(1000);
    if (is_ordered(is_file ? "sync" : "sync of a directory"))
        return fail();
    return (int)syscall(SYS_fsync, fd);
}

int sync_file_range(int fd, off64_t offset, off64_t count, unsigned flags)
{
    if (flags & SYNC_FILE_RANGE_WAIT_BEFORE && is_ordered("writeback"))
        return fail();
    return (int)syscall(SYS_sync_file_range, fd, offset, count, flags);
}

int rename(const char *old, const char *new)
{
    return is_ordered("rename") ? fail() : renameat(AT_FDCWD, old, AT_FDCWD, new);
}

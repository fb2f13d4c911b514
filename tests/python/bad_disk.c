/* Preloaded into a program, makes its disk fail in the way that the file $BAD_DISK names, for as
 * long as that file exists. It holds a fault's name, or "CALL ERRNO TEXT": that kind of call then
 * fails on paths that contain the text, or with an ERRNO of 0 stalls. The first call that is struck
 * so makes the file $BAD_DISK.struck. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define BULK_BYTES 16384

typedef struct order {
    char text[512];
} order;

static order read_order(void)
{
    order out = {""};
    int saved = errno;
    const char *path = getenv("BAD_DISK");
    int fd = path ? (int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd >= 0) {
        syscall(SYS_read, fd, out.text, sizeof out.text - 1);
        close(fd);
    }
    errno = saved;
    return out;
}

static bool is_ordered(const char *fault)
{
    return strcmp(read_order().text, fault) == 0;
}

static void note_strike(void)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.struck", getenv("BAD_DISK"));
    close((int)syscall(SYS_openat, AT_FDCWD, path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
}

/* Whether a call on `name`, relative to `fd`, is to fail. If so it sets errno. */
static bool strikes(const char *call, int fd, const char *name)
{
    order given = read_order();
    size_t len = strlen(call);
    if (strncmp(given.text, call, len) != 0 || given.text[len] != ' ')
        return false;
    char *text, link[32], base[PATH_MAX] = "", path[2 * PATH_MAX];
    int error = (int)strtol(given.text + len, &text, 10);
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (fd != AT_FDCWD && readlink(link, base, sizeof base - 1) < 0)
        return false;
    snprintf(path, sizeof path, "%s/%s", base, name);
    if (*text != ' ' || !strstr(path, text + 1))
        return false;
    note_strike();
    while (error == 0 && is_ordered(given.text))
        usleep(1000);
    errno = error ? error : errno;
    return error != 0;
}

static int fail(void)
{
    errno = EIO;
    return -1;
}

/* ---- Writing ---- */

int fsync(int fd)
{
    struct stat info;
    bool is_file = fstat(fd, &info) == 0 && S_ISREG(info.st_mode);
    while (is_file && is_ordered("stall"))
        usleep(1000);
    if (is_ordered(is_file ? "sync" : "sync of a directory"))
        return fail();
    return strikes(is_file ? "fsync" : "fsync-directory", fd, "") ? -1 : REAL(fsync)(fd);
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

/* ---- Opening ---- */

FILE *fopen(const char *filename, const char *modes)
{
    if (strikes("open", AT_FDCWD, filename))
        return NULL;
    return REAL(fopen)(*modes == 'w' && is_ordered("full") ? "/dev/full" : filename, modes);
}

static int open_with(int fd, const char *file, int oflag, va_list rest)
{
    bool creates = oflag & O_CREAT || (oflag & O_TMPFILE) == O_TMPFILE;
    mode_t mode = creates ? va_arg(rest, mode_t) : 0;
    if (strikes(oflag & O_DIRECTORY ? "opendir" : "open", fd, file))
        return -1;
    return (int)syscall(SYS_openat, fd, file, oflag, mode);
}

int open(const char *file, int oflag, ...)
{
    va_list rest;
    va_start(rest, oflag);
    int opened = open_with(AT_FDCWD, file, oflag, rest);
    va_end(rest);
    return opened;
}

int openat(int fd, const char *file, int oflag, ...)
{
    va_list rest;
    va_start(rest, oflag);
    int opened = open_with(fd, file, oflag, rest);
    va_end(rest);
    return opened;
}

DIR *opendir(const char *name)
{
    return strikes("opendir", AT_FDCWD, name) ? NULL : REAL(opendir)(name);
}

/* ---- Reading ---- */

struct dirent *readdir(DIR *dirp)
{
    return strikes("readdir", dirfd(dirp), "") ? NULL : REAL(readdir)(dirp);
}

int stat(const char *file, struct stat *buf)
{
    return strikes("stat", AT_FDCWD, file) ? -1 : REAL(stat)(file, buf);
}

int fstatat(int fd, const char *file, struct stat *buf, int flag)
{
    return strikes("stat", fd, file) ? -1 : REAL(fstatat)(fd, file, buf, flag);
}

int access(const char *name, int type)
{
    return strikes("stat", AT_FDCWD, name) ? -1 : REAL(access)(name, type);
}

/* A "bulk-read" is of a file's data, and not only of its headers. */
static bool strikes_read(int fd, size_t len_bytes)
{
    return strikes("read", fd, "") || (len_bytes >= BULK_BYTES && strikes("bulk-read", fd, ""));
}

ssize_t read(int fd, void *buf, size_t nbytes)
{
    return strikes_read(fd, nbytes) ? -1 : syscall(SYS_read, fd, buf, nbytes);
}

ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset)
{
    return strikes_read(fd, nbytes) ? -1 : syscall(SYS_pread64, fd, buf, nbytes, offset);
}

size_t fread(void *ptr, size_t size, size_t n, FILE *stream)
{
    if (!strikes_read(fileno(stream), size * n))
        return REAL(fread)(ptr, size, n, stream);
    stream->_flags |= _IO_ERR_SEEN;
    return 0;
}

#include "tests/support/scratch.h"

#include "tests/support/check.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ROOT_VARIABLE "TEST_SCRATCH_ROOT"

/* Blocks are never freed. The chain keeps them reachable, so that they do not count as leaks. */
typedef struct block {
    struct block *next;
    max_align_t data[];
} block;

static block *_Atomic blocks;

void *scratch_alloc(size_t bytes)
{
    block *b = calloc(1, sizeof *b + bytes);
    CHECK(b);
    b->next = atomic_exchange(&blocks, b);
    return b->data;
}

void *scratch_shared(size_t bytes)
{
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(data != MAP_FAILED);
    return data;
}

char *scratch_text(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, args) + 1;
    va_end(args);
    char *text = scratch_alloc(bytes);
    va_start(args, format);
    vsnprintf(text, bytes, format, args);
    va_end(args);
    return text;
}

char *scratch_repeat(const char *text, size_t times)
{
    char *all = scratch_alloc(strlen(text) * times + 1);
    for (char *end = all; times-- > 0;)
        end = stpcpy(end, text);
    return all;
}

const char *scratch_dir(void)
{
    static char *dir;
    if (!dir) {
        dir = scratch_text("%s/XXXXXX", scratch_root());
        CHECK_THAT(mkdtemp(dir), "%s: %s", dir, strerror(errno));
    }
    return dir;
}

const char *scratch_path(const char *name)
{
    return scratch_text("%s/%s", scratch_dir(), name);
}

const char *scratch_write(const char *name, const char *text)
{
    const char *path = scratch_path(name);
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    CHECK_THAT(fd >= 0 && dprintf(fd, "%s", text) >= 0, "%s: %s", path, strerror(errno));
    close(fd);
    return path;
}

char *scratch_read(const char *path, size_t *len_bytes)
{
    struct stat info;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    CHECK_THAT(fd >= 0 && fstat(fd, &info) == 0, "%s: %s", path, strerror(errno));
    size_t capacity = max_u64((uint64_t)info.st_size, 8192); /* /proc's files claim to be empty */
    char *text = scratch_alloc(capacity + 1);
    size_t len = 0;
    for (ssize_t got; len < capacity && (got = read(fd, text + len, capacity - len)) > 0;)
        len += (size_t)got;
    close(fd);
    if (len_bytes)
        *len_bytes = len;
    return text;
}

const char *scratch_root(void)
{
    return getenv(ROOT_VARIABLE);
}

void scratch_root_create(void)
{
    const char *parent = getenv("TMPDIR");
    char *root = scratch_text("%s/gradkv-test-XXXXXX", parent ? parent : "/tmp");
    CHECK_THAT(mkdtemp(root), "%s: %s", root, strerror(errno));
    setenv(ROOT_VARIABLE, root, 1);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *where)
{
    (void)info, (void)type, (void)where;
    remove(path);
    return 0;
}

void scratch_root_remove(void)
{
    nftw(scratch_root(), remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

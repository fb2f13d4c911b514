#include "tests/sim/os/disk.h"

#include "base/bytes.h"
#include "base/list.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define FIRST_FD (1 << 23) /* between the real ones and the network's */
#define MAX_HANDLES 256
#define NAME_BYTES 72

/* A file or directory. One that has been removed stays, with no name, since that may be undone. */
typedef struct node {
    list link, children;
    struct node *parent;
    char name[NAME_BYTES], synced_name[NAME_BYTES];
    writer data;
    size_t synced_len;
    const process *locker;
    bool is_directory;
} node;

typedef struct handle {
    node *node; /* NULL if it is free */
    const process *owner;
    FILE *stream;
    size_t at;
    list *cursor;
    struct dirent item;
} handle;

static node root;
static handle handles[MAX_HANDLES];
static uint32_t slowest_us;

#define EACH_CHILD(child, n) LIST_EACH (node, child, &(n)->children, link)

void disk_start(uint32_t latency_us)
{
    slowest_us = latency_us;
    list_init(&root.children);
}

static void free_children(node *n) /* NOLINT(misc-no-recursion) */
{
    EACH_CHILD (child, n) {
        free_children(child);
        writer_fini(&child->data);
        free(child);
    }
}

void disk_finish(void)
{
    for (const handle *h = handles; h < handles + MAX_HANDLES; h++)
        REQUIRE(!h->node, "a file is left open");
    free_children(&root);
}

static int refuse(int error)
{
    errno = error;
    return -1;
}

/* Every call takes a while, so that a crash can fall between any two. */
static bool gets_through(void)
{
    fiber_sleep(any_scale(&sim_dice, 1, slowest_us));
    errno = EIO;
    return !process_self()->killed;
}

static bool may_write(void)
{
    return gets_through() && !process_self()->disk_fails;
}

/* ---- Names ---- */

static node *child_named(node *parent, const char *name, size_t len)
{
    EACH_CHILD (child, parent)
        if (strncmp(child->name, name, len) == 0 && child->name[len] == '\0')
            return child;
    errno = ENOENT;
    return NULL;
}

static node *find_prefix(const char *path, const char *end)
{
    node *n = &root;
    for (size_t len; n && (path += strspn(path, "/")) < end; path += len) {
        len = strcspn(path, "/");
        n = child_named(n, path, len);
    }
    return n;
}

static node *find(const char *path)
{
    return find_prefix(path, path + strlen(path));
}

static node *add_child(node *parent, const char *name)
{
    node *n = calloc(1, sizeof *n);
    REQUIRE(n, "out of memory");
    n->parent = parent;
    text_copy(n->name, sizeof n->name, name);
    list_init(&n->children);
    list_append(&parent->children, &n->link);
    return n;
}

static node *create(const char *path)
{
    const char *name = strrchr(path, '/') + 1;
    node *parent = find_prefix(path, name);
    return parent ? add_child(parent, name) : NULL;
}

static int erase(node *n)
{
    if (!n)
        return -1;
    EACH_CHILD (child, n)
        if (*child->name)
            return refuse(ENOTEMPTY);
    sim_say("removes %s/%s", n->parent->name, n->name);
    *n->name = '\0';
    return 0;
}

STAND_IN(int, access, const char *path, int how)
{
    (void)how;
    return gets_through() && find(path) ? 0 : -1;
}

STAND_IN(int, mkdir, const char *path, mode_t mode)
{
    (void)mode;
    if (!may_write())
        return -1;
    if (find(path))
        return refuse(EEXIST);
    node *n = create(path);
    if (n)
        n->is_directory = true;
    return n ? 0 : -1;
}

STAND_IN(int, rmdir, const char *path)
{
    return gets_through() ? erase(find(path)) : -1;
}

STAND_IN(int, unlink, const char *path)
{
    return stand_in_rmdir(path);
}

STAND_IN(int, rename, const char *from, const char *to)
{
    node *n = may_write() ? find(from) : NULL;
    if (!n || (find(to) && erase(find(to)) != 0))
        return -1;
    REQUIRE(n->parent == find_prefix(to, strrchr(to, '/')), "a rename to another directory");
    text_copy(n->name, sizeof n->name, strrchr(to, '/') + 1);
    sim_say("writes %s", to);
    return 0;
}

static void lose_power(node *n) /* NOLINT(misc-no-recursion) */
{
    n->data.len = n->synced_len += below(&sim_dice, n->data.len - n->synced_len + 1);
    EACH_CHILD (child, n) {
        const char *old = child->synced_name;
        if (one_in(&sim_dice, 2) && !(*old && child_named(n, old, strlen(old))))
            memcpy(child->name, old, NAME_BYTES);
        memcpy(child->synced_name, child->name, NAME_BYTES);
        lose_power(child);
    }
}

void disk_lose_power(const char *path)
{
    node *n = find(path);
    if (n)
        lose_power(n);
}

void disk_remove(const char *path)
{
    node *n = find(path);
    if (n)
        *n->name = *n->synced_name = '\0';
}

static void copy_tree(node *from, node *to) /* NOLINT(misc-no-recursion) */
{
    memcpy(to->synced_name, to->name, NAME_BYTES);
    put_bytes(&to->data, from->data.data, from->data.len);
    to->synced_len = to->data.len;
    to->is_directory = from->is_directory;
    EACH_CHILD (child, from)
        if (*child->name)
            copy_tree(child, add_child(to, child->name));
}

void disk_copy(const char *from, const char *to)
{
    disk_remove(to);
    node *original = find(from), *copy = create(to);
    REQUIRE(original && copy, "cannot copy %s to %s", from, to);
    copy_tree(original, copy);
}

/* ---- Descriptors ---- */

static handle *handle_new(node *n)
{
    handle *h = handles;
    while (h->node)
        REQUIRE(++h < handles + MAX_HANDLES, "too many files");
    if (n)
        *h = (handle){n, process_self(), .cursor = &n->children};
    return n ? h : NULL;
}

static handle *handle_of(int fd)
{
    REQUIRE(fd >= FIRST_FD && fd < FIRST_FD + MAX_HANDLES && handles[fd - FIRST_FD].node,
            "descriptor %d is not an open file", fd);
    return &handles[fd - FIRST_FD];
}

static int descriptor_of(const handle *h)
{
    return h ? FIRST_FD + (int)(h - handles) : -1;
}

static handle *open_file(const char *path, bool creates)
{
    if (!(creates ? may_write() : gets_through()))
        return NULL;
    node *n = find(path);
    return handle_new(!n && creates ? create(path) : n);
}

STAND_IN(int, open, const char *path, int flags)
{
    return descriptor_of(open_file(path, flags & O_CREAT));
}

bool disk_close(int fd)
{
    if (fd < FIRST_FD || fd >= FIRST_FD + MAX_HANDLES)
        return false;
    handle *h = handle_of(fd);
    if (h->node->locker == h->owner)
        h->node->locker = NULL;
    h->node = NULL;
    return true;
}

STAND_IN(int, flock, int fd, int how)
{
    (void)how;
    node *n = handle_of(fd)->node;
    if (n->locker && !n->locker->killed)
        return refuse(EWOULDBLOCK);
    n->locker = process_self();
    return 0;
}

STAND_IN(int, fsync, int fd)
{
    node *n = handle_of(fd)->node;
    if (!may_write())
        return -1;
    n->synced_len = n->data.len;
    EACH_CHILD (child, n)
        memcpy(child->synced_name, child->name, NAME_BYTES);
    return 0;
}

/* ---- Directories ---- */

STAND_IN(handle *, opendir, const char *path)
{
    return open_file(path, false);
}

STAND_IN(int, dirfd, const handle *h)
{
    return descriptor_of(h);
}

STAND_IN(int, closedir, handle *h)
{
    disk_close(descriptor_of(h));
    return 0;
}

STAND_IN(struct dirent *, readdir, handle *h)
{
    while (h->cursor->next != &h->node->children) {
        h->cursor = h->cursor->next;
        text_copy(h->item.d_name, sizeof h->item.d_name, CONTAINER_OF(h->cursor, node, link)->name);
        if (*h->item.d_name)
            return &h->item;
    }
    return NULL;
}

STAND_IN(int, stat, const char *path, struct stat *info)
{
    const node *n = find(path);
    *info = (struct stat){.st_size = n ? (off_t)n->data.len : 0};
    return n ? 0 : -1;
}

STAND_IN(int, lstat, const char *path, struct stat *info)
{
    const node *n = find(path);
    *info = (struct stat){.st_mode = n && n->is_directory ? S_IFDIR : S_IFREG};
    return n ? 0 : -1;
}

STAND_IN(int, unlinkat, int fd, const char *name, int flags)
{
    (void)flags;
    return gets_through() ? erase(child_named(handle_of(fd)->node, name, strlen(name))) : -1;
}

/* ---- Streams ---- */

static ssize_t on_read(void *arg, char *out, size_t len)
{
    handle *h = arg;
    const writer *data = &h->node->data;
    len = min_u64(len, data->len - min_u64(h->at, data->len));
    if (len > 0)
        memcpy(out, data->data + h->at, len);
    h->at += len;
    return (ssize_t)len;
}

static ssize_t on_write(void *arg, const char *in, size_t len)
{
    handle *h = arg;
    errno = ENOSPC;
    if (h->owner->killed || h->owner->disk_fails)
        return 0;
    put_bytes(&h->node->data, in, len);
    return (ssize_t)len;
}

static int on_seek(void *arg, off64_t *offset, int whence)
{
    handle *h = arg;
    h->at = (size_t)*offset + (whence == SEEK_CUR ? h->at : 0);
    *offset = (off64_t)h->at;
    return 0;
}

static int on_close(void *arg)
{
    return stand_in_closedir(arg);
}

STAND_IN(FILE *, fopen, const char *path, const char *mode)
{
    handle *h = open_file(path, *mode != 'r');
    if (!h)
        return NULL;
    if (*mode == 'w')
        h->node->data.len = h->node->synced_len = 0;
    h->stream = fopencookie(h, mode, (cookie_io_functions_t){on_read, on_write, on_seek, on_close});
    REQUIRE(h->stream, "out of memory");
    return h->stream;
}

STAND_IN(int, fileno, const FILE *stream)
{
    for (const handle *h = handles; h < handles + MAX_HANDLES; h++)
        if (h->node && h->stream == stream)
            return descriptor_of(h);
    return refuse(EBADF);
}

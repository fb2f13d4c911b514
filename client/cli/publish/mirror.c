#include "client/cli/publish/mirror.h"

#include "base/clock.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define HIDDEN ".gradkv-follow"
#define CURRENT "current"
#define NEXT "next"
#define VERSION_PATTERN "v[0-9]*.[0-9a-f]*"
#define AS_FOLDER (O_RDONLY | O_DIRECTORY | O_CLOEXEC)

/* The names in a folder that are not hidden, or with `all`, any. */
#define EACH_NAME(name, dir, all) for (const char *name; (name = next_name(dir, all));)

static const char *next_name(DIR *dir, bool all)
{
    const struct dirent *entry = dir ? readdir(dir) : NULL;
    while (entry && !all && entry->d_name[0] == '.')
        entry = readdir(dir);
    return entry ? entry->d_name : NULL;
}

static DIR *list_at(int fd, const char *name, int flags)
{
    int folder = openat(fd, name, AS_FOLDER | flags);
    return folder < 0 ? NULL : must(fdopendir(folder));
}

static void end_list(DIR *dir)
{
    if (dir)
        closedir(dir);
}

static gkv_status lock(mirror *m, fault *err)
{
    m->lock_fd = openat(m->hidden_fd, "lock", O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (m->lock_fd >= 0 && flock(m->lock_fd, LOCK_EX | LOCK_NB) == 0)
        return GKV_OK;
    if (errno == EWOULDBLOCK)
        return fault_set(err, GKV_E_BUSY, "another 'gradkv follow' keeps %s", m->path);
    return fault_errno(err, "cannot lock %s/" HIDDEN, m->path);
}

gkv_status mirror_init(mirror *m, const char *path, fault *err)
{
    *m = (mirror){.fd = -1, .hidden_fd = -1, .lock_fd = -1};
    TRY(path_make_folders(path, err));
    m->path = realpath(path, NULL);
    m->fd = m->path ? open(m->path, AS_FOLDER) : -1;
    if (m->fd < 0)
        return fault_errno(err, "cannot open the folder '%s'", path);
    m->current = path_in(m->path, HIDDEN "/" CURRENT);
    if (mkdirat(m->fd, HIDDEN, 0777) == 0 || errno == EEXIST)
        m->hidden_fd = openat(m->fd, HIDDEN, AS_FOLDER | O_NOFOLLOW);
    if (m->hidden_fd < 0)
        return fault_errno(err, "cannot make the folder %s/" HIDDEN, m->path);
    return lock(m, err);
}

/* What cannot be removed now is tried again with the next version. */
static void remove_version(const mirror *m, const char *version)
{
    DIR *files = list_at(m->hidden_fd, version, O_NOFOLLOW);
    EACH_NAME (name, files, true)
        unlinkat(dirfd(files), name, 0);
    end_list(files);
    unlinkat(m->hidden_fd, version, AT_REMOVEDIR);
}

static const char *staged_name(const mirror *m)
{
    return strrchr(m->staged, '/') + 1;
}

void mirror_fini(mirror *m)
{
    if (m->staged)
        remove_version(m, staged_name(m));
    const int fds[] = {m->fd, m->hidden_fd, m->lock_fd};
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    free(m->path);
    free(m->current);
    free(m->staged);
}

typedef struct target {
    char text[sizeof HIDDEN + sizeof CURRENT + NAME_MAX + 2];
} target;

static target target_for(const char *name)
{
    target out;
    snprintf(out.text, sizeof out.text, HIDDEN "/" CURRENT "/%s", name);
    return out;
}

static bool links_to(int fd, const char *name, const char *wanted)
{
    target found = {""};
    return readlinkat(fd, name, found.text, sizeof found.text - 1) > 0 &&
           strcmp(found.text, wanted) == 0;
}

static bool is_ours(const mirror *m, const char *name)
{
    return links_to(m->fd, name, target_for(name).text);
}

bool mirror_has_foreign(const mirror *m, const char *name)
{
    struct stat info;
    return fstatat(m->fd, name, &info, AT_SYMLINK_NOFOLLOW) == 0 && !is_ours(m, name);
}

gkv_status mirror_begin(mirror *m, uint64_t version, fault *err)
{
    DIR *versions = list_at(m->hidden_fd, ".", 0);
    EACH_NAME (name, versions, false)
        if (fnmatch(VERSION_PATTERN, name, 0) == 0 && !links_to(m->hidden_fd, CURRENT, name))
            remove_version(m, name);
    end_list(versions);

    /* A number comes again when a follower restarts, or a publication is made anew. */
    char name[sizeof HIDDEN + 48];
    snprintf(name, sizeof name, HIDDEN "/v%" PRIu64 ".%" PRIx64, version,
             clock_read_us(CLOCK_REALTIME));
    if (mkdirat(m->fd, name, 0777) != 0)
        return fault_errno(err, "cannot make the folder %s/%s", m->path, name);
    m->staged = path_in(m->path, name);
    return GKV_OK;
}

gkv_status mirror_carry_over(mirror *m, bool (*wanted)(const char *name), fault *err)
{
    gkv_status status = GKV_OK;
    DIR *files = list_at(m->hidden_fd, CURRENT, 0);
    EACH_NAME (name, files, false) {
        char *to = path_in(m->staged, name);
        if (wanted(name) && linkat(dirfd(files), name, AT_FDCWD, to, 0) != 0)
            status = fault_errno(err, "cannot make %s", to);
        free(to);
    }
    end_list(files);
    return status;
}

static gkv_status add_links(const mirror *m, fault *err)
{
    DIR *files = list_at(m->hidden_fd, staged_name(m), 0);
    gkv_status status = files ? GKV_OK : fault_errno(err, "cannot list %s", m->staged);
    EACH_NAME (name, files, false)
        if (symlinkat(target_for(name).text, m->fd, name) != 0 && errno != EEXIST)
            status = fault_errno(err, "cannot make the link %s/%s", m->path, name);
    end_list(files);
    return status;
}

static void remove_dead_links(const mirror *m)
{
    DIR *links = list_at(m->fd, ".", 0);
    EACH_NAME (name, links, false)
        if (is_ours(m, name) && faccessat(m->fd, name, F_OK, 0) != 0 && errno == ENOENT)
            unlinkat(m->fd, name, 0);
    end_list(links);
}

/* Not every file system can sync a folder, and then only a loss of power can tell. */
gkv_status mirror_switch(mirror *m, fault *err)
{
    TRY(add_links(m, err));
    fsync(m->fd);
    unlinkat(m->hidden_fd, NEXT, 0);
    if (symlinkat(staged_name(m), m->hidden_fd, NEXT) != 0 ||
        renameat(m->hidden_fd, NEXT, m->hidden_fd, CURRENT) != 0)
        return fault_errno(err, "cannot make the link %s", m->current);
    fsync(m->hidden_fd);
    free(m->staged);
    m->staged = NULL;
    remove_dead_links(m);
    return GKV_OK;
}

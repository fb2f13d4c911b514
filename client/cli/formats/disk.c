#include "client/cli/formats/disk.h"

#include "base/clock.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define SCRATCH_IN_MEMORY_BYTES (16 * MIB)

gkv_status disk_read(place from, void *data, size_t len, fault *err)
{
    for (size_t done = 0; done < len;) {
        ssize_t got = pread(from.fd, (char *)data + done, len - done, (off_t)(from.offset + done));
        if (got < 0)
            return fault_errno(err, "cannot read");
        if (got == 0)
            return fault_set(err, GKV_E_DATA, "truncated at byte %" PRIu64, from.offset + done);
        done += (size_t)got;
    }
    return GKV_OK;
}

gkv_status disk_write(place to, const void *data, size_t len, fault *err)
{
    for (size_t done = 0; done < len;) {
        ssize_t put =
            pwrite(to.fd, (const char *)data + done, len - done, (off_t)(to.offset + done));
        if (put < 0)
            return fault_errno(err, "cannot write");
        done += (size_t)put;
    }
    return GKV_OK;
}

static char *temporary_name(const char *folder)
{
    return must_print("%s/.gradkv-%d-%" PRIx64, folder, getpid(), clock_now_us());
}

/* Makes a file with no name, or where the file system cannot (NFS), one with the name `*name`. */
static gkv_status create_in(const char *folder, mode_t mode, int *fd, char **name, fault *err)
{
    *fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    *name = *fd < 0 ? temporary_name(folder) : NULL;
    if (*name)
        *fd = open(*name, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
    if (*fd >= 0)
        return GKV_OK;
    fault_format_errno(err, "cannot create a file in %s", folder);
    free(*name);
    *name = NULL;
    return GKV_E_SYSTEM;
}

static gkv_status scratch_open_in(int *fd, const char *folder, fault *err)
{
    char *name;
    TRY(create_in(folder, 0600, fd, &name, err));
    if (name)
        unlink(name);
    free(name);
    return GKV_OK;
}

gkv_status scratch_open(int *fd, uint64_t expected_bytes, fault *err)
{
    *fd = expected_bytes <= SCRATCH_IN_MEMORY_BYTES ? memfd_create("scratch", MFD_CLOEXEC) : -1;
    if (*fd >= 0)
        return GKV_OK;
    const char *folder = getenv("TMPDIR");
    if (scratch_open_in(fd, folder && *folder ? folder : "/var/tmp", err) != GKV_OK)
        return fault_prefix(err, "no scratch space (TMPDIR says where)");
    return GKV_OK;
}

gkv_status scratch_open_beside(int *fd, const char *path, fault *err)
{
    char *folder = path_folder(path);
    gkv_status status = scratch_open_in(fd, folder, err);
    free(folder);
    return status;
}

static char *_Atomic unfinished;

static void remove_unfinished(int signal_number)
{
    const char *name = unfinished;
    if (name)
        unlink(name);
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

static void remove_on_signal(char *name)
{
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    unfinished = name;
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        if (signal(signals[i], remove_unfinished) == SIG_IGN)
            signal(signals[i], SIG_IGN);
}

gkv_status draft_init(draft *d, const char *path, fault *err)
{
    char *resolved = realpath(path, NULL); /* replace what a link points to, not the link */
    *d = (draft){.fd = -1, .path = resolved ? resolved : must(strdup(path))};
    struct stat old;
    bool exists = stat(d->path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return fault_set(err, GKV_E_SYSTEM, "it exists and is not a regular file");

    signal(SIGXFSZ, SIG_IGN); /* a limit on file sizes is then an error like a full disk */
    char *folder = path_folder(d->path);
    gkv_status status =
        create_in(folder, exists ? old.st_mode & 0777 : 0666, &d->fd, &d->temporary, err);
    free(folder);
    remove_on_signal(d->temporary);
    return status;
}

/* A link cannot replace a file, so a nameless draft gets a temporary name first. */
static gkv_status give_name(draft *d, const char *folder, fault *err)
{
    char self[32];
    snprintf(self, sizeof self, "/proc/self/fd/%d", d->fd);
    unfinished = d->temporary = temporary_name(folder);
    if (linkat(AT_FDCWD, self, AT_FDCWD, d->temporary, AT_SYMLINK_FOLLOW) != 0)
        return fault_errno(err, "cannot create a file in %s", folder);
    return GKV_OK;
}

static gkv_status commit_in(draft *d, const char *folder, fault *err)
{
    if (fsync(d->fd) != 0)
        return fault_errno(err, "cannot write");
    if (!d->temporary)
        TRY(give_name(d, folder, err));
    if (rename(d->temporary, d->path) != 0)
        return fault_errno(err, "cannot put the file in place");
    int folder_fd = open(folder, O_RDONLY | O_CLOEXEC);
    if (folder_fd >= 0) {
        fsync(folder_fd); /* not every file system can, and the file is whole either way */
        close(folder_fd);
    }
    return GKV_OK;
}

gkv_status draft_commit(draft *d, fault *err)
{
    char *folder = path_folder(d->path);
    gkv_status status = commit_in(d, folder, err);
    free(folder);
    return status;
}

void draft_fini(draft *d)
{
    if (d->temporary)
        unlink(d->temporary); /* finds nothing after a commit */
    unfinished = NULL;
    if (d->fd >= 0)
        close(d->fd);
    free(d->temporary);
    free(d->path);
}

gkv_status draft_write_file(const char *path, const void *data, size_t len, fault *err)
{
    draft d;
    gkv_status status = GKV_OK;
    if (draft_init(&d, path, err) != GKV_OK ||
        disk_write((place){d.fd}, data, len, err) != GKV_OK || draft_commit(&d, err) != GKV_OK)
        status = fault_prefix(err, "%s", path);
    draft_fini(&d);
    return status;
}

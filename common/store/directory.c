#include "store/directory.h"

#include "base/hash.h"
#include "store/blocks.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define FILE_PATTERN "server-%u-of-%u.lane-%u-of-%u.gkv"

path path_join(const char *directory, const char *format, ...)
{
    path out;
    size_t used = (size_t)snprintf(out.text, sizeof out.text, "%s/", directory);
    va_list args;
    va_start(args, format);
    vsnprintf(out.text + used, sizeof out.text - used, format, args);
    va_end(args);
    return out;
}

/* A job's name may be anything, so only a harmless hint of it goes into the path. */
path job_path(const store *s, const char *job)
{
    char hint[49];
    text_copy(hint, sizeof hint, job);
    for (char *c = hint; *c; c++)
        if (!((*c >= 'a' && *c <= 'z') || (*c >= 'A' && *c <= 'Z') || (*c >= '0' && *c <= '9')))
            *c = '_';
    return path_join(s->root, "%s-%016" PRIx64, hint, hash_text(job, 0));
}

path generation_path(const store *s, const char *job, generation g)
{
    return path_join(job_path(s, job).text, "%s", g.sequence ? generation_text(g).text : SAVE_NAME);
}

path file_path(const char *directory, seat at)
{
    return path_join(directory, FILE_PATTERN, at.server + 1, at.servers, at.lane + 1, at.lanes);
}

/* Another lane may have made it and not yet synced, so this syncs in any case. */
gkv_status make_directory(path at, fault *err)
{
    if (mkdir(at.text, 0700) != 0 && errno != EEXIST)
        return fault_errno(err, "cannot make %s", at.text);
    return sync_directory(dirname(at.text), err);
}

gkv_status remove_directory(const char *directory, fault *err)
{
    /* The mark goes first, so that half a generation does not look like one that was damaged. */
    unlink(path_join(directory, CONFIRMED_NAME).text);
    DIR *dir = opendir(directory);
    for (struct dirent *item; dir && (item = readdir(dir));)
        unlinkat(dirfd(dir), item->d_name, 0);
    if (dir)
        closedir(dir);
    return rmdir(directory) == 0 || errno == ENOENT
               ? GKV_OK
               : fault_errno(err, "cannot remove %s", directory);
}

gkv_status move_directory(path from, path to, fault *err)
{
    TRY(remove_directory(to.text, err));
    if (rename(from.text, to.text) != 0)
        return fault_errno(err, "cannot rename %s", from.text);
    return sync_directory(dirname(to.text), err);
}

void leave_hint(path at)
{
    int fd = open(at.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (fd >= 0)
        close(fd);
}

bool ends_in_hash(const char *name, char separator)
{
    const char *hash = strrchr(name, separator);
    return hash && strlen(hash) == 17 && strspn(hash + 1, "0123456789abcdef") == 16;
}

gkv_status path_exists(path at, bool *exists, fault *err)
{
    *exists = access(at.text, F_OK) == 0;
    return *exists || errno == ENOENT ? GKV_OK : fault_errno(err, "cannot look for %s", at.text);
}

gkv_status each_entry(const char *directory, entry_visitor visit, void *arg, fault *err)
{
    DIR *dir = opendir(directory);
    if (!dir)
        return errno == ENOENT ? GKV_OK : fault_errno(err, "cannot read %s", directory);
    gkv_status status = GKV_OK;
    for (struct dirent *item; status == GKV_OK && (errno = 0, item = readdir(dir));)
        status = visit(arg, directory, item->d_name, err);
    if (status == GKV_OK && errno != 0 && errno != ENOENT)
        status = fault_errno(err, "cannot read %s", directory);
    closedir(dir);
    return status;
}

static bool parse_file_name(const char *name, seat *at)
{
    uint32_t *fields[] = {&at->server, &at->servers, &at->lane, &at->lanes};
    char *end = (char *)name;
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        *fields[i] = (uint32_t)strtoul(end + strcspn(end, "0123456789"), &end, 10) - (i % 2 == 0);
    return at->server < at->servers && at->servers <= MAX_SERVERS && at->lane < at->lanes &&
           at->lanes <= MAX_LANES && strcmp(file_path("", *at).text + 1, name) == 0;
}

static gkv_status survey_file(void *arg, const char *directory, const char *name, fault *err)
{
    survey *s = arg;
    holding *h = &s->holding;
    seat at;
    struct stat info;
    if (!parse_file_name(name, &at))
        return GKV_OK;
    path file = path_join(directory, "%s", name);
    if (stat(file.text, &info) != 0)
        return errno == ENOENT ? GKV_OK : fault_errno(err, "cannot look at %s", file.text);
    s->mixed |= s->files++ > 0 && (at.lanes != s->writers.lanes || at.server != h->server ||
                                   at.servers != h->servers);
    s->writers = at;
    h->server = at.server;
    h->servers = at.servers;
    h->bytes += (uint64_t)info.st_size;
    h->written_s = max_u64(h->written_s, (uint64_t)info.st_mtime);
    return GKV_OK;
}

/* The mark is the first thing to go when a generation is removed, so it is looked for last. */
gkv_status survey_directory(const char *directory, survey *out, fault *err)
{
    *out = (survey){0};
    TRY(each_entry(directory, survey_file, out, err));
    out->holding.complete = out->files > 0 && !out->mixed && out->files == out->writers.lanes;
    return path_exists(path_join(directory, CONFIRMED_NAME), &out->holding.confirmed, err);
}

#include "store/store.h"

#include "base/hash.h"
#include "store/blocks.h"
#include "store/snapshot_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define SAVE_NAME "saved"
#define FILE_PATTERN "server-%u-of-%u.lane-%u-of-%u.gkv"

/* Leaves room for the longest names inside it. */
#define ROOT_MAX_BYTES (PATH_MAX - 512)

struct store {
    int lock;
    char root[];
};

typedef struct path {
    char text[PATH_MAX];
} path;

static PRINTF_LIKE(2, 3) path join(const char *directory, const char *format, ...)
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
static path job_path(const store *s, const char *job)
{
    char hint[49];
    text_copy(hint, sizeof hint, job);
    for (char *c = hint; *c; c++)
        if (!((*c >= 'a' && *c <= 'z') || (*c >= 'A' && *c <= 'Z') || (*c >= '0' && *c <= '9')))
            *c = '_';
    return join(s->root, "%s-%016" PRIx64, hint, hash_text(job, 0));
}

static path generation_path(const store *s, const char *job, generation g)
{
    return join(job_path(s, job).text, "%s", g.sequence ? generation_text(g).text : SAVE_NAME);
}

static path file_path(const char *directory, seat at)
{
    return join(directory, FILE_PATTERN, at.server + 1, at.servers, at.lane + 1, at.lanes);
}

/* Another lane may have made it and not yet synced, so this syncs in any case. */
static gkv_status make_directory(path at, fault *err)
{
    if (mkdir(at.text, 0700) != 0 && errno != EEXIST)
        return fault_errno(err, "cannot make %s", at.text);
    return sync_directory(dirname(at.text), err);
}

static gkv_status remove_directory(const char *directory, fault *err)
{
    /* The mark goes first, so that half a generation does not look like one that was damaged. */
    unlink(join(directory, "confirmed").text);
    DIR *dir = opendir(directory);
    for (struct dirent *item; dir && (item = readdir(dir));)
        unlinkat(dirfd(dir), item->d_name, 0);
    if (dir)
        closedir(dir);
    return rmdir(directory) == 0 || errno == ENOENT
               ? GKV_OK
               : fault_errno(err, "cannot remove %s", directory);
}

/* ---- Opening ---- */

static gkv_status make_root(const char *root, fault *err)
{
    path at;
    for (const char *end = root; *end;) {
        end += 1 + strcspn(end + 1, "/");
        text_copy(at.text, (size_t)(end - root) + 1, root);
        if (access(at.text, F_OK) != 0)
            TRY(make_directory(at, err));
    }
    return GKV_OK;
}

static gkv_status take_lock(store *s, fault *err)
{
    TRY(make_root(s->root, err));
    s->lock = open(join(s->root, "lock").text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (s->lock >= 0 && flock(s->lock, LOCK_EX | LOCK_NB) == 0)
        return GKV_OK;
    if (s->lock >= 0 && errno == EWOULDBLOCK)
        return fault_set(err, GKV_E_BUSY, "the data directory %s is in use by another process",
                         s->root);
    return fault_errno(err, "cannot lock the data directory %s", s->root);
}

gkv_status store_open(store **out, const char *root, fault *err)
{
    /* Absolute, in case the program changes its directory. */
    char here[PATH_MAX] = "";
    if (*root != '/' && !getcwd(here, sizeof here))
        return fault_errno(err, "cannot find the data directory %s", root);
    size_t bytes = strlen(here) + strlen(root) + 2;
    if (bytes > ROOT_MAX_BYTES)
        return fault_set(err, GKV_E_INVALID, "the data directory's path is too long");
    store *s = malloc(sizeof *s + bytes);
    if (!s)
        return fault_no_memory(err);
    s->lock = -1;
    snprintf(s->root, bytes, "%s%s%s", here, *here ? "/" : "", root);
    gkv_status status = take_lock(s, err);
    if (status == GKV_OK)
        *out = s;
    else
        store_close(s);
    return status;
}

void store_close(store *s)
{
    if (s && s->lock >= 0)
        close(s->lock);
    free(s);
}

int store_descriptor(const store *s)
{
    return s->lock;
}

/* ---- Generations ---- */

static bool parse_file_name(const char *name, seat *at)
{
    uint32_t *fields[] = {&at->server, &at->servers, &at->lane, &at->lanes};
    char *end = (char *)name;
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        *fields[i] = (uint32_t)strtoul(end + strcspn(end, "0123456789"), &end, 10) - (i % 2 == 0);
    return at->server < at->servers && at->servers <= MAX_SERVERS && at->lane < at->lanes &&
           at->lanes <= MAX_LANES && strcmp(file_path("", *at).text + 1, name) == 0;
}

/* Finds out from the files' names what a generation's directory holds, and who wrote it. */
static holding survey(const char *directory, seat *writer_seat)
{
    holding h = {.confirmed = access(join(directory, "confirmed").text, F_OK) == 0};
    uint32_t files = 0;
    bool alike = true;
    DIR *dir = opendir(directory);
    for (struct dirent *item; dir && (item = readdir(dir));) {
        seat at;
        struct stat info;
        if (!parse_file_name(item->d_name, &at) || fstatat(dirfd(dir), item->d_name, &info, 0) != 0)
            continue;
        alike &= files++ == 0 || (at.lanes == writer_seat->lanes && at.server == h.server &&
                                  at.servers == h.servers);
        *writer_seat = at;
        h.server = at.server;
        h.servers = at.servers;
        h.bytes += (uint64_t)info.st_size;
        h.written_s = max_u64(h.written_s, (uint64_t)info.st_mtime);
    }
    if (dir)
        closedir(dir);
    h.complete = files > 0 && alike && files == writer_seat->lanes;
    return h;
}

typedef gkv_status (*generation_visitor)(disk_request *e, generation g, const char *directory);

static gkv_status each_generation(const store *s, disk_request *e, generation_visitor visit)
{
    path job = job_path(s, e->job);
    DIR *dir = opendir(job.text);
    if (!dir)
        return errno == ENOENT ? GKV_OK : fault_errno(&e->error, "cannot read %s", job.text);
    gkv_status status = GKV_OK;
    for (struct dirent *item; status == GKV_OK && (item = readdir(dir));) {
        generation g;
        if (generation_parse(item->d_name, &g))
            status = visit(e, g, join(job.text, "%s", item->d_name).text);
    }
    closedir(dir);
    return status;
}

static gkv_status catalog_one(disk_request *e, generation g, const char *directory)
{
    seat at;
    holding h = survey(directory, &at);
    h.generation = g;
    put_holding(&e->data, &h);
    if (e->data.len > FRAME_MAX_PAYLOAD_BYTES)
        return fault_set(&e->error, GKV_E_UNSUPPORTED, "job '%s' has too many checkpoints", e->job);
    return e->data.failed ? fault_no_memory(&e->error) : GKV_OK;
}

static gkv_status prune_one(disk_request *e, generation g, const char *directory)
{
    for (reader kept = reader_of(e->data.data, e->data.len); kept.len > 0 && !kept.failed;) {
        if (generation_compare(get_generation(&kept), g) != 0)
            continue;
        /* Only a hint for later messages, so it needs no sync and may fail. */
        int fd = open(join(directory, "confirmed").text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        if (fd >= 0)
            close(fd);
        return GKV_OK;
    }
    return generation_compare(g, e->generation) <= 0 ? remove_directory(directory, &e->error)
                                                     : GKV_OK;
}

static gkv_status prune(const store *s, disk_request *e)
{
    TRY(each_generation(s, e, prune_one));
    path job = job_path(s, e->job);
    if (e->generation.run != UINT64_MAX || access(job.text, F_OK) != 0)
        return GKV_OK;
    /* A job that was dropped or replaced must not come back after a crash. */
    TRY(sync_directory(job.text, &e->error));
    fault ignored;
    remove_directory(job.text, &ignored);
    return GKV_OK;
}

/* ---- Cuts ---- */

static gkv_status write_snapshot(const store *s, disk_request *e)
{
    path directory = generation_path(s, e->job, e->generation);
    TRY(make_directory(job_path(s, e->job), &e->error));
    TRY(make_directory(directory, &e->error));
    return snapshot_file_write(file_path(directory.text, e->seat).text, e, &e->error);
}

static gkv_status read_files(const char *directory, seat writers, disk_request *e, assembly *a)
{
    for (writers.lane = 0; writers.lane < writers.lanes; writers.lane++)
        TRY(snapshot_file_read(file_path(directory, writers).text, e, a, &e->error));
    if (a && assembly_finish(a, &writers, &e->error) != GKV_OK)
        return fault_prefix(&e->error, "%s", directory);
    return GKV_OK;
}

static gkv_status read_snapshot(const store *s, disk_request *e)
{
    path directory = generation_path(s, e->job, e->generation);
    seat at = {0};
    if (!survey(directory.text, &at).complete)
        return fault_set(&e->error, GKV_E_DATA, "%s lacks some of its files", directory.text);
    if (e->generation.sequence == 0) {
        e->seat.server = at.server;
        e->seat.servers = at.servers;
    }
    if (e->kind == DISK_VERIFY)
        return read_files(directory.text, at, e, NULL);
    assembly a;
    gkv_status status = assembly_init(&a, &e->seat, &e->error);
    if (status == GKV_OK)
        status = read_files(directory.text, at, e, &a);
    if (status == GKV_OK) {
        e->snapshot = a.result;
        a.result = NULL;
    }
    assembly_fini(&a);
    return status;
}

gkv_status store_run(const store *s, disk_request *e)
{
    switch (e->kind) {
    case DISK_WRITE:
        return write_snapshot(s, e);
    case DISK_READ:
    case DISK_VERIFY:
        return read_snapshot(s, e);
    case DISK_CATALOG:
        return each_generation(s, e, catalog_one);
    case DISK_PRUNE:
        return prune(s, e);
    default:
        return GKV_OK;
    }
}

/* ---- What a daemon finds when it starts ---- */

/* Only the files know the job's name, and any that is sound will do. */
static bool read_job_name(const char *directory, char name[GKV_MAX_JOB_BYTES + 1], seat *at)
{
    *at = (seat){0};
    survey(directory, at);
    for (at->lane = 0; at->lane < at->lanes; at->lane++)
        if (snapshot_file_job_name(file_path(directory, *at).text, name))
            return true;
    return false;
}

static void look_at_job(const char *directory, char name[GKV_MAX_JOB_BYTES + 1], stored_job *out)
{
    *out = (stored_job){name, .has_save = access(join(directory, SAVE_NAME).text, F_OK) == 0};
    bool named = out->has_save && read_job_name(join(directory, SAVE_NAME).text, name, &out->seat);
    DIR *dir = opendir(directory);
    for (struct dirent *item; dir && (item = readdir(dir));) {
        generation g;
        if (generation_parse(item->d_name, &g)) {
            out->has_checkpoints = true;
            named =
                named || read_job_name(join(directory, "%s", item->d_name).text, name, &out->seat);
        }
    }
    if (dir)
        closedir(dir);
    if (!named)
        out->name = NULL;
}

static gkv_status set_save_aside(const char *directory, bool damaged, fault *err)
{
    path save = join(directory, SAVE_NAME);
    path aside = join(directory, damaged ? SAVE_NAME ".damaged" : SAVE_NAME ".used");
    TRY(remove_directory(aside.text, err));
    if (rename(save.text, aside.text) != 0)
        return fault_errno(err, "cannot rename %s", save.text);
    TRY(sync_directory(directory, err));
    if (!damaged)
        TRY(remove_directory(aside.text, err));
    rmdir(directory); /* if that was all */
    return GKV_OK;
}

gkv_status store_each_job(const store *s, const logger *log,
                          gkv_status (*visit)(void *arg, const stored_job *job, fault *err),
                          void *arg, fault *err)
{
    DIR *dir = opendir(s->root);
    if (!dir)
        return fault_errno(err, "cannot read %s", s->root);
    gkv_status status = GKV_OK;
    for (struct dirent *item; status == GKV_OK && (item = readdir(dir));) {
        char name[GKV_MAX_JOB_BYTES + 1];
        path directory = join(s->root, "%s", item->d_name);
        stored_job job;
        look_at_job(directory.text, name, &job);
        if (job.name && strcmp(job_path(s, name).text, directory.text) == 0) {
            status = visit(arg, &job, err);
        } else if (job.has_save && *item->d_name != '.') {
            log_error(log, "the save in %s is set aside: no sound file there names that job",
                      directory.text);
            status = set_save_aside(directory.text, true, err);
        }
    }
    closedir(dir);
    return status;
}

gkv_status store_discard_save(const store *s, const char *job, bool damaged, fault *err)
{
    return set_save_aside(job_path(s, job).text, damaged, err);
}

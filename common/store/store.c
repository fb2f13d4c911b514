#include "store/store.h"

#include "store/blocks.h"
#include "store/directory.h"
#include "store/editions.h"
#include "store/files.h"
#include "store/snapshot_file.h"
#include "store/view.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Leaves room for the longest names inside it. */
#define ROOT_MAX_BYTES (PATH_MAX - 512)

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
    s->lock = open(path_join(s->root, "lock").text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (s->lock >= 0 && flock(s->lock, LOCK_EX | LOCK_NB) == 0)
        return GKV_OK;
    if (s->lock >= 0 && errno == EWOULDBLOCK)
        return fault_set(err, GKV_E_BUSY, "the data directory %s is in use by another process",
                         s->root);
    return fault_errno(err, "cannot lock the data directory %s", s->root);
}

/* Permissions do not tell whether a directory can be made, as root or in /proc, so this makes one.
 */
static gkv_status check_makeable(const char *root, fault *err)
{
    path copy;
    text_copy(copy.text, sizeof copy.text, root);
    char *parent = copy.text;
    struct stat info;
    while (lstat(parent, &info) != 0 && errno == ENOENT && strcmp(parent, ".") != 0)
        parent = dirname(parent);
    path probe = path_join(parent, ".gradkv-XXXXXX");
    if (!mkdtemp(probe.text))
        return fault_errno(err, "cannot make the data directory %s in %s", root, parent);
    rmdir(probe.text);
    return GKV_OK;
}

gkv_status store_check(const char *root, fault *err)
{
    if (strlen(root) + 2 > ROOT_MAX_BYTES)
        return fault_set(err, GKV_E_INVALID, "the data directory's path is too long");
    path lock = path_join(root, "lock");
    if (access(path_join(root, ".").text, R_OK | W_OK | X_OK) != 0)
        return errno == ENOENT ? check_makeable(root, err)
                               : fault_errno(err, "cannot use the data directory %s", root);
    if (access(lock.text, R_OK | W_OK) != 0 && errno != ENOENT)
        return fault_errno(err, "cannot use %s", lock.text);
    return GKV_OK;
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

static gkv_status catalog_one(void *arg, const char *directory, const char *name, fault *err)
{
    disk_request *e = arg;
    generation g;
    survey found;
    if (!generation_parse(name, &g))
        return GKV_OK;
    TRY(survey_directory(path_join(directory, "%s", name).text, &found, err));
    found.holding.generation = g;
    put_holding(&e->data, &found.holding);
    if (e->data.len > FRAME_MAX_PAYLOAD_BYTES)
        return fault_set(err, GKV_E_UNSUPPORTED, "job '%s' has too many checkpoints", e->job);
    return e->data.failed ? fault_no_memory(err) : GKV_OK;
}

static gkv_status prune_one(void *arg, const char *directory, const char *name, fault *err)
{
    const disk_request *e = arg;
    generation g;
    if (!generation_parse(name, &g) || generation_compare(g, e->generation) > 0)
        return GKV_OK;
    for (reader kept = reader_of(e->data.data, e->data.len); kept.len > 0 && !kept.failed;)
        if (generation_compare(get_generation(&kept), g) == 0)
            return GKV_OK;
    return remove_directory(path_join(directory, "%s", name).text, err);
}

static gkv_status prune(const store *s, disk_request *e)
{
    /* The marks are only for later messages. */
    for (reader kept = reader_of(e->data.data, e->data.len); kept.len > 0 && !kept.failed;) {
        path directory = generation_path(s, e->job, get_generation(&kept));
        leave_hint(path_join(directory.text, CONFIRMED_NAME));
    }
    path job = job_path(s, e->job);
    TRY(each_entry(job.text, prune_one, e, &e->error));
    bool remains = false;
    if (e->generation.run == UINT64_MAX)
        TRY(path_exists(job, &remains, &e->error));
    if (!remains)
        return GKV_OK;
    /* A job that was dropped or replaced must not come back after a crash. */
    unlink(path_join(job.text, MARK_NAME).text);
    TRY(sync_directory(job.text, &e->error));
    fault ignored;
    remove_directory(job.text, &ignored);
    return GKV_OK;
}

/* It is the file of a snapshot with no parts, since only such a file has the job's name. */
static gkv_status mark(const store *s, disk_request *e)
{
    snapshot nothing = {0};
    list_init(&nothing.parts);
    path job = job_path(s, e->job);
    TRY(make_directory(job, &e->error));
    e->snapshot = &nothing;
    gkv_status status = snapshot_file_write(path_join(job.text, MARK_NAME).text, e, &e->error);
    e->snapshot = NULL;
    return status;
}

static gkv_status write_snapshot(const store *s, disk_request *e)
{
    path directory = generation_path(s, e->job, e->generation);
    TRY(make_directory(job_path(s, e->job), &e->error));
    TRY(make_directory(directory, &e->error));
    return snapshot_file_write(file_path(directory.text, e->seat).text, e, &e->error);
}

static gkv_status read_files(const char *directory, seat writers, disk_request *e, assembly *a)
{
    for (writers.lane = 0; writers.lane < writers.lanes; writers.lane++) {
        if (a)
            a->file = writers.lane;
        TRY(snapshot_file_read(file_path(directory, writers).text, e, a, &e->error));
    }
    if (a && assembly_finish(a, &writers, &e->error) != GKV_OK)
        return fault_prefix(&e->error, "%s", directory);
    return GKV_OK;
}

static gkv_status assemble(const char *directory, seat writers, disk_request *e, assembly *a,
                           assembly_mode mode)
{
    pool *from = e->pool;
    e->pool = NULL;
    TRY(assembly_init(a, mode, &e->seat, from, &e->error));
    TRY(read_files(directory, writers, e, a));
    e->snapshot = a->result;
    a->result = NULL;
    return GKV_OK;
}

static gkv_status load(const char *directory, seat writers, disk_request *e)
{
    /* What the job had is to make room for this, though another thread has freed it. */
    while (e->pool && pool_shrink(e->pool, e->useful_bytes))
        continue;
    if (e->pool)
        malloc_trim(0);
    assembly a;
    gkv_status status = assemble(directory, writers, e, &a,
                                 e->kind == DISK_READ ? ASSEMBLE_CONTENTS : ASSEMBLE_FILED);
    assembly_fini(&a);
    while (status == GKV_OK && pool_shrink(e->snapshot->pool, 0))
        continue;
    return status;
}

static gkv_status open_view(path directory, seat writers, disk_request *e)
{
    file_view *v = calloc(1, sizeof *v);
    if (!v)
        return fault_no_memory(&e->error);
    v->seat = e->seat;
    v->writers = writers;
    v->directory = directory;
    gkv_status status = assemble(directory.text, writers, e, &v->index, ASSEMBLE_INDEX);
    if (status == GKV_OK)
        status = view_prepare(v, &e->error);
    if (status == GKV_OK)
        e->view = v;
    else
        view_free(v);
    return status;
}

static gkv_status read_snapshot(const store *s, disk_request *e)
{
    path directory = generation_path(s, e->job, e->generation);
    survey found;
    TRY(survey_directory(directory.text, &found, &e->error));
    seat at = found.writers;
    if (!found.holding.complete)
        return fault_set(&e->error, GKV_E_DATA, "%s lacks some of its files", directory.text);
    if (e->generation.sequence == 0) {
        e->seat.server = at.server;
        e->seat.servers = at.servers;
    }
    if (e->kind == DISK_VERIFY)
        return read_files(directory.text, at, e, NULL);
    return e->kind == DISK_OPEN_VIEW ? open_view(directory, at, e) : load(directory.text, at, e);
}

gkv_status store_run(const store *s, disk_request *e)
{
    switch (e->kind) {
    case DISK_WRITE:
        return write_snapshot(s, e);
    case DISK_CLOSE_VIEW:
        view_free(e->view);
        return GKV_OK;
    case DISK_FETCH_VALUES:
    case DISK_FETCH_CELLS:
    case DISK_FETCH_ROWS:
        return view_fetch(e);
    case DISK_MEASURE:
    case DISK_OPEN_VIEW:
    case DISK_READ:
    case DISK_VERIFY:
        return read_snapshot(s, e);
    case DISK_CATALOG:
        return each_entry(job_path(s, e->job).text, catalog_one, e, &e->error);
    case DISK_WRITE_EDITION:
        return edition_write(s, e);
    case DISK_PRUNE_EDITIONS:
        return editions_prune(s, e);
    case DISK_ERASE_EDITIONS:
        return editions_erase(s, e);
    case DISK_LIST_FILES:
        return files_list(s, e);
    case DISK_READ_FILE:
        return file_read(s, e);
    case DISK_WRITE_FILE:
        return file_write(s, e);
    case DISK_MARK:
        return mark(s, e);
    case DISK_PRUNE:
        return prune(s, e);
    default:
        return GKV_OK;
    }
}

#include "store/files.h"

#include "store/blocks.h"

#include <errno.h>
#include <libgen.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_NAME_BYTES 400 /* which a root leaves room for */

typedef struct walk {
    gkv_status (*visit)(void *arg, const char *name, bool is_directory, fault *err);
    void *arg;
} walk;

/* A directory comes after what is in it. */
static gkv_status walk_entry(void *arg, const char *directory, const char *name, fault *err)
{
    const walk *w = arg;
    path at = path_join(directory, "%s", name);
    struct stat info;
    if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
        return GKV_OK;
    if (lstat(at.text, &info) != 0)
        return errno == ENOENT ? GKV_OK : fault_errno(err, "cannot look at %s", at.text);
    if (S_ISDIR(info.st_mode))
        TRY(each_entry(at.text, walk_entry, arg, err));
    return w->visit(w->arg, at.text, S_ISDIR(info.st_mode), err);
}

static gkv_status remove_entry(void *arg, const char *name, bool is_directory, fault *err)
{
    (void)arg;
    if ((is_directory ? rmdir(name) : unlink(name)) == 0 || errno == ENOENT)
        return GKV_OK;
    return fault_errno(err, "cannot remove %s", name);
}

gkv_status remove_tree(const char *directory, fault *err)
{
    TRY(each_entry(directory, walk_entry, &(walk){remove_entry}, err));
    return remove_entry(NULL, directory, true, err);
}

typedef struct file_listing {
    const store *store;
    writer *names;
} file_listing;

static gkv_status list_entry(void *arg, const char *name, bool is_directory, fault *err)
{
    const file_listing *l = arg;
    name += strlen(l->store->root) + 1;
    if (!is_directory && strchr(name, '/')) /* and so not the lock */
        put_bytes(l->names, name, strlen(name) + 1);
    return l->names->failed ? fault_no_memory(err) : GKV_OK;
}

gkv_status files_list(const store *s, disk_request *e)
{
    return each_entry(s->root, walk_entry, &(walk){list_entry, &(file_listing){s, &e->data}},
                      &e->error);
}

/* The name may have come from another daemon, and must stay within the directory. */
static gkv_status locate(const store *s, disk_request *e, path *out)
{
    const char *name = (const char *)e->ids.data;
    if (e->ids.failed || e->data.failed)
        return fault_no_memory(&e->error);
    if (strlen(name) > MOST_NAME_BYTES || *name == '.' || strstr(name, "/.") || !strchr(name, '/'))
        return fault_set(&e->error, GKV_E_PROTOCOL, "'%s' is no name of a slot's file", name);
    *out = path_join(s->root, "%s", name);
    return GKV_OK;
}

gkv_status file_read(const store *s, disk_request *e)
{
    path at;
    TRY(locate(s, e, &at));
    if (!writer_grow(&e->data, e->fetch.count))
        return fault_no_memory(&e->error);
    FILE *in = fopen(at.text, "re");
    bool ok = in && fseeko(in, (off_t)e->fetch.first, SEEK_SET) == 0;
    e->data.len = ok ? fread(e->data.data, 1, e->fetch.count, in) : 0;
    gkv_status status =
        ok && !ferror(in) ? GKV_OK : fault_errno(&e->error, "cannot read %s", at.text);
    if (in)
        fclose(in);
    return status;
}

static gkv_status make_parents(const store *s, path file, fault *err)
{
    for (char *slash = file.text + strlen(s->root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        TRY(make_directory(file, err));
        *slash = '/';
    }
    return GKV_OK;
}

gkv_status file_write(const store *s, disk_request *e)
{
    path at;
    TRY(locate(s, e, &at));
    if (e->fetch.first == 0)
        TRY(make_parents(s, at, &e->error));
    bool is_last = e->data.len < e->fetch.count;
    FILE *out = fopen(at.text, e->fetch.first == 0 ? "we" : "ae");
    bool ok = out && (e->data.len == 0 || fwrite(e->data.data, e->data.len, 1, out) == 1) &&
              fflush(out) == 0 && (!is_last || fsync(fileno(out)) == 0);
    gkv_status status = ok ? GKV_OK : fault_errno(&e->error, "cannot write %s", at.text);
    if (out)
        fclose(out);
    TRY(status);
    return is_last ? sync_directory(dirname(at.text), &e->error) : GKV_OK;
}

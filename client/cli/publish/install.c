#include "client/cli/publish/install.h"

#include "base/text.h"
#include "client/cli/command.h"
#include "client/cli/formats/model.h"
#include "client/cli/formats/tensor_writer.h"
#include "client/cli/output/terminal.h"
#include "client/cli/publish/model_files.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"
#include "client/cli/support/shape.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* PEFT's names. */
#define ADAPTER_CONFIG "adapter_config.json"
#define ADAPTER_WEIGHTS "adapter_model.safetensors"

typedef struct installer {
    mirror *mirror;
    gkv_follower *follower;
    const gkv_fetched *version;
    installed done;
} installer;

/* NULL for a tensor that is no file. */
static const char *file_name(const gkv_fetched_tensor *t)
{
    size_t len = strlen(GKV_FILE_PREFIX);
    return strncmp(t->name, GKV_FILE_PREFIX, len) == 0 ? t->name + len : NULL;
}

static gkv_status check_free(const mirror *m, const char *name, fault *err)
{
    if (!mirror_has_foreign(m, name))
        return GKV_OK;
    return fault_set(err, GKV_E_BUSY,
                     "%s/%s was not written by 'gradkv follow', which replaces no file of yours: "
                     "move it away, or name another folder",
                     m->path, name);
}

gkv_status install_check(const mirror *m, fault *err)
{
    TRY(check_free(m, MODEL_WEIGHTS, err));
    return check_free(m, MODEL_INDEX, err);
}

/* Space is taken first, since a full disk would end the process in the middle of a copy. */
static gkv_status map_for_writing(int fd, uint64_t bytes, char **start, fault *err)
{
    errno = posix_fallocate(fd, 0, (off_t)bytes);
    if (errno != 0)
        return fault_errno(err, "cannot write %s", text_size(bytes).text);
    *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return *start == MAP_FAILED ? fault_errno(err, "cannot map") : GKV_OK;
}

/* ---- Files ---- */

static gkv_status write_bytes(const installer *in, const char *name, const void *data, size_t len,
                              fault *err)
{
    char *path = path_in(in->mirror->staged, name);
    gkv_status status = draft_write_file(path, data, len, err);
    free(path);
    return status;
}

static gkv_status write_file(installer *in, size_t index, fault *err)
{
    const gkv_fetched_tensor *t = in->version->tensors[index];
    const char *name = file_name(t);
    if (!model_file_is_allowed(name) || t->bytes > MODEL_MAX_FILE_BYTES ||
        in->done.files == MODEL_MAX_FILES) {
        notice("leaving out the published file '%s': a folder takes %d of up to %s, with plain "
               "names that are not those of weights",
               name, MODEL_MAX_FILES, text_size(MODEL_MAX_FILE_BYTES).text);
        return GKV_OK;
    }
    if (mirror_has_foreign(in->mirror, name))
        notice("keeping your %s/%s in place of the published one", in->mirror->path, name);
    void *data = NEW(char, t->bytes);
    gkv_status status = library(gkv_follower_apply(in->follower, index, &data, 1), err);
    if (status == GKV_OK)
        status = write_bytes(in, name, data, t->bytes, err);
    free(data);
    in->done.files++;
    in->done.bytes += t->bytes;
    return status;
}

/* A trainer publishes weights alone, which the files of an earlier version still describe. */
static gkv_status write_files(installer *in, fault *err)
{
    for (size_t i = 0; i < in->version->tensor_count; i++)
        if (file_name(in->version->tensors[i]))
            TRY(write_file(in, i, err));
    if (in->done.files == 0)
        TRY(mirror_carry_over(in->mirror, model_file_is_allowed, err));
    return write_bytes(in, NOTE_FILE, in->version->note, in->version->note_bytes, err);
}

/* ---- Weights ---- */

static bool has_file(const mirror *m, const char *name)
{
    char *path = path_in(m->staged, name);
    bool found = path_is_file(path) || mirror_has_foreign(m, name);
    free(path);
    return found;
}

/* The name of an earlier tensor that is this one in all but its name, or NULL. */
static const char *tied_to(const gkv_fetched *version, const gkv_fetched_tensor *t)
{
    const gkv_fetched_tensor *first = version->tensors[t->same_as];
    shape own = shape_of(t->ndim, t->shape), other = shape_of(first->ndim, first->shape);
    bool same = first != t && t->bytes > 0 && !file_name(first) &&
                strcmp(first->dtype, t->dtype) == 0 && shape_equal(&own, &other);
    return same ? first->name : NULL;
}

static tensor describe(const gkv_fetched *version, const gkv_fetched_tensor *t)
{
    shape dims = shape_of(t->ndim, t->shape);
    tensor out = tensor_of_safetensors(t->name, t->dtype, &dims, t->bytes);
    out.tied_to = tied_to(version, t);
    return out;
}

static gkv_status fill_weights(installer *in, const tensor_writer *w, fault *err)
{
    uint64_t bytes = (uint64_t)lseek(w->draft.fd, 0, SEEK_END);
    for (const tensor *t = w->tensors; t < w->tensors + w->count; t++)
        bytes = t->tied_to ? bytes : max_u64(bytes, t->data.offset + t->stored_bytes);
    char *start;
    if (map_for_writing(w->draft.fd, bytes, &start, err) != GKV_OK)
        return fault_prefix(err, "%s", w->path);

    gkv_status status = GKV_OK;
    progress bar = progress_start("writing", bytes);
    const tensor *next = w->tensors;
    for (size_t i = 0; status == GKV_OK && i < in->version->tensor_count; i++) {
        const tensor *t = file_name(in->version->tensors[i]) ? NULL : next++;
        if (!t || t->tied_to)
            continue;
        status =
            library(gkv_follower_apply(in->follower, i, &(void *){start + t->data.offset}, 1), err);
        progress_add(&bar, t->stored_bytes);
        in->done.bytes += t->stored_bytes;
    }
    progress_end(&bar);
    munmap(start, bytes);
    return status;
}

/* They go into one file, however large, so that no reader can hold shards of two versions. */
static gkv_status write_weights(installer *in, fault *err)
{
    const gkv_fetched *version = in->version;
    bool is_adapter = has_file(in->mirror, ADAPTER_CONFIG) && !has_file(in->mirror, "config.json");
    const char *name = is_adapter ? ADAPTER_WEIGHTS : MODEL_WEIGHTS;
    TRY(check_free(in->mirror, name, err));
    tensor *tensors = NEW(tensor, version->tensor_count);
    for (size_t i = 0; i < version->tensor_count; i++)
        if (!file_name(version->tensors[i]))
            tensors[in->done.tensors++] = describe(version, version->tensors[i]);

    char *path = path_in(in->mirror->staged, name);
    tensor_writer w;
    gkv_status status = tensor_writer_init(&w, path, false, tensors, in->done.tensors, err);
    if (status == GKV_OK)
        status = fill_weights(in, &w, err);
    if (status == GKV_OK)
        status = tensor_writer_commit(&w, err);
    tensor_writer_fini(&w);
    free(path);
    return status;
}

gkv_status install_version(mirror *m, gkv_follower *follower, const gkv_fetched *version,
                           installed *out, fault *err)
{
    installer in = {m, follower, version};
    TRY(install_check(m, err));
    TRY(mirror_begin(m, version->version, err));
    TRY(write_files(&in, err));
    TRY(write_weights(&in, err));
    *out = in.done;
    return mirror_switch(m, err);
}

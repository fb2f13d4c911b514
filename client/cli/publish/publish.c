#include "client/cli/arguments/operand.h"
#include "client/cli/formats/mapping.h"
#include "client/cli/jobs/observer.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/publish/model_files.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct settings {
    char *note;
} settings;

static const flag flags[] = {
    {'m',
     "TEXT",
     {"note", OPTION_TEXT, offsetof(settings, note), NULL, "what followers get with the version"}},
};

/* The version that is to be. The invocation owns what its tensors point to. */
typedef struct bundle {
    invocation *call;
    gkv_named_tensor *tensors;
    size_t count, files;
    uint64_t bytes;
    mapping weights;
} bundle;

static gkv_status add_weights(bundle *b, tensor_file *file, fault *err)
{
    if (file->count == 0)
        return fault_set(err, GKV_E_NOT_FOUND, "%s holds no tensor", file->path);
    tensor_list all = operand_select(b->call, file, NULL);
    TRY(tensor_list_stage(&all, err));
    for (const tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        gkv_named_tensor *out = &b->tensors[b->count++];
        *out = (gkv_named_tensor){t->name, tensor_safetensors_type(t), t->stored_shape.ndim,
                                  t->stored_shape.dims};
        if (mapping_find(&b->weights, t->data, t->stored_bytes, &out->data, err) != GKV_OK)
            return fault_prefix(err, "%s", file->path);
        b->bytes += t->stored_bytes;
    }
    return GKV_OK;
}

static gkv_status add_open_file(bundle *b, const char *name, int fd, fault *err)
{
    struct stat info;
    if (fd < 0 || fstat(fd, &info) != 0)
        return fault_errno(err, "cannot open");
    if (!S_ISREG(info.st_mode))
        return GKV_OK;
    if (info.st_size > MODEL_MAX_FILE_BYTES || b->files == MODEL_MAX_FILES)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "a model may have %d files of up to %s beside its weights: move out what "
                         "is no part of it, or publish the weights' file alone",
                         MODEL_MAX_FILES, text_size(MODEL_MAX_FILE_BYTES).text);
    struct copy {
        char name[sizeof GKV_FILE_PREFIX + NAME_MAX];
        uint64_t len;
        char data[];
    } *c = invocation_own(b->call, must(malloc(sizeof *c + (size_t)info.st_size)), free);
    snprintf(c->name, sizeof c->name, GKV_FILE_PREFIX "%s", name);
    c->len = (uint64_t)info.st_size;
    b->tensors[b->count++] = (gkv_named_tensor){c->name, "U8", 1, &c->len, .data = c->data};
    b->files++;
    b->bytes += c->len;
    return disk_read((place){fd}, c->data, c->len, err);
}

static gkv_status add_file(bundle *b, const char *folder, const char *name, fault *err)
{
    char *path = path_in(folder, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang us */
    gkv_status status = add_open_file(b, name, fd, err);
    if (status != GKV_OK)
        fault_prefix(err, "%s", path);
    if (fd >= 0)
        close(fd);
    free(path);
    return status;
}

static int travels(const struct dirent *entry)
{
    return model_file_travels(entry->d_name);
}

static gkv_status add_files(bundle *b, const char *folder, fault *err)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, travels, alphasort);
    if (count < 0)
        return fault_errno(err, "%s: cannot list", folder);
    gkv_status status = GKV_OK;
    for (int i = 0; i < count; i++) {
        if (status == GKV_OK)
            status = add_file(b, folder, entries[i]->d_name, err);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static void report(const bundle *b, const char *job, uint64_t version)
{
    const char *name = b->call->operands[0];
    size_t tensors = b->count - b->files;
    if (b->call->json)
        json_print(must(json_pack("{s:o, s:o, s:o, s:o, s:o, s:o}", "job", json_of_text(job),
                                  "name", json_of_text(name), "version", json_of_count(version),
                                  "tensors", json_of_count(tensors), "files",
                                  json_of_count(b->files), "bytes", json_of_count(b->bytes))));
    else
        say(stdout, TONE_PLAIN, "published version %" PRIu64 " of '%s' in job '%s': %s and %s (%s)",
            version, name, job, spell_count(tensors, "tensor").text,
            spell_count(b->files, "file").text, text_size(b->bytes).text);
}

static gkv_status publish(bundle *b, fault *err)
{
    invocation *call = b->call;
    const char *path = call->operands[1], *note = ((const settings *)call->settings)->note;
    tensor_file *file;
    TRY(operand_open(call, path, &file, err));
    b->tensors = invocation_own(call, NEW(gkv_named_tensor, file->count + MODEL_MAX_FILES), free);
    TRY(add_weights(b, file, err));
    if (path_is_folder(path))
        TRY(add_files(b, path, err));

    gkv *kv;
    uint64_t version;
    TRY(observe_job(call, &kv, err));
    TRY(library(gkv_publish(kv, call->operands[0], b->tensors, b->count, note,
                            note ? strlen(note) : 0, GKV_ONCE, &version, NULL),
                err));
    report(b, gkv_job(kv), version);
    return GKV_OK;
}

static gkv_status run(invocation *call, fault *err)
{
    bundle b = {call};
    gkv_status status = publish(&b, err);
    mapping_fini(&b.weights);
    return status;
}

const command command_publish = {
    .name = "publish",
    .operands = "NAME PATH",
    .summary = "make a file or a model's folder the next version of a publication",
    .help = "PATH is a tensor file, or a model's folder, whose configuration and tokenizer\n"
            "travel with its weights. Every dtype stays as it is. The version appears whole\n"
            "or not at all, also during a run, and the job is created if need be.\n"
            "\n"
            "  gradkv publish --job rl policy checkpoint-40 --note 'step 40'",
    .min_operands = 2,
    .max_operands = 2,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

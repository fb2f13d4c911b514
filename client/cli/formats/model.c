#include "client/cli/formats/model.h"

#include "client/cli/formats/format.h"
#include "client/cli/support/json_file.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"

#include <dirent.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>

#define SHARD_PATTERN "*-[0-9]*-of-[0-9]*.safetensors"

/* The first that a folder has counts, as in from_pretrained(). A pickle is found to be refused. */
static const char *const weights_patterns[] = {
    MODEL_WEIGHTS, MODEL_INDEX, "*.safetensors.index.json", "*.safetensors", "pytorch_model*.bin",
};

/* The names of a folder that match the earliest pattern that any does. */
typedef struct candidates {
    size_t pattern, count;
    char names[2][NAME_MAX + 1];
} candidates;

static bool find_candidates(const char *folder, candidates *found)
{
    *found = (candidates){.pattern = COUNT_OF(weights_patterns) - 1};
    DIR *dir = opendir(folder);
    if (!dir)
        return false;
    for (const struct dirent *entry; (entry = readdir(dir));) {
        size_t i = 0;
        while (i <= found->pattern && fnmatch(weights_patterns[i], entry->d_name, FNM_PERIOD) != 0)
            i++;
        if (i < found->pattern)
            *found = (candidates){.pattern = i};
        if (i == found->pattern && found->count < COUNT_OF(found->names))
            snprintf(found->names[found->count++], sizeof *found->names, "%s", entry->d_name);
    }
    closedir(dir);
    return true;
}

bool model_is_folder(const char *path)
{
    candidates found;
    return find_candidates(path, &found) && found.count > 0;
}

gkv_status model_find_weights(const char *folder, char **path, fault *err)
{
    candidates found;
    if (!find_candidates(folder, &found))
        return fault_errno(err, "%s: cannot list", folder);
    const char *name = found.names[0];
    if (found.count == 0)
        return fault_set(err, GKV_E_NOT_FOUND,
                         "%s: this is a folder, and has no safetensors file: name a file in it",
                         folder);
    if (fnmatch(SHARD_PATTERN, name, 0) == 0)
        return fault_set(err, GKV_E_DATA, "%s: it has the shard %s, but no " MODEL_INDEX, folder,
                         name);
    if (found.count > 1 && !format_is_pickle_name(name))
        return fault_set(err, GKV_E_UNSUPPORTED, "%s: it has both %s and %s: name one of them",
                         folder, name, found.names[1]);
    *path = path_in(folder, name);
    return GKV_OK;
}

/* ---- The index ---- */

typedef struct index_reader {
    tensor_file *file;
    char *folder;
    json_t *opened; /* each shard's number, by its name */
} index_reader;

static gkv_status open_shard(index_reader *r, const char *name, tensor_file **shard, fault *err)
{
    tensor_file *file = r->file;
    const json_t *number = json_object_get(r->opened, name);
    if (number) {
        *shard = file->shards[json_integer_value(number)];
        return GKV_OK;
    }
    if (format_is_pickle_name(name))
        return fault_set(err, GKV_E_UNSUPPORTED, "%s is a pickle, " PICKLE_ADVICE, name);
    if (strchr(name, '/') || !path_ends_with(name, format_safetensors.extension))
        return fault_damaged(err, "'%s' is not the name of a safetensors file beside it", name);
    if (file->shard_count == MODEL_MAX_SHARDS)
        return fault_set(err, GKV_E_UNSUPPORTED, "a model may have %d shards", MODEL_MAX_SHARDS);
    char *path = path_in(r->folder, name);
    gkv_status status = tensor_file_open_single(shard, path, err);
    free(path);
    TRY(status);
    json_object_set_new(r->opened, name, must(json_integer((json_int_t)file->shard_count)));
    file->shards[file->shard_count++] = *shard;
    return (*shard)->format == &format_safetensors
               ? GKV_OK
               : fault_damaged(err, "%s is not a safetensors file", name);
}

static gkv_status gather(index_reader *r, json_t *weight_map, fault *err)
{
    tensor_file *file = r->file;
    if (!json_is_object(weight_map))
        return fault_damaged(err, "expected a \"weight_map\" from tensors to files");
    TRY(format_allocate(file, json_object_size(weight_map), err));
    file->shards = NEW(tensor_file *, MODEL_MAX_SHARDS);
    const char *name;
    json_t *where;
    json_object_foreach(weight_map, name, where)
    {
        tensor_file *shard;
        if (!json_is_string(where))
            return fault_damaged(err, "the file of '%s' is not given as text", name);
        TRY(open_shard(r, json_string_value(where), &shard, err));
        const tensor *t = tensor_file_find(shard, name);
        if (!t)
            return fault_damaged(err, "%s lacks '%s'", json_string_value(where), name);
        file->tensors[file->count] = *t;
        file->tensors[file->count++].name = must(strdup(name));
    }
    return GKV_OK;
}

/* Loaders differ on whether such a tensor is part of the model. */
static gkv_status check_all_listed(const tensor_file *file, const json_t *weight_map, fault *err)
{
    for (size_t i = 0; file->shards[i]; i++) {
        const tensor_file *shard = file->shards[i];
        for (const tensor *t = shard->tensors; t < shard->tensors + shard->count; t++)
            if (!json_object_get(weight_map, t->name))
                return fault_damaged(err, "it does not list '%s', which %s has", t->name,
                                     shard->path);
    }
    return GKV_OK;
}

gkv_status model_read_index(tensor_file *file, const char *index_path, fault *err)
{
    struct stat info;
    if (stat(index_path, &info) == 0 &&
        (!S_ISREG(info.st_mode) || info.st_size > MODEL_MAX_INDEX_BYTES))
        return fault_set(err, GKV_E_UNSUPPORTED, "%s: an index is a regular file of up to 100 MB",
                         index_path);
    json_t *index;
    TRY(json_file_read(index_path, &index, err));
    file->format = &format_safetensors;
    json_t *weight_map = json_object_get(index, "weight_map");
    index_reader r = {file, path_folder(index_path), must(json_object())};
    gkv_status status = gather(&r, weight_map, err);
    if (status == GKV_OK)
        status = check_all_listed(file, weight_map, err);
    json_decref(r.opened);
    free(r.folder);
    json_decref(index);
    return status == GKV_OK ? GKV_OK : fault_prefix(err, "%s", index_path);
}

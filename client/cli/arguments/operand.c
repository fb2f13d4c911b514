#include "client/cli/arguments/operand.h"

#include "client/cli/formats/model.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

bool operand_is_file(const invocation *call, const char *word)
{
    bool is_path = *word == '/' || strncmp(word, "./", 2) == 0 || strncmp(word, "../", 3) == 0;
    bool has_job = invocation_option(call, "job");
    if (is_path || tensor_file_has_extension(word) || path_ends_with(word, MODEL_INDEX_ENDING))
        return !has_job || access(word, F_OK) == 0;
    return !has_job && (model_is_folder(word) || tensor_file_is_pickle(word));
}

static void free_file(void *file)
{
    tensor_file_free(file);
}

tensor_file *operand_own(invocation *call, tensor_file *file)
{
    return invocation_own(call, file, free_file);
}

gkv_status operand_open(invocation *call, const char *path, tensor_file **file, fault *err)
{
    TRY(tensor_file_open(file, path, err));
    operand_own(call, *file);
    return GKV_OK;
}

static bool is_match(const char *glob, const char *name)
{
    if (fnmatch(glob, name, 0) == 0)
        return true;
    const char *dot = strrchr(name, '.');
    if (!dot || (strcmp(dot, TABLE_IDS) != 0 && strcmp(dot, TABLE_ROWS) != 0))
        return false;
    char *table = must(strndup(name, (size_t)(dot - name)));
    bool matches = strcmp(glob, table) == 0 || fnmatch(glob, table, 0) == 0;
    free(table);
    return matches;
}

tensor_list operand_select(invocation *call, tensor_file *file, const char *glob)
{
    tensor_list list = {file, invocation_own(call, NEW(tensor *, file->count), free)};
    const tensor *named = glob ? tensor_file_find(file, glob) : NULL;
    for (tensor *t = file->tensors; t < file->tensors + file->count; t++)
        if (named ? t == named : !glob || is_match(glob, t->name))
            list.at[list.count++] = t;
    return list;
}

gkv_status operand_pick(tensor_file *file, const char *name, tensor **picked, fault *err)
{
    if (!name && file->count != 1)
        return fault_set(err, GKV_E_INVALID, "%s holds %zu tensors: say which", file->path,
                         file->count);
    *picked = name ? tensor_file_find(file, name) : file->tensors;
    if (!*picked)
        return fault_set(err, GKV_E_NOT_FOUND, "%s has no tensor '%s': 'gradkv ls' lists a file",
                         file->path, name);
    return GKV_OK;
}

typedef gkv_status tensor_checker(const tensor_file *file, const tensor *t, fault *err);
typedef gkv_status tensor_unpacker(tensor_file *file, tensor *t, progress *bar, fault *err);

static gkv_status unpack_all(const tensor_list *list, tensor_checker *check,
                             tensor_unpacker *unpack, fault *err)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < list->count; i++) {
        TRY(check(list->file, list->at[i], err));
        bytes += tensor_load_bytes(list->file, list->at[i]);
    }
    progress bar = progress_start("unpacking", bytes);
    gkv_status status = GKV_OK;
    for (size_t i = 0; status == GKV_OK && i < list->count; i++)
        status = unpack(list->file, list->at[i], &bar, err);
    progress_end(&bar);
    return status;
}

gkv_status tensor_list_load(const tensor_list *list, fault *err)
{
    return unpack_all(list, tensor_check_type, tensor_load, err);
}

gkv_status tensor_list_stage(const tensor_list *list, fault *err)
{
    return unpack_all(list, tensor_check_safetensors_type, tensor_stage, err);
}

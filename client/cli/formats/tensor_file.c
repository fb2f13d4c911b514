#include "client/cli/formats/tensor_file.h"

#include "base/text.h"
#include "client/cli/formats/format.h"
#include "client/cli/formats/model.h"
#include "client/cli/formats/transpose.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"
#include "math/dtype.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zip.h>

#define CONVERT_ELEMS 8192

int tensor_by_name(const void *a, const void *b)
{
    return strcmp(((const tensor *)a)->name, ((const tensor *)b)->name);
}

static void mark_ids(tensor_file *file)
{
    const element_type *u64 = element_from_safetensors("U64");
    for (tensor *t = file->tensors; t < file->tensors + file->count; t++)
        t->holds_ids = t->type == u64 && (path_ends_with(t->name, TABLE_IDS) ||
                                          path_ends_with(t->name, TABLE_DELETED));
}

static gkv_status read_headers(tensor_file *file, fault *err)
{
    struct stat info;
    file->fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang us */
    if (file->fd < 0 || fstat(file->fd, &info) != 0)
        return fault_errno(err, "cannot open");
    if (!S_ISREG(info.st_mode))
        return fault_set(err, GKV_E_UNSUPPORTED, "%s",
                         S_ISDIR(info.st_mode) ? "this is a folder" : "not a regular file");
    file->size_bytes = (uint64_t)info.st_size;
    const tensor_format *format;
    TRY(format_by_content(file, &format, err));
    file->format = format;
    TRY(format->read_headers(file, err));

    mark_ids(file);
    qsort(file->tensors, file->count, sizeof *file->tensors, tensor_by_name);
    for (size_t i = 1; i < file->count; i++)
        if (tensor_by_name(&file->tensors[i - 1], &file->tensors[i]) == 0)
            return fault_damaged(err, "two tensors are called '%s'", file->tensors[i].name);
    return GKV_OK;
}

tensor_file *tensor_file_adopt(const char *label, int fd, tensor *tensors, size_t count)
{
    tensor_file *file = must(malloc(sizeof *file));
    *file = (tensor_file){
        .path = must(strdup(label)), .tensors = tensors, .count = count, .fd = fd, .scratch = {-1}};
    mark_ids(file);
    return file;
}

gkv_status tensor_file_open_single(tensor_file **out, const char *path, fault *err)
{
    *out = tensor_file_adopt(path, -1, NULL, 0);
    gkv_status status = read_headers(*out, err);
    if (status != GKV_OK) {
        tensor_file_free(*out);
        *out = NULL;
        fault_prefix(err, "%s", path);
    }
    return status;
}

static gkv_status open_sharded(tensor_file **out, const char *index_path, fault *err)
{
    tensor_file *file = tensor_file_adopt(index_path, -1, NULL, 0);
    gkv_status status = model_read_index(file, index_path, err);
    if (status == GKV_OK)
        qsort(file->tensors, file->count, sizeof *file->tensors, tensor_by_name);
    else
        tensor_file_free(file);
    *out = status == GKV_OK ? file : NULL;
    return status;
}

gkv_status tensor_file_open(tensor_file **out, const char *path, fault *err)
{
    char *weights = NULL;
    *out = NULL;
    if (path_is_folder(path))
        TRY(model_find_weights(path, &weights, err));
    path = weights ? weights : path;
    gkv_status status = path_ends_with(path, MODEL_INDEX_ENDING)
                            ? open_sharded(out, path, err)
                            : tensor_file_open_single(out, path, err);
    free(weights);
    return status;
}

// NOLINTNEXTLINE(misc-no-recursion): a shard has no shards
void tensor_file_free(tensor_file *file)
{
    if (!file)
        return;
    for (size_t i = 0; i < file->shard_count; i++)
        tensor_file_free(file->shards[i]);
    free(file->shards);
    for (size_t i = 0; i < file->count; i++)
        free(file->tensors[i].name);
    if (file->archive)
        zip_discard(file->archive);
    if (file->fd >= 0)
        close(file->fd);
    if (file->scratch.fd >= 0)
        close(file->scratch.fd);
    free(file->tensors);
    free(file->path);
    free(file);
}

tensor *tensor_file_find(const tensor_file *file, const char *name)
{
    tensor wanted = {.name = (char *)name};
    return bsearch(&wanted, file->tensors, file->count, sizeof wanted, tensor_by_name);
}

bool tensor_file_has_extension(const char *path)
{
    return format_by_extension(path) != NULL;
}

bool tensor_file_is_pickle(const char *path)
{
    return format_is_pickle_name(path) && path_is_file(path);
}

tensor tensor_of(const char *name, const element_type *type, const shape *dims)
{
    tensor t = {.name = must(strdup(name)), .type = type, .stored_shape = *dims, .loaded = true};
    fault unused; /* a key's shape is sound */
    format_derive(&t, 0, &unused);
    return t;
}

tensor tensor_of_safetensors(const char *name, const char *dtype, const shape *dims, uint64_t bytes)
{
    tensor t = {.name = must(strdup(name)),
                .type = element_from_safetensors(dtype),
                .stored_shape = *dims,
                .stored_bytes = bytes};
    text_copy(t.type_name, sizeof t.type_name, dtype);
    return t;
}

static gkv_status name_tensor(const tensor_file *file, const tensor *t, gkv_status status,
                              fault *err)
{
    if (status != GKV_OK)
        fault_prefix(err, "%s: '%s'", file->path, t->name);
    return status;
}

gkv_status tensor_check_type(const tensor_file *file, const tensor *t, fault *err)
{
    if (t->type)
        return GKV_OK;
    if (t->pickled)
        fault_format(err, GKV_E_UNSUPPORTED,
                     "an array of Python objects is a pickle, which can run code, and gradkv reads "
                     "none");
    else
        fault_format(err, GKV_E_UNSUPPORTED, "gradkv has no dtype that holds %s", t->type_name);
    return name_tensor(file, t, GKV_E_UNSUPPORTED, err);
}

static const element_type *type_to_read(const tensor *t)
{
    return t->holds_ids ? element_from_dtype(GKV_DTYPE_I64) : t->type;
}

static gkv_status read_values(const tensor *t, uint64_t first, char *out, size_t len, fault *err)
{
    const element_type *type = type_to_read(t);
    size_t in_bytes = type->size_bytes;
    if (!t->big_endian && !type->widen && !element_may_not_fit(type))
        return disk_read(place_after(t->data, first * in_bytes), out, len * in_bytes, err);

    _Alignas(uint64_t) char in[CONVERT_ELEMS * sizeof(uint64_t)];
    for (size_t done = 0; done < len; done += CONVERT_ELEMS) {
        size_t count = min_u64(CONVERT_ELEMS, len - done);
        TRY(disk_read(place_after(t->data, (first + done) * in_bytes), in, count * in_bytes, err));
        TRY(element_convert(type, t->big_endian, in, out + done * dtype_size(t->dtype), count,
                            err));
    }
    return GKV_OK;
}

gkv_status tensor_read(const tensor_file *file, const tensor *t, uint64_t first, void *out,
                       size_t len, fault *err)
{
    return name_tensor(file, t, read_values(t, first, out, len, err), err);
}

uint64_t tensor_load_bytes(const tensor_file *file, const tensor *t)
{
    return t->loaded ? 0 : t->stored_bytes * ((file->format->unpack != NULL) + t->fortran_order);
}

static gkv_status take_scratch(tensor_file *file, uint64_t bytes, place *taken, fault *err)
{
    if (file->scratch.fd < 0) {
        uint64_t most = 0;
        for (const tensor *t = file->tensors; t < file->tensors + file->count; t++)
            most = min_u64(most + tensor_load_bytes(file, t) + t->big_endian * t->stored_bytes,
                           TENSOR_MAX_BYTES);
        TRY(scratch_open(&file->scratch.fd, most, err));
    }
    *taken = file->scratch;
    file->scratch.offset += bytes;
    return GKV_OK;
}

static gkv_status unpack(tensor_file *file, tensor *t, progress *bar, fault *err)
{
    place to;
    if (file->format->unpack) {
        TRY(take_scratch(file, t->stored_bytes, &to, err));
        TRY(file->format->unpack(file, t, to, bar, err));
        t->data = to;
    }
    if (t->fortran_order) {
        TRY(take_scratch(file, t->stored_bytes, &to, err));
        TRY(transpose(t->data, to, &t->stored_shape, element_bytes(t->type), TRANSPOSE_TILE_ELEMS,
                      bar, err));
        t->data = to;
    }
    return GKV_OK;
}

static gkv_status make_little_endian(tensor_file *file, tensor *t, fault *err)
{
    place to;
    TRY(take_scratch(file, t->stored_bytes, &to, err));
    uint64_t piece[CONVERT_ELEMS];
    for (uint64_t done = 0; done < t->stored_bytes; done += sizeof piece) {
        size_t len = min_u64(sizeof piece, t->stored_bytes - done);
        TRY(disk_read(place_after(t->data, done), piece, len, err));
        element_swap_bytes(t->type, piece, len / t->type->size_bytes);
        TRY(disk_write(place_after(to, done), piece, len, err));
    }
    t->data = to;
    t->big_endian = false;
    return GKV_OK;
}

static gkv_status blame_scratch(const tensor_file *file, gkv_status status, fault *err)
{
    if (status == GKV_E_SYSTEM && file->scratch.fd >= 0)
        fault_prefix(err, "while copying it to scratch space (TMPDIR says where)");
    return status;
}

const char *tensor_safetensors_type(const tensor *t)
{
    return t->type ? t->type->safetensors : t->type_name;
}

gkv_status tensor_check_safetensors_type(const tensor_file *file, const tensor *t, fault *err)
{
    if (t->pickled)
        return tensor_check_type(file, t, err);
    const char *dtype = tensor_safetensors_type(t);
    unsigned bits = dtype ? gkv_element_bits(dtype) : 0;
    if (bits == 0)
        return name_tensor(
            file, t, fault_set(err, GKV_E_UNSUPPORTED, "safetensors has no dtype %s", t->type_name),
            err);
    if (!t->type && t->len * bits != t->stored_bytes * 8)
        return name_tensor(
            file, t, fault_damaged(err, "its data_offsets do not fit its dtype and shape"), err);
    return GKV_OK;
}

gkv_status tensor_stage(tensor_file *file, tensor *t, progress *bar, fault *err)
{
    gkv_status status = unpack(file, t, bar, err);
    if (status == GKV_OK && t->big_endian)
        status = make_little_endian(file, t, err);
    return name_tensor(file, t, blame_scratch(file, status, err), err);
}

static gkv_status load(tensor_file *file, tensor *t, progress *bar, fault *err)
{
    TRY(blame_scratch(file, unpack(file, t, bar, err), err));
    int64_t values[CONVERT_ELEMS];
    for (uint64_t i = 0; element_may_not_fit(type_to_read(t)) && i < t->len; i += CONVERT_ELEMS)
        TRY(read_values(t, i, (char *)values, min_u64(CONVERT_ELEMS, t->len - i), err));
    t->loaded = true;
    return GKV_OK;
}

gkv_status tensor_load(tensor_file *file, tensor *t, progress *bar, fault *err)
{
    TRY(tensor_check_type(file, t, err));
    return t->loaded ? GKV_OK : name_tensor(file, t, load(file, t, bar, err), err);
}

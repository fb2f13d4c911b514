#include "client/cli/formats/format.h"

#include "base/text.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"

#include <inttypes.h>
#include <string.h>

static const tensor_format *const formats[] = {&format_npy, &format_npz, &format_safetensors};

const tensor_format *format_by_extension(const char *path)
{
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (path_ends_with(path, formats[i]->extension))
            return formats[i];
    return NULL;
}

bool format_is_pickle_name(const char *path)
{
    static const char *const extensions[] = {".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle"};
    for (size_t i = 0; i < COUNT_OF(extensions); i++)
        if (path_ends_with(path, extensions[i]))
            return true;
    return false;
}

gkv_status format_by_content(const tensor_file *file, const tensor_format **format, fault *err)
{
    uint8_t magic[MAGIC_BYTES] = {0};
    TRY(disk_read((place){file->fd}, magic, min_u64(sizeof magic, file->size_bytes), err));
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        *format = formats[i];
        if (formats[i]->recognize(magic))
            return GKV_OK;
    }
    if (file->size_bytes == 0)
        return fault_set(err, GKV_E_DATA, "the file is empty");
    if (magic[0] == 0x80 && magic[1] >= 2 && magic[1] <= 5)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "this is a Python pickle, " PICKLE_ADVICE ", or with numpy.savez");
    if (memcmp(magic, "version https://", MAGIC_BYTES) == 0)
        return fault_set(err, GKV_E_DATA, "this is a Git LFS pointer: run 'git lfs pull'");
    return fault_set(err, GKV_E_DATA, "not a .npy, .npz or safetensors file");
}

gkv_status format_allocate(tensor_file *file, uint64_t count, fault *err)
{
    if (count > TENSOR_MAX_COUNT)
        return fault_set(err, GKV_E_UNSUPPORTED, "%" PRIu64 " tensors are over the limit of %d",
                         count, TENSOR_MAX_COUNT);
    file->tensors = NEW(tensor, count);
    return GKV_OK;
}

gkv_status format_derive(tensor *t, uint64_t unknown_element_bytes, fault *err)
{
    uint64_t size = t->type ? element_bytes(t->type) : unknown_element_bytes;
    uint64_t most = TENSOR_MAX_BYTES / max_u64(size, 1), nonzero = 1;
    bool empty = false;
    for (uint32_t d = 0; d < t->stored_shape.ndim; d++) {
        uint64_t dim = t->stored_shape.dims[d];
        if (dim > most / nonzero)
            return fault_damaged(err, "the shape is impossibly large");
        nonzero *= max_u64(dim, 1);
        empty |= dim == 0;
    }
    t->shape = t->stored_shape;
    t->len = empty ? 0 : nonzero;
    t->stored_bytes = t->len * size;
    t->fortran_order &= t->shape.ndim > 1 && t->len > 1;
    if (!t->type)
        return GKV_OK;

    t->dtype = t->type->dtype;
    text_copy(t->type_name, sizeof t->type_name, t->type->name);
    if (t->type->is_complex) {
        if (t->shape.ndim == GKV_MAX_DIMS)
            return fault_set(err, GKV_E_UNSUPPORTED, "a complex tensor may have %d dimensions",
                             GKV_MAX_DIMS - 1);
        t->shape.dims[t->shape.ndim++] = 2;
        t->len *= 2;
    }
    return GKV_OK;
}

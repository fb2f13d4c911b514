#include "client/cli/formats/tensor_writer.h"

#include "client/cli/formats/format.h"
#include "client/cli/support/must.h"

#include <unistd.h>

gkv_status tensor_writer_check(const char *path, bool compress, fault *err)
{
    const tensor_format *format = format_by_extension(path);
    if (!format)
        return fault_set(err, GKV_E_INVALID,
                         "%s: the name must end in .safetensors, .npz or .npy, to give the format",
                         path);
    if (compress && !format->compresses)
        return fault_set(err, GKV_E_INVALID, "%s: only a .npz file can be compressed", path);
    return GKV_OK;
}

gkv_status tensor_writer_init(tensor_writer *w, const char *path, bool compress, tensor *tensors,
                              size_t count, fault *err)
{
    *w = (tensor_writer){.path = path,
                         .format = format_by_extension(path),
                         .tensors = tensors,
                         .count = count,
                         .compress = compress,
                         .draft.fd = -1,
                         .staging_fd = -1};
    TRY(tensor_writer_check(path, compress, err));
    if (draft_init(&w->draft, path, err) != GKV_OK || w->format->lay_out(w, err) != GKV_OK)
        return fault_prefix(err, "%s", path);
    return GKV_OK;
}

gkv_status tensor_writer_commit(tensor_writer *w, fault *err)
{
    if ((w->format->pack && w->format->pack(w, err) != GKV_OK) ||
        draft_commit(&w->draft, err) != GKV_OK)
        return fault_prefix(err, "%s", w->path);
    return GKV_OK;
}

void tensor_writer_fini(tensor_writer *w)
{
    for (size_t i = 0; i < w->count; i++)
        free(w->tensors[i].name);
    free(w->tensors);
    if (w->staging_fd >= 0)
        close(w->staging_fd);
    draft_fini(&w->draft);
}

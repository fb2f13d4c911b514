/* Writing a tensor file, in pieces that come in any order. The file appears whole or not
 * at all. */
#pragma once

#include "client/cli/formats/tensor_file.h"

typedef struct tensor_writer {
    const char *path;
    const tensor_format *format;
    tensor *tensors; /* in the order given; write each one's bytes at its `data` */
    size_t count;
    bool compress;
    draft draft;
    int staging_fd; /* where an archive's members wait to be packed, or -1 */
} tensor_writer;

/* Fails with GKV_E_INVALID unless the extension names a format that can do as `compress` says. */
gkv_status tensor_writer_check(const char *path, bool compress, fault *err);

/* Lays the file out. Borrows `path`, and takes over `tensors`, which come from tensor_of(). Needs
 * tensor_writer_fini() even after a failure. */
gkv_status tensor_writer_init(tensor_writer *w, const char *path, bool compress, tensor *tensors,
                              size_t count, fault *err);

gkv_status tensor_writer_commit(tensor_writer *w, fault *err);
void tensor_writer_fini(tensor_writer *w);

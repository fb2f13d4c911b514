/* What each file format provides, and what the formats share. A format is one file and one row of
 * the table in format.c. Its messages leave out the path. */
#pragma once

#include "client/cli/formats/tensor_writer.h"

#define MAGIC_BYTES 16

struct tensor_format {
    const char *extension;
    bool compresses;

    bool (*recognize)(const uint8_t magic[MAGIC_BYTES]); /* zeros follow a short file */
    gkv_status (*read_headers)(tensor_file *file, fault *err);

    /* Copies a tensor's data out of an archive. NULL if data can be read where it lies. */
    gkv_status (*unpack)(tensor_file *file, const tensor *t, place to, progress *bar, fault *err);

    /* Writes the headers and gives each tensor its place. */
    gkv_status (*lay_out)(tensor_writer *w, fault *err);
    gkv_status (*pack)(tensor_writer *w, fault *err); /* may be NULL */
};

extern const tensor_format format_npy, format_npz, format_safetensors;

const tensor_format *format_by_extension(const char *path); /* or NULL */
gkv_status format_by_content(const tensor_file *file, const tensor_format **format, fault *err);

bool format_is_pickle_name(const char *path);

#define PICKLE_ADVICE                                                                              \
    "which can run code, and gradkv reads none: if you trust it, convert it with "                 \
    "safetensors.torch.save_file(torch.load(FILE), 'model.safetensors'), which takes a flat dict " \
    "and tied tensors as clones"

/* As tensor_file_open(), for a file that holds its tensors itself. */
gkv_status tensor_file_open_single(tensor_file **out, const char *path, fault *err);

/* Gives the file `count` zeroed tensors. */
gkv_status format_allocate(tensor_file *file, uint64_t count, fault *err);

/* Works out the rest of a tensor from its `stored_shape`, its `type` and, where that is NULL, the
 * size of its elements, or 0 if unknown. */
gkv_status format_derive(tensor *t, uint64_t unknown_element_bytes, fault *err);

#define fault_damaged(err, ...) fault_set(err, GKV_E_DATA, "damaged: " __VA_ARGS__)

/* The .npy header, which is also that of an archive's members. */

/* Reads the next `len` bytes. */
typedef gkv_status (*npy_source)(void *arg, void *data, size_t len, fault *err);

/* Describes `t` from a header, and checks it against `size_bytes`, of header and data together. */
gkv_status npy_read_header(npy_source source, void *arg, uint64_t size_bytes, tensor *t,
                           fault *err);

/* Writes the header of `t` at `start`, and places its data behind that. */
gkv_status npy_write_header(tensor *t, place start, fault *err);

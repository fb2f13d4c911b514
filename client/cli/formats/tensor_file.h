/* Reading .npy, .npz and safetensors files, and models' folders, of any size in bounded memory.
 *
 * Opening a file checks all of its headers and reads no values. Loading a tensor makes it readable
 * at any offset, in C order and as one of gradkv's dtypes, whatever the file did. */
#pragma once

#include "base/option.h"
#include "client/cli/formats/disk.h"
#include "client/cli/formats/element.h"
#include "client/cli/output/progress.h"

#define TENSOR_MAX_BYTES (1ULL << 60)
#define TENSOR_MAX_COUNT GKV_MAX_BATCH

/* A file holds a table as two tensors, whose names are the table's with these endings. */
#define TABLE_IDS ".ids"
#define TABLE_ROWS ".rows"

/* Its changes have two more. */
#define TABLE_DELETED ".deleted"
#define TABLE_COMPLETE ".complete"
#define TENSOR_MAX_NAME_BYTES (GKV_MAX_KEY_BYTES + sizeof TABLE_COMPLETE - 1) /* when writing */

typedef struct tensor {
    char *name; /* of a .npy file, the file's own without the extension */

    /* As gradkv holds it. The dtype is GKV_DTYPE_NONE if it cannot. */
    gkv_dtype dtype;
    shape shape;
    uint64_t len;

    /* As the file holds it. */
    const element_type *type; /* NULL if it is not a number that gradkv knows */
    char type_name[24];
    shape stored_shape;
    uint64_t stored_bytes;
    bool big_endian, fortran_order, pickled;
    bool holds_ids; /* a table's, as u64, which are read as the i64 of the same bits */

    uint64_t member; /* its index in an archive */
    place data;      /* until it is loaded, the offset is within the member */
    bool loaded;

    /* When writing safetensors: the tensor whose data it shares, which alone is written. */
    const char *tied_to;
} tensor;

typedef struct tensor_format tensor_format;

typedef struct tensor_file {
    char *path;
    const tensor_format *format;
    tensor *tensors; /* sorted by name */
    size_t count;

    int fd;
    uint64_t size_bytes;
    struct zip *archive;
    place scratch; /* the end of what is unpacked or transposed; no file until it is needed */

    /* Of a sharded model, which has no `fd`: the files that its tensors lie in. */
    struct tensor_file **shards; /* ends with NULL */
    size_t shard_count;
} tensor_file;

/* Takes a file, whose format it tells by the content, a model's folder, or its index. All messages
 * of this module start with the path. */
gkv_status tensor_file_open(tensor_file **out, const char *path, fault *err);
void tensor_file_free(tensor_file *file);

tensor *tensor_file_find(const tensor_file *file, const char *name); /* or NULL */

/* Fails, saying why, unless gradkv has a dtype for the tensor. */
gkv_status tensor_check_type(const tensor_file *file, const tensor *t, fault *err);

/* Unpacks, transposes and checks what needs it, so that only the disk can fail a later read.
 * Advances `bar`, which may be NULL, by tensor_load_bytes(). */
gkv_status tensor_load(tensor_file *file, tensor *t, progress *bar, fault *err);
uint64_t tensor_load_bytes(const tensor_file *file, const tensor *t);

/* For one who takes the bytes as they are, of any dtype that safetensors has. The first says how it
 * spells that, and the second fails if it has none. In place of tensor_load(), the third leaves
 * `stored_bytes` at `data`, little-endian and in C order. */
const char *tensor_safetensors_type(const tensor *t);
gkv_status tensor_check_safetensors_type(const tensor_file *file, const tensor *t, fault *err);
gkv_status tensor_stage(tensor_file *file, tensor *t, progress *bar, fault *err);

/* Reads `len` elements of a loaded tensor, from the element `first` on. Any one thread. */
gkv_status tensor_read(const tensor_file *file, const tensor *t, uint64_t first, void *out,
                       size_t len, fault *err);

/* A loaded tensor of that name, dtype and shape, with its data still to be placed. */
tensor tensor_of(const char *name, const element_type *type, const shape *dims);
tensor tensor_of_safetensors(const char *name, const char *dtype, const shape *dims,
                             uint64_t bytes);

int tensor_by_name(const void *a, const void *b); /* for qsort() and bsearch() */

/* Takes over `fd` and `tensors`, sorted, as if they had come from a file called `label`. */
tensor_file *tensor_file_adopt(const char *label, int fd, tensor *tensors, size_t count);

/* Whether the name ends as those of one of the formats do. */
bool tensor_file_has_extension(const char *path);

/* Whether it exists and is named as a pickle is, which tensor_file_open() has advice for. */
bool tensor_file_is_pickle(const char *path);

/* Models as Hugging Face's libraries save them: a folder with one safetensors file, or with several
 * shards and an index that says which tensor is in which. */
#pragma once

#include "client/cli/formats/tensor_file.h"

#define MODEL_WEIGHTS "model.safetensors"
#define MODEL_INDEX "model.safetensors.index.json"
#define MODEL_INDEX_ENDING ".index.json"
#define MODEL_MAX_SHARDS 1000
#define MODEL_MAX_INDEX_BYTES 100000000

/* Whether it is a folder that has weights, be they only pickles. */
bool model_is_folder(const char *path);

/* The file that stands for a folder's weights: one that holds them, or their index. The caller
 * frees `*path`. */
gkv_status model_find_weights(const char *folder, char **path, fault *err);

/* Gives an empty `file` the tensors that the index lists, and their shards. */
gkv_status model_read_index(tensor_file *file, const char *index_path, fault *err);

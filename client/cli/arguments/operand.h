/* Operands that name files. What these calls give out, the invocation owns. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/formats/tensor_file.h"

/* Whether a word that could also be a key, pattern or job means a file. It does if it ends as a
 * tensor file or an index does, or starts as a path does ("/", "./", "../"); with --job, it must
 * also exist. Without --job, so does the name of a model's folder or of a pickle that exists. */
bool operand_is_file(const invocation *call, const char *word);

gkv_status operand_open(invocation *call, const char *path, tensor_file **file, fault *err);
tensor_file *operand_own(invocation *call, tensor_file *file);

typedef struct tensor_list {
    tensor_file *file;
    tensor **at; /* sorted by name */
    size_t count;
} tensor_list;

/* The tensors that `glob` names or matches, or whose table it does; NULL matches all. */
tensor_list operand_select(invocation *call, tensor_file *file, const char *glob);

/* The tensor called `name`, or for NULL the only one. */
gkv_status operand_pick(tensor_file *file, const char *name, tensor **picked, fault *err);

/* Checks the types of all, then loads or stages all, with a progress bar. */
gkv_status tensor_list_load(const tensor_list *list, fault *err);
gkv_status tensor_list_stage(const tensor_list *list, fault *err);

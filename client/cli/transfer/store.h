/* What `import` and `put` share. */
#pragma once

#include "client/cli/arguments/operand.h"

/* Stores tensors in the command's job, each under its entry in `names`, and says what it did.
 * Checks all that it can, and asks before it overwrites keys, before it changes anything. */
gkv_status store_tensors(invocation *call, const tensor_list *tensors, const char *const *names,
                         bool force, fault *err);

#include "client/cli/transfer/store.h"

typedef struct settings {
    char *tensor;
    bool force;
} settings;

static const flag flags[] = {
    {'t',
     "NAME",
     {"tensor", OPTION_TEXT, offsetof(settings, tensor), NULL,
      "which of several tensors, if not the one called KEY"}},
    FORCE_FLAG("overwrite without asking"),
};

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    const char *key = call->operands[0];
    tensor_file *file;
    TRY(operand_open(call, call->operands[1], &file, err));
    tensor *t;
    TRY(operand_pick(file, s->tensor || file->count == 1 ? s->tensor : key, &t, err));
    return store_tensors(call, &(tensor_list){file, &t, 1}, &key, s->force, err);
}

const command command_put = {
    .name = "put",
    .operands = "KEY FILE",
    .summary = "set or create one key from a file",
    .help = "Works as 'gradkv import' does, for one tensor and under any name.",
    .min_operands = 2,
    .max_operands = 2,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

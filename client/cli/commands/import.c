#include "client/cli/support/must.h"
#include "client/cli/transfer/store.h"

typedef struct settings {
    bool force;
} settings;

static const flag flags[] = {
    FORCE_FLAG("overwrite without asking"),
};

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    const char *glob = call->operands[1];
    tensor_file *file;
    TRY(operand_open(call, call->operands[0], &file, err));
    tensor_list tensors = operand_select(call, file, glob);
    if (tensors.count == 0 && glob)
        return fault_set(err, GKV_E_NOT_FOUND, "no tensor of %s matches '%s'", file->path, glob);
    if (tensors.count == 0)
        return fault_set(err, GKV_E_NOT_FOUND, "%s holds no tensor", file->path);

    const char **names = invocation_own(call, NEW(const char *, tensors.count), free);
    for (size_t i = 0; i < tensors.count; i++)
        names[i] = tensors.at[i]->name;
    return store_tensors(call, &tensors, names, s->force, err);
}

const command command_import = {
    .name = "import",
    .operands = "FILE [GLOB]",
    .summary = "store a file's tensors as keys",
    .help = "Reads .npy, .npz, safetensors and a model's folder, and checks all of it before\n"
            "it changes anything. The job must be between runs, and is created if need be. A\n"
            "key that exists must have the tensor's dtype and shape, and keeps its optimizer\n"
            "state.\n"
            "A new key takes the options of -o, which workers must later declare too.\n"
            "\n"
            "  gradkv import --job demo -o optimizer=adam -o lr=1e-3 model.safetensors",
    .min_operands = 1,
    .max_operands = 2,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

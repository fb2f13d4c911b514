#include "client/cli/formats/tensor_writer.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"
#include "client/cli/transfer/snapshot.h"
#include "client/cli/transfer/transfer.h"

typedef struct settings {
    bool compress, allow_torn;
    char *since;
} settings;

static const flag flags[] = {
    {'z',
     NULL,
     {"compress", OPTION_BOOL, offsetof(settings, compress), NULL, "deflate a .npz file"}},
    {0, NULL, {"allow_torn", OPTION_BOOL, offsetof(settings, allow_torn), NULL, HELP_ALLOW_TORN}},
    {0,
     "CURSOR",
     {"since", OPTION_TEXT, offsetof(settings, since), NULL,
      "write only a table's changes; 0 for the first time"}},
};

static gkv_status write_file(const snapshot *cut, const char *path, const settings *s, fault *err)
{
    tensor_writer w;
    gkv_status status = tensor_writer_init(&w, path, s->compress, cut->tensors, cut->count, err);
    if (status == GKV_OK)
        status = snapshot_fill(cut, s->allow_torn, path, err);
    if (status == GKV_OK)
        status = tensor_writer_commit(&w, err);
    tensor_writer_fini(&w);
    return status;
}

static void mention_bf16(const named_keys *keys, const char *path)
{
    size_t count = 0;
    for (size_t i = 0; i < keys->count; i++)
        count += keys->at[i].key->dtype == GKV_DTYPE_BF16;
    if (count > 0 && !path_ends_with(path, ".safetensors"))
        notice("NumPy has no bf16, so it sees %s as raw pairs of bytes (V2); 'gradkv import' and "
               ".view(ml_dtypes.bfloat16) read them",
               spell_count(count, "key").text);
}

static void print_json(const snapshot *cut, const char *path, const gkv_changes *c)
{
    json_t *done = json_of_transfer(gkv_job(cut->kv), path, cut->keys.count, cut->bytes);
    if (c)
        json_object_update_new(
            done, must(json_pack("{s:o, s:o, s:b, s:s}", "rows", json_of_count(c->count), "deleted",
                                 json_of_count(c->deleted_count), "complete", c->complete, "cursor",
                                 c->cursor)));
    json_print(done);
}

static void print_text(const snapshot *cut, const char *path, const gkv_changes *c)
{
    say(stdout, TONE_PLAIN, "wrote %s (%s) of job '%s' to %s",
        spell_count(cut->keys.count, "key").text, text_size(cut->bytes).text, gkv_job(cut->kv),
        path);
    if (!c)
        return;
    const char *table = cut->tables->table->name;
    if (c->complete)
        say(stdout, TONE_PLAIN, "table '%s' is complete, with %s", table,
            spell_count(c->count, "row").text);
    else
        say(stdout, TONE_PLAIN, "table '%s' has %s written and %zu deleted", table,
            spell_count(c->count, "row").text, c->deleted_count);
    say(stdout, TONE_PLAIN, "next cursor: %s", c->cursor);
}

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    const char *path = call->operands[0], *glob = call->operands[1];
    const char *since = s->since || !option_given(&call->flags, "since") ? s->since : "0";
    gkv *kv;
    snapshot cut;
    TRY(tensor_writer_check(path, s->compress, err));
    TRY(observe_job(call, &kv, err));
    TRY(snapshot_plan(call, kv, glob, since, &cut, err));
    const named_keys keys = cut.keys;
    if (keys.count == 0) {
        free(cut.tensors);
        return glob ? fault_set(err, GKV_E_NOT_FOUND, "no key of job '%s' matches '%s'",
                                gkv_job(kv), glob)
                    : fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no keys", gkv_job(kv));
    }
    TRY(write_file(&cut, path, s, err));

    mention_bf16(&keys, path);
    (call->json ? print_json : print_text)(&cut, path, since ? cut.tables->changes : NULL);
    return GKV_OK;
}

const command command_export = {
    .name = "export",
    .operands = "FILE [GLOB]",
    .summary = "write keys to .safetensors, .npz or .npy",
    .help = "The keys are read in one batch, so a live job gives one consistent cut and is not\n"
            "held up. FILE is replaced only once the new one is whole. A .npy file takes one\n"
            "key. A table becomes NAME.ids, which ascend, and NAME.rows. It must not change\n"
            "meanwhile, so while it trains, export a checkpoint. A PyTorch model's tied\n"
            "weights are written under each of their names.\n"
            "\n"
            "With --since, one table's rows are those written since that cursor, even while\n"
            "it trains. NAME.deleted has the ids that have gone, and NAME.complete is true if\n"
            "the rows are all that there are. The command prints the next cursor.\n"
            "\n"
            "  gradkv export --job demo model.safetensors\n"
            "  gradkv export --job demo -o checkpoint=latest serving.safetensors\n"
            "  gradkv export --job demo --since 0 first.safetensors users\n"
            "  gradkv export --job demo -z biases.npz '*.bias'",
    .min_operands = 1,
    .max_operands = 2,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

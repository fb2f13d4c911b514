#include "client/cli/dump/manifest.h"
#include "client/cli/dump/rows.h"
#include "client/cli/formats/tensor_writer.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/must.h"
#include "client/cli/support/shape.h"
#include "client/cli/transfer/transfer.h"
#include "math/dtype.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct settings {
    char *checkpoint;
    bool allow_torn;
} settings;

static const flag flags[] = {
    {'c',
     "ID",
     {"checkpoint", OPTION_TEXT, offsetof(settings, checkpoint), NULL,
      "dump this checkpoint, or 'latest', and not the job as it is"}},
    {0,
     NULL,
     {"allow_torn", OPTION_BOOL, offsetof(settings, allow_torn), NULL,
      "accept tensors that a failed run left in the middle of a round"}},
};

typedef struct dumper {
    invocation *call;
    gkv *kv;
    key_list keys, workers;
    manifest manifest;
    tensor_file *ids; /* once it is written */
    uint64_t bytes;
    progress bar;
} dumper;

/* ---- What to dump ---- */

static gkv_status find_latest(dumper *d, fault *err)
{
    gkv_list *list;
    TRY(library(gkv_checkpoints(d->kv, false, &list), err));
    const gkv_checkpoint_info *c;
    for (size_t i = 0; (c = gkv_list_checkpoint(list, i)) && *c->problem; i++)
        if (c->damaged)
            notice("passing over checkpoint %s: %s", c->id, c->problem);
    d->manifest.checkpoint = c ? invocation_own(d->call, must(strdup(c->id)), free) : NULL;
    gkv_list_free(list);
    if (!d->manifest.checkpoint)
        return fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no whole checkpoint", gkv_job(d->kv));
    return GKV_OK;
}

static gkv_status check_job(const gkv_job_info *job, fault *err)
{
    if (job_check_idle(job, err) != GKV_OK)
        return fault_set(err, GKV_E_BUSY,
                         "job '%s' has a live run: wait for it, or give --checkpoint latest",
                         job->name);
    return GKV_OK;
}

static gkv_status open_source(dumper *d, fault *err)
{
    const settings *s = d->call->settings;
    manifest *m = &d->manifest;
    const gkv_job_info *job;
    TRY(observe_checkpoint(d->call, NULL, "", &d->kv, err));
    TRY(observer_describe_job(d->call, d->kv, &job, err));
    m->job = job->name;
    m->checkpoint = s->checkpoint ? s->checkpoint : invocation_option(d->call, "checkpoint");
    if (m->checkpoint ? strcmp(m->checkpoint, "latest") == 0 : job_is(job, "on disk"))
        TRY(find_latest(d, err));
    if (m->checkpoint) {
        TRY(observe_checkpoint(d->call, job->name, m->checkpoint, &d->kv, err));
        TRY(observer_list_keys(d->call, d->kv, WORKERS_GLOB, &d->workers, err));
    } else {
        TRY(check_job(job, err));
    }
    TRY(observer_list_keys(d->call, d->kv, NULL, &d->keys, err));
    if (!m->checkpoint && *job->failure)
        notice("the last run or write of job '%s' failed, so its keys may be a step apart; if it "
               "has a checkpoint, give --checkpoint latest",
               job->name);
    if (key_list_find(&d->keys, "__metadata__"))
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "safetensors reserves the name of key '__metadata__'");
    if (d->keys.count > TENSOR_MAX_COUNT)
        return fault_set(err, GKV_E_UNSUPPORTED, "%zu keys are over a dump's limit of %d",
                         d->keys.count, TENSOR_MAX_COUNT);
    if (d->keys.count + d->workers.count == 0)
        return fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no keys", job->name);
    return GKV_OK;
}

/* Nothing stops a run from starting during a dump, so the dump has to notice. */
static gkv_status check_unchanged(dumper *d, fault *err)
{
    key_list now;
    TRY(observer_list_keys(d->call, d->kv, NULL, &now, err));
    const gkv_job_info *job;
    TRY(observer_describe_job(d->call, d->kv, &job, err));
    bool same = now.count == d->keys.count && check_job(job, err) == GKV_OK;
    for (size_t i = 0; same && i < now.count; i++) {
        const gkv_key_info *a = d->keys.at[i], *b = now.at[i];
        same = strcmp(a->name, b->name) == 0 && a->version == b->version && a->len == b->len &&
               strcmp(a->options, b->options) == 0;
    }
    return same ? GKV_OK
                : fault_set(err, GKV_E_BUSY,
                            "job '%s' was in use during the dump: try again, or give --checkpoint "
                            "latest",
                            job->name);
}

/* ---- Options ---- */

static const char *next_word(const char *text)
{
    text += strcspn(text, " ");
    return text + strspn(text, " ");
}

static bool has_word_with_prefix(const char *text, const char *prefix, size_t len)
{
    while (*text && strncmp(text, prefix, len) != 0)
        text = next_word(text);
    return *text != '\0';
}

/* What to give to gkv_configure(). A key's options always end with reduce, which is fixed, and
 * leave out a hyperparameter that is 0. */
static char *spell_changes(const gkv_key_info *key)
{
    const char *was = key->declared_options, *is = key->options;
    size_t bytes = strlen(was) + strlen(is) + 2;
    char *out = NEW(char, bytes);
    for (const char *word = is; *word; word = next_word(word))
        if (!has_word_with_prefix(was, word, strcspn(word, " ") + 1))
            text_append(out, bytes, "%s%.*s", *out ? " " : "", (int)strcspn(word, " "), word);
    for (const char *word = was; *word; word = next_word(word))
        if (!has_word_with_prefix(is, word, strcspn(word, "=") + 1))
            text_append(out, bytes, "%s%.*s=0", *out ? " " : "", (int)strcspn(word, "="), word);
    return out;
}

static void describe_keys(dumper *d)
{
    manifest *m = &d->manifest;
    m->keys = invocation_own(d->call, NEW(dumped_key, d->keys.count), free);
    m->key_count = d->keys.count;
    for (size_t i = 0; i < m->key_count; i++) {
        const gkv_key_info *key = d->keys.at[i];
        m->keys[i] = (dumped_key){key->name,
                                  key->declared_options,
                                  invocation_own(d->call, spell_changes(key), free),
                                  key->version,
                                  key->steps,
                                  key->is_table};
    }
}

/* ---- Files ---- */

static gkv_array array_of(int file)
{
    return file < DUMP_ARRAY_COUNT ? (gkv_array)file : GKV_ARRAY_VALUE;
}

static const key_list *keys_of(const dumper *d, int file)
{
    return file == DUMP_WORKERS ? &d->workers : &d->keys;
}

/* Of the key's tensor in the file, or NULL if it has none there. */
static const element_type *type_in(int file, const gkv_key_info *key)
{
    if (file == DUMP_IDS)
        return key->is_table ? element_from_safetensors("U64") : NULL;
    if (!(key->arrays >> array_of(file) & 1))
        return NULL;
    bool is_value = array_of(file) == GKV_ARRAY_VALUE;
    return element_from_dtype(is_value ? key->dtype : dtypes[key->dtype].accumulator);
}

static void plan_file(dumper *d, int file)
{
    for (size_t i = 0; i < keys_of(d, file)->count; i++) {
        const gkv_key_info *key = keys_of(d, file)->at[i];
        const element_type *type = type_in(file, key);
        d->manifest.files[file].present |= type != NULL;
        d->bytes += type ? (file == DUMP_IDS ? key->shape[0] : key->len) * type->size_bytes : 0;
    }
}

static gkv_status fill_file(dumper *d, int file, const tensor_writer *w, fault *err)
{
    const settings *s = d->call->settings;
    transfer dense = transfer_start(w->count, NULL);
    for (const tensor *t = w->tensors; t < w->tensors + w->count; t++) {
        gkv_op pull = {GKV_PULL, s->allow_torn ? GKV_ALLOW_TORN : 0, t->name,
                       .out = gkv_tensor_of(t->dtype, NULL, t->len), .array = array_of(file)};
        if (!key_list_find(keys_of(d, file), t->name)->is_table)
            transfer_add(&dense, pull, t);
    }
    TRY(transfer_finish(&dense, d->kv, &d->bar, NULL, err));
    for (const tensor *t = w->tensors; t < w->tensors + w->count; t++) {
        const tensor *ids = d->ids ? tensor_file_find(d->ids, t->name) : NULL;
        if (file == DUMP_IDS)
            TRY(rows_scan_ids(d->kv, t, &d->bar, err));
        else if (ids)
            TRY(rows_move(d->kv, GKV_PULL_ROWS, array_of(file), ids, t, &d->bar, err));
    }
    return GKV_OK;
}

static gkv_status write_file(dumper *d, int file, fault *err)
{
    const char *path = d->manifest.files[file].path;
    const key_list *keys = keys_of(d, file);
    tensor *tensors = NEW(tensor, keys->count);
    size_t count = 0;
    for (size_t i = 0; i < keys->count; i++) {
        shape dims = shape_of_key(keys->at[i]);
        dims.ndim = file == DUMP_IDS ? 1 : dims.ndim;
        if (type_in(file, keys->at[i]))
            tensors[count++] = tensor_of(keys->at[i]->name, type_in(file, keys->at[i]), &dims);
    }
    tensor_writer w;
    gkv_status status = tensor_writer_init(&w, path, false, tensors, count, err);
    if (status == GKV_OK && fill_file(d, file, &w, err) != GKV_OK)
        status = fault_prefix(err, "%s", path);
    if (status == GKV_OK)
        status = tensor_writer_commit(&w, err);
    tensor_writer_fini(&w);
    TRY(status);
    return file == DUMP_IDS ? operand_open(d->call, path, &d->ids, err) : GKV_OK;
}

static gkv_status write_files(dumper *d, fault *err)
{
    for (int file = 0; file < DUMP_FILE_COUNT; file++)
        plan_file(d, file);
    d->bar = progress_start("dumping", d->bytes);
    gkv_status status = GKV_OK;
    /* Backwards, since rows are fetched by the ids in their file. */
    for (int file = DUMP_FILE_COUNT - 1; status == GKV_OK && file >= 0; file--)
        if (d->manifest.files[file].present)
            status = write_file(d, file, err);
    progress_end(&d->bar);
    TRY(status);
    if (!d->manifest.checkpoint)
        TRY(check_unchanged(d, err));
    describe_keys(d);
    TRY(manifest_sum_files(d->call, &d->manifest, d->bytes, err));
    return manifest_write(&d->manifest, err);
}

static gkv_status make_folder(const char *path, bool *made, fault *err)
{
    *made = mkdir(path, 0777) == 0;
    DIR *dir = *made || errno == EEXIST ? opendir(path) : NULL;
    if (!dir)
        return fault_errno(err, "cannot make the folder %s", path);
    bool empty = true;
    for (const struct dirent *item; empty && (item = readdir(dir));)
        empty = strcmp(item->d_name, ".") == 0 || strcmp(item->d_name, "..") == 0 ||
                strcmp(item->d_name, "lost+found") == 0;
    closedir(dir);
    return empty
               ? GKV_OK
               : fault_set(err, GKV_E_EXISTS,
                           "%s is not empty, and a dump replaces nothing: name a new folder", path);
}

static gkv_status run(invocation *call, fault *err)
{
    dumper d = {call, .manifest = manifest_start(call, call->operands[0])};
    const manifest *m = &d.manifest;
    bool made;
    TRY(open_source(&d, err));
    TRY(make_folder(m->folder, &made, err));
    if (write_files(&d, err) == GKV_OK) {
        manifest_report(call, m, "wrote", "to", d.bytes);
        return GKV_OK;
    }
    for (int file = 0; file < DUMP_FILE_COUNT; file++)
        unlink(m->files[file].path);
    if (made)
        rmdir(m->folder);
    return err->status;
}

const command command_dump = {
    .name = "dump",
    .operands = "DIR",
    .summary = "write a whole job or checkpoint to a folder",
    .help = "Writes keys and tables with their options and optimizer state, as safetensors\n"
            "files and a JSON manifest, which 'gradkv load' puts onto any number of servers.\n"
            "The job must be between runs. A checkpoint may be dumped at any time, and brings\n"
            "the workers' own state. DIR must be new or empty.\n"
            "\n"
            "  gradkv dump --job demo backup\n"
            "  gradkv dump --job demo --checkpoint latest backup",
    .min_operands = 1,
    .max_operands = 1,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

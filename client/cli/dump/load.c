#include "client/cli/arguments/options.h"
#include "client/cli/dump/manifest.h"
#include "client/cli/dump/rows.h"
#include "client/cli/formats/format.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/must.h"
#include "client/cli/support/shape.h"
#include "client/cli/transfer/transfer.h"
#include "math/dtype.h"

#include <string.h>
#include <unistd.h>

typedef struct settings {
    bool force;
} settings;

static const flag flags[] = {
    FORCE_FLAG("replace the job without asking"),
};

typedef struct tally {
    size_t count;
    const char *first;
} tally;

typedef struct loader {
    invocation *call;
    gkv *kv;
    bool has_map; /* the job, before it is filled */
    manifest manifest;
    tensor_file *files[DUMP_FILE_COUNT]; /* NULL for those that the dump lacks */
    tally lacking[DUMP_FILE_COUNT];      /* keys that need a tensor there, and have none */
    tally without_optimizer;
    uint64_t bytes;
    progress bar;
} loader;

static const tensor *find(const loader *l, int file, const dumped_key *key)
{
    return l->files[file] ? tensor_file_find(l->files[file], key->name) : NULL;
}

/* ---- Checking the dump ---- */

static gkv_status check_tensor(const loader *l, int file, const dumped_key *key,
                               const element_type *type, const shape *dims, fault *err)
{
    const tensor *t = find(l, file, key);
    if (t && t->type == type && shape_equal(&t->shape, dims))
        return GKV_OK;
    return fault_set(err, GKV_E_DATA, "%s should have '%s' as %s of shape %s",
                     l->manifest.files[file].path, key->name, type->name, spell_shape(dims).text);
}

static gkv_status check_key(const loader *l, const dumped_key *key, fault *err)
{
    const tensor *value = find(l, GKV_ARRAY_VALUE, key);
    const char *path = l->manifest.files[GKV_ARRAY_VALUE].path;
    if (!value)
        return fault_set(err, GKV_E_DATA, "%s lacks '%s', which the manifest has", path, key->name);
    if (key->is_table) {
        const uint64_t *dims = value->shape.dims;
        shape rows = {2, {dims[0], min_u64(dims[1], GKV_MAX_TABLE_DIM)}};
        TRY(check_tensor(l, GKV_ARRAY_VALUE, key, element_from_dtype(GKV_DTYPE_F32), &rows, err));
        TRY(check_tensor(l, DUMP_IDS, key, element_from_safetensors("U64"), &(shape){1, {dims[0]}},
                         err));
    }
    const element_type *wide = element_from_dtype(dtypes[value->dtype].accumulator);
    for (int file = GKV_ARRAY_VALUE + 1; file < DUMP_ARRAY_COUNT; file++)
        if (find(l, file, key))
            TRY(check_tensor(l, file, key, wide, &value->shape, err));
    return GKV_OK;
}

/* A dense key gets its arrays with its first update, so it is given one, of one element. */
static gkv_status rehearse_key(gkv *kv, const dumped_key *key, const tensor *value,
                               uint32_t *arrays, fault *err)
{
    gkv_tensor zero = gkv_tensor_of(value->dtype, &(uint64_t){0}, 1);
    if (key->is_table) {
        float *row = NEW(float, value->shape.dims[1]);
        gkv_status status = gkv_init_table(kv, key->name, key->options);
        if (status == GKV_OK)
            status =
                gkv_pull_rows(kv, key->name, &(uint64_t){0}, 1, GKV_F32(row, value->shape.dims[1]));
        free(row);
        TRY(library(status, err));
    } else {
        TRY(library(gkv_init(kv, key->name, zero, key->options), err));
    }
    if (*key->configured)
        TRY(library(gkv_configure(kv, key->name, key->configured), err));
    if (!key->is_table && key->steps > 0)
        TRY(library(gkv_pushpull(kv, key->name, zero, zero), err));
    gkv_list *described;
    TRY(library(gkv_stat(kv, key->name, false, &described), err));
    *arrays = gkv_list_key(described, 0)->arrays;
    gkv_list_free(described);
    return library(gkv_delete(kv, key->name), err);
}

static void count_key(tally *t, const dumped_key *key)
{
    if (t->count++ == 0)
        t->first = key->name;
}

/* Compares the key's arrays in the dump with those that its options give it. */
static gkv_status find_gaps(loader *l, const dumped_key *key, uint32_t arrays, fault *err)
{
    bool has_stepped = key->steps > 0 && find(l, GKV_ARRAY_VALUE, key)->len > 0;
    /* A set drops the master and the residual, and counts in the version alone. */
    bool may_have_been_set = key->version > key->steps;
    bool has_state = false;
    for (int file = GKV_ARRAY_VALUE + 1; file < DUMP_ARRAY_COUNT; file++) {
        bool is_state = file >= GKV_ARRAY_STATE_0, is_used = arrays >> file & 1;
        if (!find(l, file, key)) {
            if (is_used && has_stepped && (is_state || !may_have_been_set))
                count_key(&l->lacking[file], key);
        } else if ((key->is_table || file == GKV_ARRAY_LAST_PUSH) && !is_used) {
            return fault_set(err, GKV_E_DATA,
                             "key '%s': its options leave no room for what %s has of it", key->name,
                             l->manifest.files[file].path);
        } else {
            has_state |= is_state && file != GKV_ARRAY_LAST_PUSH;
        }
    }
    if (!*key->options || (has_state && !strstr(key->options, "optimizer=")))
        count_key(&l->without_optimizer, key);
    return GKV_OK;
}

/* An edit may mean to leave these out, so they are no errors. */
static void tell_gaps(const loader *l)
{
    const manifest *m = &l->manifest;
    if (l->without_optimizer.count > 0)
        notice("%s: the options of %s, such as '%s', are empty or lack the optimizer whose state "
               "is in the dump",
               m->path, spell_count(l->without_optimizer.count, "key").text,
               l->without_optimizer.first);
    for (int file = 0; file < DUMP_FILE_COUNT; file++) {
        const tally *lacking = &l->lacking[file];
        if (!m->files[file].present && access(m->files[file].path, F_OK) == 0)
            notice("%s is not loaded, since it is not among the manifest's files",
                   m->files[file].path);
        if (lacking->count > 0)
            notice("the dump has no %s for %s, such as '%s': that array starts afresh, though "
                   "the steps count on",
                   strrchr(m->files[file].path, '/') + 1,
                   spell_count(lacking->count, "trained key").text, lacking->first);
    }
    if (l->files[DUMP_WORKERS] && !m->checkpoint)
        notice("the workers' own state is left out, since the manifest names no checkpoint");
}

/* Only the library can judge names and options, so it is given them in a job of this process alone,
 * without the values. A slip in an edited manifest must not cost the job that the dump replaces. */
static gkv_status rehearse(loader *l, fault *err)
{
    const manifest *m = &l->manifest;
    gkv *kv;
    TRY(library(gkv_open(&kv, "mode=allreduce role=worker rank=0 size=1 on_loss=fail "
                              "deterministic=false job='' data_dir='' checkpoint='' trace='' "
                              "log=off"),
                err));
    gkv_status status = GKV_OK;
    for (const dumped_key *key = m->keys; status == GKV_OK && key < m->keys + m->key_count; key++) {
        uint32_t arrays = 0;
        status = rehearse_key(kv, key, find(l, GKV_ARRAY_VALUE, key), &arrays, err);
        if (status == GKV_OK)
            status = find_gaps(l, key, arrays, err);
    }
    gkv_close(kv);
    if (status == GKV_OK)
        return GKV_OK;
    err->status = GKV_E_DATA; /* and not wrong usage */
    return fault_prefix(err, "%s", m->path);
}

static gkv_status open_dump(loader *l, fault *err)
{
    manifest *m = &l->manifest;
    TRY(manifest_read(l->call, m, err));
    for (int file = 0; file < DUMP_FILE_COUNT; file++) {
        if (!m->files[file].present)
            continue;
        TRY(operand_open(l->call, m->files[file].path, &l->files[file], err));
        tensor_list all = operand_select(l->call, l->files[file], NULL);
        if (all.file->format != &format_safetensors)
            return fault_set(err, GKV_E_DATA, "%s is not a safetensors file", all.file->path);
        if (file != DUMP_IDS) /* whose bits are taken as they are */
            TRY(tensor_list_load(&all, err));
        for (size_t i = 0; i < all.count; i++)
            l->bytes += all.at[i]->stored_bytes;
    }
    for (size_t i = 0; i < m->key_count; i++)
        TRY(check_key(l, &m->keys[i], err));
    TRY(rehearse(l, err));
    tell_gaps(l);
    return GKV_OK;
}

/* A connection's defaults would turn on what the dump's keys have off. */
static gkv_status shun_key_options(const invocation *call, fault *err)
{
    const gkv_option_info *o;
    for (size_t i = 0; (o = gkv_option(i)); i++) {
        if (!o->of_key)
            continue;
        if (invocation_option(call, o->name))
            return fault_set(err, GKV_E_INVALID,
                             "-o %s: keys take their options from the dump's manifest", o->name);
        unsetenv(options_variable(o->name).text);
    }
    return GKV_OK;
}

/* ---- Filling the job ---- */

static gkv_status set_dense(loader *l, gkv_array array, fault *err)
{
    const manifest *m = &l->manifest;
    transfer batch = transfer_start(m->key_count, l->files[array]);
    for (const dumped_key *key = m->keys; key < m->keys + m->key_count; key++) {
        const tensor *t = find(l, (int)array, key);
        if (!t || key->is_table)
            continue;
        char *options = NULL;
        if (array == GKV_ARRAY_VALUE)
            options = must_print("%s shape=%s", key->options, spell_shape(&t->shape).text);
        transfer_add(&batch,
                     (gkv_op){GKV_SET, .key = key->name, .options = options, .array = array,
                              .in = gkv_tensor_of(t->dtype, NULL, t->len)},
                     t);
        free(options);
    }
    return transfer_finish(&batch, l->kv, &l->bar, NULL, err);
}

static gkv_status configure(const loader *l, const dumped_key *key, fault *err)
{
    return *key->configured ? library(gkv_configure(l->kv, key->name, key->configured), err)
                            : GKV_OK;
}

static gkv_status set_table(loader *l, const dumped_key *key, fault *err)
{
    const tensor *ids = find(l, DUMP_IDS, key);
    TRY(library(gkv_init_table(l->kv, key->name, key->options), err));
    TRY(configure(l, key, err)); /* before the rows, which max_rows may have to make room for */
    for (int array = 0; array < DUMP_ARRAY_COUNT; array++)
        if (find(l, array, key))
            TRY(rows_move(l->kv, GKV_SET_ROWS, (gkv_array)array, ids, find(l, array, key), &l->bar,
                          err));
    progress_add(&l->bar, ids->stored_bytes);
    const gkv_key_info *stored;
    TRY(observer_describe_key(l->call, l->kv, key->name, false, &stored, err));
    if (stored->shape[0] < ids->len) {
        progress_end(&l->bar);
        notice("table '%s' is %s short of the dump: each lane has an even share of max_rows",
               key->name, spell_count(ids->len - stored->shape[0], "row").text);
    }
    return GKV_OK;
}

static gkv_status set_keys(loader *l, fault *err)
{
    const manifest *m = &l->manifest;
    for (int array = 0; array < DUMP_ARRAY_COUNT; array++)
        TRY(set_dense(l, (gkv_array)array, err));
    for (const dumped_key *key = m->keys; key < m->keys + m->key_count; key++) {
        TRY(key->is_table ? set_table(l, key, err) : configure(l, key, err));
        TRY(library(gkv_set_counts(l->kv, key->name, key->version, key->steps), err));
    }
    return GKV_OK;
}

/* Workers get their own state from gkv_restore(), so what was a checkpoint must become one again.
 */
static gkv_status take_checkpoint(loader *l, fault *err)
{
    gkv_list *none;
    gkv_status status = library(gkv_checkpoints(l->kv, false, &none), err);
    gkv_list_free(none);
    if (status == GKV_E_UNSUPPORTED && l->files[DUMP_WORKERS])
        notice("the workers' own state is left out, since it takes a checkpoint: %s", err->message);
    if (status != GKV_OK)
        return status == GKV_E_UNSUPPORTED ? GKV_OK : status;
    if (l->files[DUMP_WORKERS]) {
        tensor_list all = operand_select(l->call, l->files[DUMP_WORKERS], WORKERS_GLOB);
        const char **names = invocation_own(l->call, NEW(const char *, all.count), free);
        for (size_t i = 0; i < all.count; i++)
            names[i] = all.at[i]->name;
        TRY(transfer_set(l->kv, &all, names, err));
    }
    return library(gkv_checkpoint(l->kv, NULL, 0, 0, NULL), err);
}

/* To connect with these options is to make the job's map, which must not outlast a bad dump. */
static bool asks_for_map(const invocation *call)
{
    return invocation_option(call, "replicas") || invocation_option(call, "slots");
}

/* A load replaces neither a job's publications nor its map, so one that fails must not drop them.
 */
static bool may_drop(loader *l)
{
    publication_list publications;
    return (!l->has_map || asks_for_map(l->call)) &&
           observer_list_publications(l->call, l->kv, NULL, &publications, &(fault){0}) == GKV_OK &&
           publications.count == 0;
}

static gkv_status fill_job(loader *l, fault *err)
{
    TRY(library(gkv_begin_replace(l->kv), err));
    l->bar = progress_start("loading", l->bytes);
    gkv_status status = set_keys(l, err);
    progress_end(&l->bar);
    if (status == GKV_OK && l->manifest.checkpoint)
        status = take_checkpoint(l, err);
    if (status == GKV_OK)
        return library(gkv_end_replace(l->kv), err);
    status = may_drop(l) ? gkv_drop(l->kv) : GKV_E_EXISTS;
    if (status != GKV_OK && status != GKV_E_NOT_FOUND)
        notice("job '%s' is left incomplete: drop it, or load it again with --force",
               l->manifest.job);
    return fault_prefix(err, "cannot load %s", l->manifest.folder);
}

static gkv_status check_files_for_map(loader *l, fault *err)
{
    gkv_status status = manifest_check_files(&l->manifest, l->bytes, err);
    if (status != GKV_OK && asks_for_map(l->call))
        gkv_drop(l->kv);
    return status;
}

/* Asks before the long check of the files, and drops nothing until that has passed. */
static gkv_status clear_the_way(loader *l, fault *err)
{
    const settings *s = l->call->settings;
    const manifest *m = &l->manifest;
    const gkv_job_info *job;
    TRY(observe_checkpoint(l->call, m->job, "", &l->kv, err));
    gkv_status status = observer_describe_job(l->call, l->kv, &job, err);
    if (status == GKV_E_NOT_FOUND)
        return manifest_check_files(m, l->bytes, err);
    TRY(status);
    l->has_map = job->has_map;
    if (job_is(job, "empty"))
        return check_files_for_map(l, err);
    TRY(job_check_idle(job, err));
    observer_note_wrong_servers(l->kv);
    TRY(confirm(s->force, err, "replace job '%s', its %s and its checkpoints", m->job,
                spell_count(job->keys, "key").text));
    return manifest_check_files(m, l->bytes, err);
}

static gkv_status run(invocation *call, fault *err)
{
    loader l = {call, .manifest = manifest_start(call, call->operands[0])};
    TRY(shun_key_options(call, err));
    TRY(open_dump(&l, err));
    if (observer_named_job(call))
        l.manifest.job = observer_named_job(call);
    TRY(clear_the_way(&l, err));
    TRY(fill_job(&l, err));
    manifest_report(call, &l.manifest, "loaded", "from", l.bytes);
    return GKV_OK;
}

const command command_load = {
    .name = "load",
    .operands = "DIR",
    .summary = "make a job from a dump",
    .help = "Checks every file first. The servers may differ in number from those that were\n"
            "dumped, and the job keeps its name unless --job gives another. A job that exists\n"
            "is replaced, checkpoints included. The dump of a checkpoint becomes the new job's\n"
            "first checkpoint, so that workers restore their own state too.\n"
            "\n"
            "  gradkv load --servers ps1,ps2,ps3 backup\n"
            "  gradkv load --servers ps1,ps2,ps3 -o replicas=2 backup",
    .min_operands = 1,
    .max_operands = 1,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

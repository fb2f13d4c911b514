#include "client/cli/arguments/operand.h"
#include "client/cli/formats/model.h"
#include "client/cli/jobs/contents.h"
#include "client/cli/jobs/publication_report.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/table.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"
#include "client/cli/support/shape.h"

#include <dirent.h>
#include <inttypes.h>
#include <string.h>

enum { BY_NAME, BY_SIZE, BY_VERSION };

typedef struct settings {
    int sort;
    bool reverse, long_form, bytes;
} settings;

static const char *order_name(int index)
{
    static const char *const names[] = {"name", "size", "version"};
    return NAME_AT(names, index);
}

static const flag flags[] = {
    {'s',
     "ORDER",
     {"sort", OPTION_CHOICE, offsetof(settings, sort), "name",
      "name, or size or version with the largest first", .choice = order_name}},
    {'r', NULL, {"reverse", OPTION_BOOL, offsetof(settings, reverse), NULL, "reverse the order"}},
    {'l',
     NULL,
     {"long", OPTION_BOOL, offsetof(settings, long_form), NULL, "also show each key's options"}},
    {'b', NULL, {"bytes", OPTION_BOOL, offsetof(settings, bytes), NULL, "show sizes in bytes"}},
};

/* A key, or a tensor in a file. */
typedef struct row {
    char *file; /* NULL for a key */
    char *name;
    char dtype[sizeof(((tensor *)0)->type_name)];
    shape shape;
    uint64_t bytes, version;
    const char *options;
    bool is_table;
} row;

typedef struct listing {
    invocation *call;
    const char *glob;
    row *rows;
    size_t count, capacity;
    bool of_files, shows_file;
    publication_list publications;
} listing;

static void add_row(listing *l, row r, const char *file, const char *name, const char *dtype)
{
    if (l->count == l->capacity) {
        l->capacity = 2 * l->capacity + 16;
        l->rows = must(reallocarray(l->rows, l->capacity, sizeof r));
    }
    r.file = file ? must(strdup(file)) : NULL;
    r.name = must(strdup(name));
    text_copy(r.dtype, sizeof r.dtype, dtype);
    l->rows[l->count++] = r;
}

/* As in ls(1), one bad file does not hide the others. */
static void complain(listing *l, const fault *err)
{
    notice("%s", err->message);
    l->call->exit_status = EXIT_FAILURE;
}

static gkv_status list_job(listing *l, fault *err)
{
    gkv *kv;
    key_list keys;
    TRY(observe_job(l->call, &kv, err));
    if (!observer_named_checkpoint(l->call))
        TRY(observer_list_publications(l->call, kv, l->glob, &l->publications, err));
    if (observer_list_keys(l->call, kv, l->glob, &keys, err) != GKV_OK) {
        if (l->publications.count == 0)
            return err->status;
        /* They stand outside runs, and so outlast what befalls the keys. */
        complain(l, err);
        return GKV_OK;
    }
    for (size_t i = 0; i < keys.count; i++) {
        const gkv_key_info *key = keys.at[i];
        row r = {.shape = shape_of_key(key),
                 .bytes = key->bytes,
                 .version = key->version,
                 .options = key->options,
                 .is_table = key->is_table};
        add_row(l, r, NULL, key->name, gkv_dtype_name(key->dtype));
    }
    return GKV_OK;
}

static void list_file(listing *l, const char *path)
{
    fault err;
    tensor_file *file;
    if (tensor_file_open(&file, path, &err) != GKV_OK) {
        complain(l, &err);
        return;
    }
    tensor_list tensors = operand_select(l->call, file, l->glob);
    for (size_t i = 0; i < tensors.count; i++) {
        const tensor *t = tensors.at[i];
        add_row(l, (row){.shape = t->stored_shape, .bytes = t->stored_bytes}, path, t->name,
                t->type_name);
        if (t->pickled && tensor_check_type(file, t, &err) != GKV_OK)
            complain(l, &err);
    }
    tensor_file_free(file);
}

static int is_tensor_file(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && tensor_file_has_extension(entry->d_name);
}

static void list_folder(listing *l, const char *folder)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, is_tensor_file, alphasort);
    if (count < 0) {
        fault err;
        fault_format_errno(&err, "%s: cannot list", folder);
        complain(l, &err);
        return;
    }
    for (int i = 0; i < count; i++) {
        char *path = path_in(folder, entries[i]->d_name);
        list_file(l, path);
        free(path);
        free(entries[i]);
    }
    free(entries);
    if (count == 0 && model_is_folder(folder))
        list_file(l, folder); /* which says what to do about pickles */
}

static bool is_path(const invocation *call, const char *word)
{
    return operand_is_file(call, word) || (!invocation_option(call, "job") && path_is_folder(word));
}

static gkv_status gather(listing *l, fault *err)
{
    char **words = l->call->operands;
    size_t paths = 0;
    while (words[paths] && is_path(l->call, words[paths]))
        paths++;
    l->glob = words[paths];
    if (l->glob && words[paths + 1])
        return fault_set(
            err, GKV_E_INVALID,
            "unexpected '%s': put a pattern in quotes, so that the shell leaves it alone",
            words[paths + 1]);
    if (paths == 0)
        return list_job(l, err);

    l->of_files = true;
    l->shows_file = paths > 1 || path_is_folder(words[0]);
    for (size_t i = 0; i < paths; i++)
        (path_is_folder(words[i]) ? list_folder : list_file)(l, words[i]);
    return GKV_OK;
}

static int larger_first(uint64_t a, uint64_t b)
{
    return (a < b) - (a > b);
}

/* strverscmp() puts "layer2" before "layer10". */
static int compare(const void *left, const void *right, void *arg)
{
    const settings *s = arg;
    const row *a = s->reverse ? right : left, *b = s->reverse ? left : right;
    int order = 0;
    if (s->sort != BY_NAME)
        order = s->sort == BY_SIZE ? larger_first(a->bytes, b->bytes)
                                   : larger_first(a->version, b->version);
    if (order == 0 && a->file)
        order = strverscmp(a->file, b->file);
    return order ? order : strverscmp(a->name, b->name);
}

static void print_json(const listing *l)
{
    json_t *list = must(json_array());
    for (size_t i = 0; i < l->count; i++) {
        const row *r = &l->rows[i];
        json_t *entry =
            json_of_tensor(r->name, r->dtype, &r->shape, r->bytes, r->file ? NULL : &r->version);
        if (r->file) {
            json_object_set_new(entry, "file", json_of_text(r->file));
        } else {
            json_object_set_new(entry, "options", json_of_text(r->options));
            json_object_set_new(entry, "table", json_boolean(r->is_table));
        }
        json_array_append_new(list, entry);
    }
    for (size_t i = 0; i < l->publications.count; i++) {
        json_t *entry = publication_to_json(l->publications.at[i]);
        json_object_update_new(entry,
                               must(json_pack("{s:n, s:n, s:s, s:b, s:b}", "dtype", "shape",
                                              "options", "", "table", false, "publication", true)));
        json_array_append_new(list, entry);
    }
    json_print(list);
}

static void print_table(const listing *l, const settings *s)
{
    const char *headings[] = {"FILE",
                              "NAME",
                              "DTYPE",
                              "SHAPE",
                              ">SIZE",
                              l->of_files ? NULL : ">VERSION",
                              s->long_form ? "OPTIONS" : NULL,
                              NULL};
    table t = table_start(headings + !l->shows_file);
    uint64_t total = 0;
    for (size_t i = 0; i < l->count; i++) {
        const row *r = &l->rows[i];
        if (l->shows_file)
            table_add(&t, "%s", r->file);
        table_add(&t, "%s", r->name);
        table_add(&t, "%s", r->dtype);
        table_add(&t, "%s%s", spell_shape(&r->shape).text, r->is_table ? " table" : "");
        if (s->bytes)
            table_add(&t, "%" PRIu64, r->bytes);
        else
            table_add(&t, "%s", text_size(r->bytes).text);
        if (!l->of_files)
            table_add(&t, "%" PRIu64, r->version);
        if (!l->of_files && s->long_form)
            table_add(&t, "%s", r->options);
        total += r->bytes;
    }
    table_finish(&t, stdout, 0);
    if (l->count > 1)
        printf("%s, %s\n", spell_count(l->count, l->of_files ? "tensor" : "key").text,
               text_size(total).text);
    if (l->count > 0 && l->publications.count > 0)
        putchar('\n');
    publications_print_table(&l->publications, s->bytes);
}

static gkv_status run(invocation *call, fault *err)
{
    listing l = {.call = call};
    gkv_status status = gather(&l, err);
    if (l.count > 0)
        qsort_r(l.rows, l.count, sizeof *l.rows, compare, call->settings);

    if (status == GKV_OK && call->json)
        print_json(&l);
    else if (l.count > 0 || l.publications.count > 0)
        print_table(&l, call->settings);
    else if (status == GKV_OK && call->exit_status == 0)
        notice("no %s%s", l.of_files ? "tensors" : "keys", l.glob ? " match" : "");

    for (size_t i = 0; i < l.count; i++) {
        free(l.rows[i].file);
        free(l.rows[i].name);
    }
    free(l.rows);
    return status;
}

const command command_ls = {
    .name = "ls",
    .operands = "[PATH...] [GLOB]",
    .summary = "list a job's keys and publications, or the tensors of files",
    .help = "A PATH is a .npy, .npz or safetensors file, or a folder of them, and needs no\n"
            "server. Only its headers are read.\n"
            "\n"
            "  gradkv ls --job demo --sort size 'fc*'\n"
            "  gradkv ls model.safetensors '*.bias'",
    .max_operands = SIZE_MAX,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/must.h"
#include "client/cli/support/shape.h"
#include "client/cli/transfer/row_set.h"
#include "client/cli/transfer/transfer.h"
#include "client/cli/values/values.h"

#include <inttypes.h>
#include <string.h>

#define MOST_UNABRIDGED 1000
#define FEW_ROWS 6

typedef struct settings {
    bool all, allow_torn;
} settings;

static const flag flags[] = {
    {'a',
     NULL,
     {"all", OPTION_BOOL, offsetof(settings, all), NULL,
      "print every value and digit, even on a terminal"}},
    {0, NULL, {"allow_torn", OPTION_BOOL, offsetof(settings, allow_torn), NULL, HELP_ALLOW_TORN}},
};

static values_style choose_style(const invocation *call, uint64_t len)
{
    if (call->json)
        return VALUES_JSON;
    if (((const settings *)call->settings)->all || !terminal_is_capable(stdout))
        return VALUES_PLAIN;
    return len > MOST_UNABRIDGED ? VALUES_ABRIDGED : VALUES_ALIGNED;
}

/* Leaves the object open: the values are streamed into it, as there may be too many to hold. */
static void print_json_head(const tensor *t, const slice *s, const uint64_t *version)
{
    shape dims = slice_shape(s);
    json_t *head = json_of_tensor(t->name, gkv_dtype_name(t->dtype), &dims,
                                  slice_len(s) * gkv_dtype_size(t->dtype), version);
    putchar('{');
    json_dumpf(head, stdout, JSON_EMBED | JSON_ENSURE_ASCII);
    json_decref(head);
}

static gkv_status print(const invocation *call, const tensor_file *file, const tensor *t,
                        const slice *s, const uint64_t *version, fault *err)
{
    if (call->json) {
        print_json_head(t, s, version);
        fputs(", \"values\": ", stdout);
    }
    TRY(values_print(file, t, s, choose_style(call, slice_len(s)), err));
    puts(call->json ? "}" : "");
    return GKV_OK;
}

static gkv_status print_rows_json(const tensor_file *file, const row_set *rows, const slice *all,
                                  fault *err)
{
    print_json_head(file->tensors, all, &rows->version);
    fputs(", \"ids\": [", stdout);
    for (size_t i = 0; i < rows->count; i++)
        printf("%s%" PRIu64, i ? ", " : "", rows->ids[i]);
    fputs("], \"values\": ", stdout);
    TRY(values_print(file, file->tensors, all, VALUES_JSON, err));
    puts("}");
    return GKV_OK;
}

static gkv_status print_rows(const tensor_file *file, const row_set *rows, values_style style,
                             fault *err)
{
    slice all;
    TRY(slice_parse(&all, NULL, &file->tensors->shape, err));
    if (style == VALUES_JSON)
        return print_rows_json(file, rows, &all, err);
    for (size_t i = 0; i < rows->count; i++) {
        slice one = {.base = axis_offset(&all.axes[0], i), .ndim = 1, .axes = {all.axes[1]}};
        printf("%" PRIu64 ":%c", rows->ids[i], style == VALUES_PLAIN ? ' ' : '\n');
        TRY(values_print(file, file->tensors, &one, style, err));
        putchar('\n');
    }
    return GKV_OK;
}

static gkv_status make_room(invocation *call, tensor t, uint64_t wanted_len, tensor_file **file,
                            fault *err)
{
    tensor *only = NEW(tensor, 1);
    *only = t;
    return transfer_make_room(call, only, 1, wanted_len * gkv_dtype_size(t.dtype), file, err);
}

/* With no ids it prints the stored rows, or where those are abridged, a few of them. */
static gkv_status get_rows(invocation *call, gkv *kv, const gkv_key_info *table, const char *ids,
                           fault *err)
{
    bool allow_torn = ((const settings *)call->settings)->allow_torn;
    bool few = choose_style(call, table->len) == VALUES_ABRIDGED;
    row_set rows;
    TRY(ids ? row_set_parse(call, table, ids, &rows, err)
            : row_set_scan(call, kv, table, few ? FEW_ROWS : SIZE_MAX, &rows, err));
    tensor_file *file;
    tensor t = row_set_tensor(&rows, table->name);
    TRY(make_room(call, t, t.len, &file, err));
    TRY(row_set_read(&rows, kv, file->tensors->data, allow_torn, file->path, err));
    if (!ids && !few && !allow_torn)
        TRY(row_set_check_whole(&rows, kv, err));

    TRY(print_rows(file, &rows, choose_style(call, ids ? t.len : table->len), err));
    if (!ids && few && table->shape[0] > rows.count)
        printf("... and %s\n", spell_count(table->shape[0] - rows.count, "more row").text);
    return GKV_OK;
}

/* Of an abridged slice, only the two ends of the outermost dimension are needed. */
static size_t choose_spans(const invocation *call, const slice *s, span spans[2])
{
    if (choose_style(call, slice_len(s)) != VALUES_ABRIDGED ||
        s->axes[0].count <= 2 * VALUES_EDGE + 1) {
        slice_extent(s, &spans[0].first, &spans[0].len);
        return 1;
    }
    slice end = *s;
    end.axes[0].count = VALUES_EDGE;
    slice_extent(&end, &spans[0].first, &spans[0].len);
    end.axes[0].start += (int64_t)(s->axes[0].count - VALUES_EDGE) * s->axes[0].step;
    slice_extent(&end, &spans[1].first, &spans[1].len);
    return 2;
}

/* Takes "w[0:2]" as a key and a slice, unless that is a key's whole name. */
static gkv_status find_key(invocation *call, gkv *kv, const gkv_key_info **key,
                           const char **slice_text, fault *err)
{
    const char *word = call->operands[0], *bracket = strrchr(word, '[');
    *slice_text = call->operands[1];
    gkv_status status = observer_describe_key(call, kv, word, false, key, err);
    if (status != GKV_E_NOT_FOUND || *slice_text || !bracket || bracket == word)
        return status;
    *slice_text = bracket;
    const char *name = invocation_own(call, must(strndup(word, (size_t)(bracket - word))), free);
    return observer_describe_key(call, kv, name, false, key, err);
}

static gkv_status get_key(invocation *call, fault *err)
{
    if (call->operand_count > 2)
        return fault_set(err, GKV_E_INVALID, "unexpected '%s'", call->operands[2]);
    gkv *kv;
    const gkv_key_info *key;
    const char *slice_text;
    TRY(observe_job(call, &kv, err));
    TRY(find_key(call, kv, &key, &slice_text, err));
    if (key->is_table)
        return get_rows(call, kv, key, slice_text, err);
    shape dims = shape_of_key(key);
    slice s;
    TRY(slice_parse(&s, slice_text, &dims, err));

    span spans[2] = {0};
    size_t count = choose_spans(call, &s, spans);
    tensor_file *file;
    tensor whole = tensor_of(key->name, element_from_dtype(key->dtype), &dims);
    TRY(make_room(call, whole, spans[0].len + spans[1].len, &file, err));
    spans[0].tensor = spans[1].tensor = file->tensors;
    TRY(transfer_pull(kv, spans, count, ((const settings *)call->settings)->allow_torn, file->path,
                      err));
    return print(call, file, file->tensors, &s, &spans[0].version, err);
}

static gkv_status get_tensor(invocation *call, fault *err)
{
    tensor_file *file;
    TRY(operand_open(call, call->operands[0], &file, err));
    char **rest = call->operands + 1;
    bool named = *rest && (rest[1] || file->count != 1 || tensor_file_find(file, *rest));
    tensor *t;
    slice s;
    TRY(operand_pick(file, named ? *rest : NULL, &t, err));
    TRY(slice_parse(&s, rest[named], &t->shape, err));
    TRY(tensor_list_load(&(tensor_list){file, &t, 1}, err));
    return print(call, file, t, &s, NULL, err);
}

static gkv_status run(invocation *call, fault *err)
{
    return (operand_is_file(call, call->operands[0]) ? get_tensor : get_key)(call, err);
}

const command command_get = {
    .name = "get",
    .operands = "[FILE] KEY [SLICE | IDS]",
    .summary = "print a key's or tensor's values",
    .help = "A SLICE is written as in NumPy. A file of one tensor needs no KEY. On a terminal\n"
            "values are rounded, and more than 1000 are abridged; elsewhere all are exact.\n"
            "A table takes IDS separated by commas, and with none gives its stored rows.\n"
            "\n"
            "  gradkv get fc1.weight 0:2,-5:\n"
            "  gradkv get 'fc1.weight[..., ::2]'\n"
            "  gradkv get users 7,42\n"
            "  gradkv get model.npz fc1.bias 7",
    .min_operands = 1,
    .max_operands = 3,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

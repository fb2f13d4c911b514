#include "client/cli/arguments/operand.h"
#include "client/cli/jobs/contents.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/must.h"
#include "client/cli/support/shape.h"
#include "client/cli/values/statistics.h"

#include <inttypes.h>
#include <string.h>

typedef struct settings {
    bool brief;
} settings;

static const flag flags[] = {
    {'b', NULL, {"brief", OPTION_BOOL, offsetof(settings, brief), NULL, "do not read the values"}},
};

/* What one lane holds of a key. */
typedef struct share {
    const char *server;
    uint32_t lane;
    uint64_t len;
} share;

static int by_lane(const void *left, const void *right)
{
    const share *a = left, *b = right;
    int order = strverscmp(a->server, b->server);
    return order ? order : (a->lane > b->lane) - (a->lane < b->lane);
}

static share *sum_by_lane(const gkv_key_info *key, size_t *count)
{
    share *shares = NEW(share, key->part_count);
    for (size_t i = 0; i < key->part_count; i++)
        shares[i] = (share){key->parts[i].server, key->parts[i].lane, key->parts[i].len};
    qsort(shares, key->part_count, sizeof *shares, by_lane);
    *count = 0;
    for (size_t i = 0; i < key->part_count; i++) {
        if (*count > 0 && by_lane(&shares[*count - 1], &shares[i]) == 0)
            shares[*count - 1].len += shares[i].len;
        else
            shares[(*count)++] = shares[i];
    }
    return shares;
}

static void print_head(const char *name, const char *dtype, const shape *dims, uint64_t bytes)
{
    say(stdout, TONE_HEADING, "%s", name);
    say(stdout, TONE_PLAIN, FIELD "%s", "dtype", dtype);
    say(stdout, TONE_PLAIN, FIELD "%s", "shape", spell_shape(dims).text);
    say(stdout, TONE_PLAIN, FIELD "%s", "size", text_size(bytes).text);
}

static void print_key(const gkv_key_info *key, const share *shares, size_t share_count)
{
    shape dims = shape_of_key(key);
    print_head(key->name, gkv_dtype_name(key->dtype), &dims, key->bytes);
    if (key->is_table)
        say(stdout, TONE_PLAIN, FIELD "%s stored", "table", spell_count(key->shape[0], "row").text);
    say(stdout, TONE_PLAIN, FIELD "%" PRIu64, "version", key->version);
    say(stdout, TONE_PLAIN, FIELD "%s", "options", *key->options ? key->options : "none");
    for (size_t i = 0; i < share_count; i++)
        say(stdout, TONE_PLAIN, FIELD "%s lane %u: %s", i ? "" : "placement", shares[i].server,
            shares[i].lane, text_size(shares[i].len * gkv_dtype_size(key->dtype)).text);
    if (key->summary)
        statistics_print(key->summary, key->len);
}

static json_t *key_to_json(const gkv_key_info *key, const share *shares, size_t share_count)
{
    shape dims = shape_of_key(key);
    json_t *out =
        json_of_tensor(key->name, gkv_dtype_name(key->dtype), &dims, key->bytes, &key->version);
    json_t *placement = must(json_array());
    for (const share *s = shares; s < shares + share_count; s++)
        json_array_append_new(placement,
                              must(json_pack("{s:o, s:o, s:o}", "server", json_of_text(s->server),
                                             "lane", json_of_count(s->lane), "bytes",
                                             json_of_count(s->len * gkv_dtype_size(key->dtype)))));
    json_object_set_new(out, "options", json_of_text(key->options));
    json_object_set_new(out, "table", json_boolean(key->is_table));
    json_object_set_new(out, "placement", placement);
    if (key->summary)
        statistics_add_json(out, key->summary);
    return out;
}

static gkv_status stat_key(invocation *call, bool brief, fault *err)
{
    if (call->operand_count > 1)
        return fault_set(err, GKV_E_INVALID, "unexpected '%s'", call->operands[1]);
    gkv *kv;
    const gkv_key_info *key;
    TRY(observe_job(call, &kv, err));
    TRY(observer_describe_key(call, kv, call->operands[0], !brief, &key, err));
    size_t count;
    share *shares = sum_by_lane(key, &count);
    if (call->json)
        json_print(key_to_json(key, shares, count));
    else
        print_key(key, shares, count);
    free(shares);
    return GKV_OK;
}

/* Prints a tensor, or with a `list` appends it to that. */
static gkv_status stat_tensor(const tensor_file *file, const tensor *t, bool brief, json_t *list,
                              fault *err)
{
    gkv_summary values;
    bool has_values = !brief && t->type;
    if (has_values)
        TRY(statistics_compute(file, t, &values, err));
    if (list) {
        json_t *entry =
            json_of_tensor(t->name, t->type_name, &t->stored_shape, t->stored_bytes, NULL);
        json_object_set_new(entry, "file", json_of_text(file->path));
        if (has_values)
            statistics_add_json(entry, &values);
        json_array_append_new(list, entry);
        return GKV_OK;
    }
    print_head(t->name, t->type_name, &t->stored_shape, t->stored_bytes);
    if (t->fortran_order || t->big_endian)
        say(stdout, TONE_PLAIN, FIELD "%s order, %s-endian", "layout",
            t->fortran_order ? "Fortran" : "C", t->big_endian ? "big" : "little");
    if (has_values)
        statistics_print(&values, t->len);
    return GKV_OK;
}

/* Text and the like are described and not read, but a pickle is refused. */
static gkv_status load_numbers(invocation *call, tensor_file *file, const char *glob, fault *err)
{
    tensor_list all = operand_select(call, file, glob), wanted = {file, all.at};
    for (size_t i = 0; i < all.count; i++)
        if (all.at[i]->type || all.at[i]->pickled)
            wanted.at[wanted.count++] = all.at[i];
    return tensor_list_load(&wanted, err);
}

static gkv_status stat_file(invocation *call, bool brief, fault *err)
{
    const char *glob = call->operands[1];
    tensor_file *file;
    TRY(operand_open(call, call->operands[0], &file, err));
    tensor_list tensors = operand_select(call, file, glob);
    if (glob && tensors.count == 0)
        return fault_set(err, GKV_E_NOT_FOUND, "no tensor of %s matches '%s'", file->path, glob);
    if (!brief)
        TRY(load_numbers(call, file, glob, err));

    json_t *list = call->json ? invocation_own_json(call, must(json_array())) : NULL;
    for (size_t i = 0; i < tensors.count; i++) {
        fputs(i && !list ? "\n" : "", stdout);
        TRY(stat_tensor(file, tensors.at[i], brief, list, err));
    }
    if (list)
        json_print(json_incref(list));
    return GKV_OK;
}

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    return (operand_is_file(call, call->operands[0]) ? stat_file : stat_key)(call, s->brief, err);
}

const command command_stat = {
    .name = "stat",
    .operands = "KEY | FILE [GLOB]",
    .summary = "describe a key or tensor, and its values",
    .help = "The servers work out the statistics, so no values cross the network. On a busy\n"
            "key they may span rounds. min, max, mean, norm (Euclidean) and the histogram\n"
            "cover the finite elements.",
    .min_operands = 1,
    .max_operands = 2,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

#include "client/cli/formats/model.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/table.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"
#include "client/cli/support/shape.h"
#include "client/cli/transfer/snapshot.h"
#include "client/cli/transfer/transfer.h"
#include "client/cli/values/compare.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct settings {
    tolerance tolerance;
    char *servers_b;
    bool allow_torn;
} settings;

static const flag flags[] = {
    {0,
     "X",
     {"atol", OPTION_REAL, offsetof(settings, tolerance.absolute), NULL, "absolute tolerance", 0,
      INFINITY}},
    {0,
     "X",
     {"rtol", OPTION_REAL, offsetof(settings, tolerance.relative), NULL,
      "tolerance relative to B's element", 0, INFINITY}},
    {0,
     "LIST",
     {"servers_b", OPTION_TEXT, offsetof(settings, servers_b), NULL,
      "the servers of job B, if they are not A's"}},
    {0, NULL, {"allow_torn", OPTION_BOOL, offsetof(settings, allow_torn), NULL, HELP_ALLOW_TORN}},
};

typedef enum verdict { SAME, VALUES, DTYPE, SHAPE, ONLY_A, ONLY_B } verdict;

typedef struct pair {
    const char *name;
    const tensor *a, *b; /* one may be NULL */
    verdict verdict;
    difference difference; /* unless the shapes differ */
} pair;

/* A job is often exported to a folder of its own name, and then compared with what is in there. */
static bool means_file(const invocation *call, const char *word, const char *servers)
{
    if (strchr(word, '/') || !model_is_folder(word))
        return operand_is_file(call, word);
    return !observer_finds_job(call, word, servers);
}

/* A job is copied to scratch space, as one cut, and then read as a file is. */
static gkv_status open_side(invocation *call, const char *word, const char *servers,
                            tensor_list *side, fault *err)
{
    const settings *s = call->settings;
    const char *glob = call->operands[2];
    tensor_file *file;
    if (means_file(call, word, servers)) {
        TRY(operand_open(call, word, &file, err));
    } else {
        gkv *kv;
        snapshot cut;
        TRY(observe_named_job(call, word, servers, &kv, err));
        TRY(snapshot_plan(call, kv, glob, NULL, &cut, err));
        TRY(transfer_make_room(call, cut.tensors, cut.count, cut.bytes, &file, err));
        TRY(snapshot_fill(&cut, s->allow_torn, file->path, err));
    }
    *side = operand_select(call, file, glob);
    return tensor_list_load(side, err);
}

static bool is_npy(const tensor_list *side)
{
    return path_ends_with(side->file->path, ".npy");
}

/* The array of a .npy file has no name of its own, so two such files always match. */
static size_t match(const tensor_list *a, const tensor_list *b, pair *pairs)
{
    size_t count = 0;
    for (size_t i = 0, j = 0; i < a->count || j < b->count; count++) {
        int order = (i == a->count) - (j == b->count);
        if (order == 0 && !(is_npy(a) && is_npy(b)))
            order = strcmp(a->at[i]->name, b->at[j]->name);
        pairs[count].name = order <= 0 ? a->at[i]->name : b->at[j]->name;
        pairs[count].a = order <= 0 ? a->at[i++] : NULL;
        pairs[count].b = order >= 0 ? b->at[j++] : NULL;
    }
    return count;
}

static gkv_status judge(pair *p, const tensor_file *a, const tensor_file *b, tolerance allowed,
                        progress *bar, fault *err)
{
    if (!p->a || !p->b) {
        p->verdict = p->a ? ONLY_A : ONLY_B;
    } else if (!shape_equal(&p->a->shape, &p->b->shape)) {
        p->verdict = SHAPE;
    } else {
        TRY(compare(a, p->a, b, p->b, allowed, bar, &p->difference, err));
        p->verdict = p->a->dtype != p->b->dtype ? DTYPE : p->difference.count ? VALUES : SAME;
    }
    return GKV_OK;
}

static json_t *side_to_json(const tensor *t)
{
    if (!t)
        return json_null();
    return must(json_pack("{s:s, s:o}", "dtype", gkv_dtype_name(t->dtype), "shape",
                          json_of_shape(&t->shape)));
}

static void print_json(const pair *pairs, size_t count)
{
    static const char *const verdicts[] = {"same", "values", "dtype", "shape", "only_a", "only_b"};
    json_t *list = must(json_array());
    for (const pair *p = pairs; p < pairs + count; p++) {
        json_t *entry =
            must(json_pack("{s:o, s:s, s:o, s:o}", "name", json_of_text(p->name), "status",
                           verdicts[p->verdict], "a", side_to_json(p->a), "b", side_to_json(p->b)));
        if (p->verdict < SHAPE) {
            json_object_set_new(entry, "differing", json_of_count(p->difference.count));
            json_object_set_new(entry, "max_abs", json_of_real(p->difference.largest));
            json_object_set_new(entry, "relative", json_of_real(p->difference.relative));
        }
        json_array_append_new(list, entry);
    }
    json_print(list);
}

static void add_row(table *t, const pair *p, char *const *labels)
{
    table_add(t, "%s", p->name);
    if (p->verdict == VALUES)
        table_add(t, "%" PRIu64 " of %" PRIu64 " values", p->difference.count, p->a->len);
    else if (p->verdict <= SHAPE)
        table_add(t, "%s and %s", spell_type(p->a->dtype, &p->a->shape).text,
                  spell_type(p->b->dtype, &p->b->shape).text);
    else
        table_add(t, "only in %s", labels[p->verdict == ONLY_B]);
    const double figures[] = {p->difference.largest, p->difference.relative};
    for (size_t i = 0; i < COUNT_OF(figures); i++) {
        if (p->verdict < SHAPE)
            table_add(t, "%.3g", figures[i]);
        else
            table_add(t, "%s", "");
    }
}

static void print_table(const invocation *call, const pair *pairs, size_t count, size_t differing)
{
    static const char *const headings[] = {"NAME", "DIFFERENCE", ">MAX ABS", ">RELATIVE", NULL};
    table t = table_start(headings);
    for (const pair *p = pairs; p < pairs + count; p++)
        if (p->verdict != SAME)
            add_row(&t, p, call->operands);
    table_finish(&t, stdout, 0);

    tolerance allowed = ((const settings *)call->settings)->tolerance;
    if (differing > 0)
        say(stdout, TONE_PLAIN, "different: %zu of %s", differing,
            spell_count(count, "tensor").text);
    else
        say(stdout, TONE_GOOD, "%s: %s",
            tolerance_is_none(allowed) ? "identical" : "the same within the tolerance",
            spell_count(count, "tensor").text);
}

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    tensor_list a, b;
    TRY(open_side(call, call->operands[0], NULL, &a, err));
    TRY(open_side(call, call->operands[1], s->servers_b, &b, err));
    pair *pairs = invocation_own(call, NEW(pair, a.count + b.count), free);
    size_t count = match(&a, &b, pairs), differing = 0;
    if (count == 0 && call->operands[2])
        return fault_set(err, GKV_E_NOT_FOUND, "nothing matches '%s'", call->operands[2]);

    uint64_t bytes = 0;
    for (const pair *p = pairs; p < pairs + count; p++)
        bytes += p->a && p->b ? p->a->len * gkv_dtype_size(p->a->dtype) : 0;
    progress bar = progress_start("comparing", bytes);
    gkv_status status = GKV_OK;
    for (pair *p = pairs; status == GKV_OK && p < pairs + count; p++) {
        status = judge(p, a.file, b.file, s->tolerance, &bar, err);
        differing += p->verdict != SAME;
    }
    progress_end(&bar);
    TRY(status);

    if (call->json)
        print_json(pairs, count);
    else
        print_table(call, pairs, count, differing);
    call->exit_status = differing ? EXIT_FAILURE : EXIT_SUCCESS;
    return GKV_OK;
}

const command command_diff = {
    .name = "diff",
    .operands = "A B [GLOB]",
    .summary = "compare two jobs, files or models' folders",
    .help = "Exits with 0 if names, dtypes, shapes and values are the same, and otherwise 1.\n"
            "With no tolerance, values must have the same bits; with one, they may differ by\n"
            "atol + rtol |b|. MAX ABS is the largest |a - b|, and RELATIVE is the norm of\n"
            "A - B over that of B.\n"
            "\n"
            "  gradkv diff demo model.safetensors --rtol 1e-5",
    .min_operands = 2,
    .max_operands = 3,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};

#include "client/cli/bench/param.h"

#include "base/text.h"
#include "client/cli/support/json_file.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct spelling {
    const char *words; /* each between spaces, as simplify() leaves them */
    int meaning;
} spelling;

static const spelling kind_spellings[] = {
    {" allreduce allreducecoalesced ", PARAM_ALLREDUCE},
    {" broadcast ", PARAM_BROADCAST},
    {" allgather allgatherbase allgatherv allgatherintotensor ", PARAM_ALLGATHER},
    {" gather ", PARAM_GATHER},
    {" barrier ", PARAM_BARRIER},
    {" wait ", PARAM_WAIT},
    {0},
};

static const spelling dtype_spellings[] = {
    {" float float32 ", GKV_DTYPE_F32},
    {" double float64 ", GKV_DTYPE_F64},
    {" half float16 ", GKV_DTYPE_F16},
    {" bfloat16 ", GKV_DTYPE_BF16},
    {" char int8 signedchar ", GKV_DTYPE_I8},
    {" byte uint8 unsignedchar ", GKV_DTYPE_U8},
    {" int int32 ", GKV_DTYPE_I32},
    {" long int64 longint ", GKV_DTYPE_I64},
    {" bool ", GKV_DTYPE_BOOL},
    {0},
};

const char *param_kind_name(param_kind kind)
{
    static const char *const names[] = {"all_reduce", "broadcast", "all_gather",
                                        "gather",     "barrier",   "wait"};
    return names[kind];
}

/* Traces differ in case and punctuation: all_reduce, AllReduce; Float, torch.float32. */
static short_text simplify(const char *text)
{
    short_text out = {" "};
    for (text = strchr(text, '.') ? strrchr(text, '.') + 1 : text; *text; text++)
        if (isalnum((unsigned char)*text))
            text_append(out.text, sizeof out.text, "%c", tolower((unsigned char)*text));
    text_append(out.text, sizeof out.text, " ");
    return out;
}

static int look_up(const spelling *table, const char *text)
{
    for (; table->words; table++)
        if (strstr(table->words, simplify(text).text))
            return table->meaning;
    return -1;
}

static gkv_status read_payload(param_op *op, const json_t *entry, int size, fault *err)
{
    int64_t len, root = 0;
    TRY(json_read_count(entry, "in_msg_size", PARAM_MAX_LEN, &len, err));
    if (json_object_get(entry, "root") && op->kind != PARAM_ALLREDUCE)
        TRY(json_read_count(entry, "root", size - 1, &root, err));
    const json_t *given = json_object_get(entry, "dtype");
    const char *name = given ? json_string_value(given) : "float32";
    int dtype = name ? look_up(dtype_spellings, name) : -1;
    if (dtype < 0)
        return fault_set(err, GKV_E_DATA, "dtype '%s' is not one that gradkv has",
                         name ? name : "");
    op->dtype = (gkv_dtype)dtype;
    op->len = (uint64_t)len;
    op->root = (int)root;
    return GKV_OK;
}

/* `requests` maps each `req` that no wait has named yet, as text, to the index of its operation. */
static gkv_status read_entry(param_trace *trace, const json_t *entry, json_t *requests, int size,
                             fault *err)
{
    const char *name = json_string_value(json_object_get(entry, "comms"));
    if (json_object_get(entry, "compute") ||
        (name && strstr(" compute init ", simplify(name).text)))
        return GKV_OK;
    if (!name)
        return fault_set(err, GKV_E_DATA, "expected an object with \"comms\" or \"compute\"");
    int kind = look_up(kind_spellings, name);
    if (kind < 0) {
        if (trace->unsupported++ == 0)
            text_escape(trace->first_unsupported, sizeof trace->first_unsupported, name);
        return GKV_OK;
    }

    char req[128] = "";
    json_dumpb(json_object_get(entry, "req"), req, sizeof req - 1, JSON_ENCODE_ANY);
    param_op op = {.kind = (param_kind)kind};
    if (kind == PARAM_WAIT) {
        const json_t *target = json_object_get(requests, req);
        if (!target) /* it is for something that blocks here, or that was left out */
            return GKV_OK;
        op.target = (size_t)json_integer_value(target);
        trace->ops[op.target].overlaps = true;
        json_object_del(requests, req);
    } else if (kind != PARAM_BARRIER) {
        TRY(read_payload(&op, entry, size, err));
    }
    if (*req && (kind == PARAM_ALLREDUCE || kind == PARAM_BROADCAST) &&
        json_object_set_new_nocheck(requests, req, json_integer((json_int_t)trace->count)) != 0)
        return fault_no_memory(err);
    trace->ops[trace->count++] = op;
    return GKV_OK;
}

static gkv_status read_entries(param_trace *trace, const json_t *entries, int size, fault *err)
{
    if (!json_is_array(entries))
        return fault_set(err, GKV_E_DATA, "a PARAM trace is a JSON array, and this is not");
    json_t *requests = json_object();
    trace->ops = calloc(json_array_size(entries) + 1, sizeof *trace->ops);
    gkv_status status = requests && trace->ops ? GKV_OK : fault_no_memory(err);
    for (size_t i = 0; status == GKV_OK && i < json_array_size(entries); i++)
        if (read_entry(trace, json_array_get(entries, i), requests, size, err) != GKV_OK)
            status = fault_prefix(err, "entry %zu", i);
    json_decref(requests);
    if (status == GKV_OK && trace->count == 0)
        return fault_set(err, GKV_E_DATA, "it has no collective that gradkv can replay");
    return status;
}

gkv_status param_trace_read(param_trace *trace, const char *path, int rank, int size, fault *err)
{
    *trace = (param_trace){0};
    char file[PATH_MAX + 32];
    snprintf(file, sizeof file, "%s/.", path);
    if (access(file, F_OK) != 0) {
        text_copy(file, sizeof file, path);
    } else {
        snprintf(file, sizeof file, "%s/%d.json", path, rank);
        if (access(file, F_OK) != 0)
            snprintf(file, sizeof file, "%s/rank%d.json", path, rank);
    }

    json_t *entries;
    TRY(json_file_read(file, &entries, err));
    gkv_status status = read_entries(trace, entries, size, err);
    json_decref(entries);
    return status == GKV_OK ? GKV_OK : fault_prefix(err, "%s", file);
}

void param_trace_fini(param_trace *trace)
{
    free(trace->ops);
}

#include "schema/spec.h"

#include "base/bytes.h"
#include "base/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* The hyperparameters come first, so that a hyper_id is also its row. */
enum {
    ROW_SHAPE = HYPER_COUNT,
    ROW_OPTIMIZER,
    ROW_REDUCE,
    ROW_CONSISTENCY,
    ROW_STALENESS,
    ROW_CODEC,
    ROW_THRESHOLD,
    ROW_RATIO,
    ROW_PULL_CODEC,
    ROW_PULL_THRESHOLD,
    ROW_PULL_RATIO,
    ROW_ZSTD,
    ROW_PRIORITY,
    ROW_DIM,
    ROW_INIT,
    ROW_SCALE,
    ROW_SEED,
    ROW_MAX_ROWS,
    ROW_ADMIT_AFTER,
    ROW_ROWWISE,
    ROW_EXPIRE_AFTER,
    ROW_COUNT,
};

#define BIT(row) ((uint64_t)1 << (row))

const char *reduce_name(int op)
{
    static const char *const names[] = {"sum", "mean", "min", "max", "product", "and", "or", "xor"};
    return NAME_AT(names, op);
}

static const char *consistency_name(int id)
{
    static const char *const names[] = {"sync", "async"};
    return NAME_AT(names, id);
}

static const char *init_name(int id)
{
    static const char *const names[] = {"zeros", "normal", "uniform"};
    return NAME_AT(names, id);
}

static const char *optimizer_name(int id)
{
    return id < OPTIMIZER_COUNT ? optimizers[id].name : NULL;
}

#define AT(field) offsetof(key_spec, field)
#define HYPER(id, name, help, max) [id] = {name, OPTION_REAL, AT(hyper[id]), NULL, help, 0, max}
#define SWITCH(id, name, help) [id] = {name, OPTION_SWITCH, AT(hyper[id]), NULL, help}

static const option rows[ROW_COUNT] = {
    HYPER(HYPER_LR, "lr", "learning rate", INFINITY),
    HYPER(HYPER_MOMENTUM, "momentum", "of sgd and rmsprop", INFINITY),
    HYPER(HYPER_DAMPENING, "dampening", "of sgd's momentum", 1),
    HYPER(HYPER_WEIGHT_DECAY, "weight_decay", "L2 penalty; decoupled under adamw", INFINITY),
    HYPER(HYPER_BETA1, "beta1", "decay of adam's mean", 1),
    HYPER(HYPER_BETA2, "beta2", "decay of adam's variance", 1),
    HYPER(HYPER_EPS, "eps", "added to the denominator", INFINITY),
    HYPER(HYPER_LR_DECAY, "lr_decay", "of adagrad", INFINITY),
    HYPER(HYPER_ALPHA, "alpha", "rmsprop's smoothing", 1),
    HYPER(HYPER_L1, "l1", "ftrl's L1 penalty", INFINITY),
    HYPER(HYPER_L2, "l2", "ftrl's L2 penalty", INFINITY),
    HYPER(HYPER_BETA, "beta", "ftrl's smoothing", INFINITY),
    HYPER(HYPER_INITIAL_ACCUMULATOR_VALUE, "initial_accumulator_value",
          "what the sum of squares starts as", INFINITY),
    SWITCH(HYPER_NESTEROV, "nesterov", "sgd with Nesterov momentum"),
    SWITCH(HYPER_AMSGRAD, "amsgrad", "adam with the largest variance so far"),
    SWITCH(HYPER_CENTERED, "centered", "rmsprop with the variance about the mean"),
    SWITCH(HYPER_MAXIMIZE, "maximize", "climb the gradient"),
    [ROW_SHAPE] = {"shape", OPTION_SHAPE, AT(shape), NULL, "such as 784x10; flat if not given"},
    [ROW_OPTIMIZER] = {"optimizer", OPTION_CHOICE, AT(optimizer), "none",
                       "sgd, adam, adamw, adagrad, rmsprop, ftrl, or add",
                       .choice = optimizer_name},
    [ROW_REDUCE] = {"reduce", OPTION_CHOICE, AT(reduce), NULL,
                    "sum, mean, min or max, and for a collective product, and, or or xor; "
                    "by default sum, or mean under an optimizer",
                    .choice = reduce_name},
    [ROW_CONSISTENCY] = {"consistency", OPTION_CHOICE, AT(consistency), "sync",
                         "async applies each push as it comes", .choice = consistency_name},
    [ROW_STALENESS] = {"staleness", OPTION_INT, AT(staleness), NULL,
                       "under async, how many pushes a rank may be ahead and still pull", 0, 1e9},
    [ROW_CODEC] = {"codec", OPTION_CHOICE, AT(codec), "none",
                   "for pushes: fp16, bf16, int8, int4, 2bit, 1bit or topk", .choice = codec_name},
    [ROW_THRESHOLD] = {"threshold", OPTION_REAL, AT(threshold), "0.5", "what 2bit sends", 1e-30,
                       1e30},
    [ROW_RATIO] = {"ratio", OPTION_REAL, AT(ratio), "0.01", "the share that topk sends", 1e-6, 1},
    [ROW_PULL_CODEC] = {"pull_codec", OPTION_CHOICE, AT(pull_codec), "none", "for results",
                        .choice = codec_name},
    [ROW_PULL_THRESHOLD] = {"pull_threshold", OPTION_REAL, AT(pull_threshold), NULL,
                            "threshold for results, if it differs", 1e-30, 1e30},
    [ROW_PULL_RATIO] = {"pull_ratio", OPTION_REAL, AT(pull_ratio), NULL,
                        "ratio for results, if it differs", 1e-6, 1},
    [ROW_ZSTD] = {"zstd", OPTION_BOOL, AT(zstd), "off", "lossless compression, both ways"},
    [ROW_PRIORITY] = {"priority", OPTION_INT, AT(priority), "0", "larger goes first", INT32_MIN,
                      INT32_MAX},
    [ROW_DIM] = {"dim", OPTION_INT, AT(dim), NULL, "of a table: the length of its rows", 1,
                 GKV_MAX_TABLE_DIM},
    [ROW_INIT] = {"init", OPTION_CHOICE, AT(init), "normal",
                  "of a table's unwritten rows: normal, uniform or zeros", .choice = init_name},
    [ROW_SCALE] = {"scale", OPTION_REAL, AT(scale), "0.01",
                   "their standard deviation, or the bound of uniform ones", 0, 1e30},
    [ROW_SEED] = {"seed", OPTION_INT, AT(seed), "0", "which, with its id, makes such a row"},
    [ROW_MAX_ROWS] = {"max_rows", OPTION_INT, AT(max_rows), "0",
                      "beyond it a table evicts the least recently updated; 0 for no limit", 0,
                      MAX_TABLE_ROWS},
    [ROW_ADMIT_AFTER] = {"admit_after", OPTION_INT, AT(admit_after), "1",
                         "a table stores an id once this many rounds have pushed it", 1, 1 << 24},
    [ROW_ROWWISE] = {"rowwise", OPTION_BOOL, AT(rowwise), "off",
                     "adagrad with one sum of squares for each row of a table"},
    [ROW_EXPIRE_AFTER] = {"expire_after", OPTION_INT, AT(expire_after), "0",
                          "a table deletes a row that so many rounds have not pushed; 0 for never",
                          0, 16000000},
};

option_set spec_options(spec_draft *draft)
{
    return (option_set){rows, ROW_COUNT, &draft->spec, draft->given};
}

const char *hyper_name(hyper_id id)
{
    return rows[id].name;
}

gkv_status spec_draft_parse(spec_draft *draft, const char *text, fault *err)
{
    option_set set = spec_options(draft);
    gkv_status status = option_parse(&set, 1, text, err);
    draft->given = set.given;
    return status;
}

/* Why a row means nothing to this key, or NULL if it does. */
static const char *why_unused(const key_spec *s, int row)
{
    if (row < HYPER_COUNT && !(optimizers[s->optimizer].hypers >> row & 1))
        return s->optimizer ? "this optimizer does not take it" : "it needs an optimizer";
    if (row >= ROW_DIM && !s->dim)
        return "it is for tables";
    if (s->dim && (row == ROW_CODEC || row == ROW_PULL_CODEC))
        return codec_carries_rows(row == ROW_CODEC ? s->codec : s->pull_codec)
                   ? NULL
                   : "a table takes fp16, bf16 or int8";
    switch (row) {
    case ROW_ROWWISE:
        return s->optimizer == OPTIMIZER_ADAGRAD || !s->rowwise ? NULL
                                                                : "it needs optimizer=adagrad";
    case ROW_OPTIMIZER:
        return dtypes[s->dtype].is_float || s->optimizer == OPTIMIZER_NONE ||
                       (s->optimizer == OPTIMIZER_ADD && s->dtype != GKV_DTYPE_BOOL)
                   ? NULL
                   : "it needs a float dtype";
    case ROW_REDUCE:
        if (dtypes[s->dtype].is_float)
            return s->reduce >= REDUCE_AND ? "it needs an integer dtype, or bool" : NULL;
        return s->reduce == REDUCE_MEAN ? "it needs a float dtype" : NULL;
    case ROW_CODEC:
    case ROW_PULL_CODEC:
        return dtypes[s->dtype].accumulator == GKV_DTYPE_F32 ||
                       (row == ROW_CODEC ? s->codec : s->pull_codec) == CODEC_NONE
                   ? NULL
                   : "codecs are for f32, f16 and bf16";
    case ROW_STALENESS:
        return s->consistency == CONSISTENCY_ASYNC ? NULL : "it needs consistency=async";
    default:
        return NULL;
    }
}

static gkv_status refuse_row(const key_spec *s, int row, const char *why, fault *err)
{
    char value[OPTION_VALUE_BYTES];
    option_format(&rows[row], s, value, sizeof value);
    return fault_set(err, GKV_E_INVALID, "%s=%s with dtype %s and optimizer=%s: %s", rows[row].name,
                     value, dtypes[s->dtype].name, optimizers[s->optimizer].name, why);
}

/* Takes one row from the key's own options, else from the defaults, else leaves it as it is. */
static gkv_status take_row(key_spec *s, int row, const spec_draft *own, const spec_draft *defaults,
                           fault *err)
{
    if (own->given & BIT(row)) {
        option_copy(&rows[row], s, &own->spec);
        const char *why = why_unused(s, row);
        return why ? refuse_row(s, row, why, err) : GKV_OK;
    }
    if (defaults && defaults->given & BIT(row) && row != ROW_DIM) {
        key_spec tried = *s;
        option_copy(&rows[row], &tried, &defaults->spec);
        if (!why_unused(&tried, row))
            *s = tried;
    }
    return GKV_OK;
}

gkv_status spec_check_shape(const key_spec *s, fault *err)
{
    uint64_t len = 1;
    bool wrapped = false, empty = false;
    for (uint32_t i = 0; i < s->shape.ndim; i++) {
        wrapped |= __builtin_mul_overflow(len, s->shape.dims[i], &len);
        empty |= s->shape.dims[i] == 0;
    }
    if (len == s->len && (empty || !wrapped))
        return GKV_OK;
    char text[OPTION_VALUE_BYTES];
    option_format(&rows[ROW_SHAPE], s, text, sizeof text);
    return fault_set(err, GKV_E_INVALID, "shape=%s does not fit a tensor of %" PRIu64 " elements",
                     text, s->len);
}

static gkv_status check_combination(const key_spec *s, fault *err)
{
    if (s->optimizer != OPTIMIZER_NONE) {
        const char *why = optimizer_check(s->optimizer, s->hyper);
        if (why)
            return fault_set(err, GKV_E_INVALID, "%s", why);
    }
    if (s->dim && (s->dtype != GKV_DTYPE_F32 || s->len > 0))
        return fault_set(err, GKV_E_INVALID, "dim is for tables, which are declared with no value");
    if (s->consistency == CONSISTENCY_SYNC)
        return GKV_OK;
    if (s->optimizer == OPTIMIZER_NONE)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "consistency=async needs an optimizer, such as sgd or add");
    if (s->reduce == REDUCE_MIN || s->reduce == REDUCE_MAX)
        return fault_set(err, GKV_E_UNSUPPORTED, "consistency=async cannot do reduce=%s",
                         reduce_name(s->reduce));
    if (spec_pulls_deltas(s))
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "consistency=async cannot do pull_codec=%s, as ranks hold different "
                         "versions: use fp16 or bf16",
                         codec_name(s->pull_codec));
    return GKV_OK;
}

gkv_status spec_resolve(key_spec *spec, gkv_dtype dtype, uint64_t len, const spec_draft *own,
                        const spec_draft *defaults, fault *err)
{
    if (len > MAX_KEY_ELEMS)
        return fault_set(err, GKV_E_INVALID, "%" PRIu64 " elements, where the limit is 2^48", len);
    *spec = (key_spec){
        .dtype = dtype,
        .len = len,
        .shape = {1, {len}},
        .staleness = STALENESS_UNBOUNDED,
        .threshold = 0.5,
        .ratio = 0.01,
        .dim = own->spec.dim,
        .init = ROW_INIT_NORMAL,
        .scale = 0.01,
        .admit_after = 1,
    };
    uint64_t given = own->given | (defaults ? defaults->given : 0);
    TRY(take_row(spec, ROW_OPTIMIZER, own, defaults, err));
    memcpy(spec->hyper, optimizers[spec->optimizer].defaults, sizeof spec->hyper);
    if (spec->optimizer != OPTIMIZER_NONE && spec->optimizer != OPTIMIZER_ADD)
        spec->reduce = REDUCE_MEAN;
    for (uint64_t left = given; left; left &= left - 1)
        TRY(take_row(spec, __builtin_ctzll(left), own, defaults, err));
    if (!(given & BIT(ROW_PULL_THRESHOLD)))
        spec->pull_threshold = spec->threshold;
    if (!(given & BIT(ROW_PULL_RATIO)))
        spec->pull_ratio = spec->ratio;
    TRY(spec_check_shape(spec, err));
    return check_combination(spec, err);
}

/* Whether a row has any effect, and so is sent, shown and compared. */
static bool matters(const key_spec *s, int row)
{
    switch (row) {
    case ROW_SHAPE:
    case ROW_PRIORITY:
        return false;
    case ROW_STALENESS:
        return s->staleness != STALENESS_UNBOUNDED;
    case ROW_THRESHOLD:
        return s->codec == CODEC_2BIT;
    case ROW_RATIO:
        return s->codec == CODEC_TOPK;
    case ROW_PULL_THRESHOLD:
        return s->pull_codec == CODEC_2BIT;
    case ROW_PULL_RATIO:
        return s->pull_codec == CODEC_TOPK;
    case ROW_SCALE:
    case ROW_SEED:
        return s->dim && s->init != ROW_INIT_ZEROS;
    default:
        return !why_unused(s, row);
    }
}

/* The rows in the order that people read them: the optimizer before its hyperparameters. */
static int nth_row(int n)
{
    return n == 0 ? ROW_OPTIMIZER : n <= ROW_OPTIMIZER ? n - 1 : n;
}

static void format_row(const key_spec *s, int row, char out[OPTION_VALUE_BYTES])
{
    int used =
        snprintf(out, OPTION_VALUE_BYTES, "%s%s=", matters(s, row) ? "" : "no ", rows[row].name);
    if (matters(s, row))
        option_format(&rows[row], s, out + used, OPTION_VALUE_BYTES - (size_t)used);
    else
        out[used - 1] = '\0';
}

/* Those that are off are left out, so that a key that uses no newer option reads as it always did.
 */
static bool is_off(const key_spec *s, int row)
{
    static const key_spec zeros;
    bool on_by_default = row < HYPER_COUNT && optimizers[s->optimizer].defaults[row] != 0;
    if (row == ROW_ADMIT_AFTER)
        return s->admit_after == 1;
    on_by_default |= row == ROW_INIT || row == ROW_SCALE;
    return row != ROW_REDUCE && row != ROW_STALENESS && !on_by_default &&
           option_equal(&rows[row], s, &zeros);
}

void spec_format_options(const key_spec *spec, char out[SPEC_TEXT_BYTES])
{
    *out = '\0';
    for (int n = 0; n < ROW_COUNT; n++) {
        int row = nth_row(n);
        if (!matters(spec, row) || is_off(spec, row))
            continue;
        char text[OPTION_VALUE_BYTES];
        format_row(spec, row, text);
        text_append(out, SPEC_TEXT_BYTES, "%s%s", *out ? " " : "", text);
    }
}

void spec_format_tensor(const key_spec *spec, char *out, size_t out_bytes)
{
    if (spec->dim) {
        snprintf(out, out_bytes, "a table of f32[%" PRId64 "] rows", spec->dim);
        return;
    }
    snprintf(out, out_bytes, "%s[", dtypes[spec->dtype].name);
    for (uint32_t i = 0; i < spec->shape.ndim; i++)
        text_append(out, out_bytes, "%s%" PRIu64, i ? "," : "", spec->shape.dims[i]);
    text_append(out, out_bytes, "]");
}

bool spec_differ(const key_spec *a, const key_spec *b, char a_text[OPTION_VALUE_BYTES],
                 char b_text[OPTION_VALUE_BYTES])
{
    if (a->dtype != b->dtype || a->dim != b->dim || !option_equal(&rows[ROW_SHAPE], a, b)) {
        spec_format_tensor(a, a_text, OPTION_VALUE_BYTES);
        spec_format_tensor(b, b_text, OPTION_VALUE_BYTES);
        return true;
    }
    for (int n = 0; n < ROW_COUNT; n++) {
        int row = nth_row(n);
        if ((matters(a, row) || matters(b, row)) && !option_equal(&rows[row], a, b)) {
            format_row(a, row, a_text);
            format_row(b, row, b_text);
            return true;
        }
    }
    return false;
}

gkv_status spec_check_version(const char *key, const key_spec *spec, uint32_t version, fault *err)
{
    if (version >= 2 || (spec->codec != CODEC_INT4 && spec->pull_codec != CODEC_INT4))
        return GKV_OK;
    return fault_set(err, GKV_E_UNSUPPORTED,
                     "key '%s' has %scodec=int4, which this client is too old for: upgrade gradkv",
                     key, spec->codec == CODEC_INT4 ? "" : "pull_");
}

void put_spec(writer *w, const key_spec *spec)
{
    char text[SPEC_TEXT_BYTES], dims[OPTION_VALUE_BYTES];
    spec_format_options(spec, text);
    option_format(&rows[ROW_SHAPE], spec, dims, sizeof dims);
    text_append(text, sizeof text, " shape=%s", dims);
    put_u8(w, (uint8_t)spec->dtype);
    put_u64(w, spec->len);
    put_text(w, text);
}

gkv_status get_spec(reader *r, key_spec *spec, fault *err)
{
    uint8_t dtype = get_u8(r);
    uint64_t len = get_u64(r);
    const char *text = get_text(r, SPEC_TEXT_BYTES);
    if (r->failed || !dtype_valid(dtype))
        return fault_set(err, GKV_E_PROTOCOL, "malformed description of a key");
    spec_draft draft = {0};
    TRY(spec_draft_parse(&draft, text, err));
    return spec_resolve(spec, dtype, len, &draft, NULL, err);
}

gkv_status hyper_change_parse(hyper_change *change, const char *text, fault *err)
{
    spec_draft draft = {0};
    TRY(spec_draft_parse(&draft, text, err));
    uint64_t fixed = draft.given & ~(BIT(HYPER_FIRST_FIXED) - 1) & ~BIT(ROW_MAX_ROWS);
    if (fixed)
        return fault_set(err, GKV_E_INVALID,
                         "%s is fixed when a key is declared: configure changes only numbers such "
                         "as lr, momentum and max_rows",
                         rows[__builtin_ctzll(fixed)].name);
    change->mask = (uint32_t)(draft.given & ~BIT(ROW_MAX_ROWS));
    change->bounds = draft.given & BIT(ROW_MAX_ROWS);
    change->max_rows = draft.spec.max_rows;
    memcpy(change->values, draft.spec.hyper, sizeof change->values);
    return GKV_OK;
}

void hyper_change_write(const hyper_change *change, double *hyper, int64_t *max_rows)
{
    if (change->bounds)
        *max_rows = change->max_rows;
    for (int i = 0; i < HYPER_COUNT; i++)
        if (change->mask >> i & 1)
            hyper[i] = change->values[i];
}

gkv_status hyper_change_apply(const hyper_change *change, int optimizer, double *hyper, fault *err)
{
    double changed[HYPER_COUNT];
    memcpy(changed, hyper, sizeof changed);
    for (int i = 0; i < HYPER_FIRST_FIXED; i++) {
        if (!(change->mask >> i & 1))
            continue;
        if (!(optimizers[optimizer].hypers >> i & 1))
            return fault_set(err, GKV_E_INVALID, "optimizer=%s does not take %s",
                             optimizers[optimizer].name, rows[i].name);
        if (!isfinite(change->values[i]) || change->values[i] < 0 ||
            change->values[i] > rows[i].max)
            return fault_set(err, GKV_E_INVALID, "%s is out of range", rows[i].name);
        changed[i] = change->values[i];
    }
    const char *why = optimizer_check(optimizer, changed);
    if (why)
        return fault_set(err, GKV_E_INVALID, "%s", why);
    memcpy(hyper, changed, sizeof changed);
    return GKV_OK;
}

gkv_status hyper_change_check_table(const hyper_change *change, const key_spec *spec, fault *err)
{
    if (change->bounds && !spec->dim)
        return fault_set(err, GKV_E_INVALID, "max_rows is for tables");
    if (spec->dim && change->mask >> HYPER_MOMENTUM & 1 &&
        (change->values[HYPER_MOMENTUM] == 0) != (spec->hyper[HYPER_MOMENTUM] == 0))
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "a table's momentum cannot be turned on or off once it is declared");
    return GKV_OK;
}

gkv_status check_name(const char *what, const char *name, size_t max_bytes, fault *err)
{
    if (!name || !*name)
        return fault_set(err, GKV_E_INVALID, "a %s needs a name", what);
    if (strnlen(name, max_bytes + 1) > max_bytes)
        return fault_set(err, GKV_E_INVALID, "%s '%.40s...': a name has at most %zu bytes", what,
                         name, max_bytes);
    if (!text_is_utf8(name))
        return fault_set(err, GKV_E_INVALID, "%s '%s': a name must be UTF-8", what, name);
    return GKV_OK;
}

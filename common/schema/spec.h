/* What a key is: its dtype, shape and options. A declaration travels as text, in the vocabulary of
 * the options, so one table parses it, prints it and explains how two differ. */
#pragma once

#include "base/option.h"
#include "codec/codec.h"
#include "math/optimizer.h"

#define MAX_KEY_ELEMS ((uint64_t)1 << 48)
#define MAX_TABLE_ROWS 1e15
#define SPEC_TEXT_BYTES 1536
#define STALENESS_UNBOUNDED (-1)

typedef enum consistency { CONSISTENCY_SYNC, CONSISTENCY_ASYNC } consistency;

typedef enum row_init { ROW_INIT_ZEROS, ROW_INIT_NORMAL, ROW_INIT_UNIFORM } row_init;

typedef struct key_spec {
    gkv_dtype dtype;
    uint64_t len;
    int reduce; /* a reduce_op */
    int consistency;
    int64_t staleness;
    int optimizer;         /* an optimizer_id */
    int codec, pull_codec; /* codec_ids */
    double threshold, pull_threshold;
    double ratio, pull_ratio;
    bool zstd;
    int64_t priority; /* each rank's own affair: never sent or compared */
    int64_t dim;      /* a table has this, and no elements */

    /* What every frame looks at has come first, to take few lines of the cache. */
    shape shape;
    double hyper[HYPER_COUNT];

    /* Of a table. */
    int init; /* a row_init */
    double scale;
    int64_t seed, max_rows, admit_after, expire_after;
    bool rowwise;
} key_spec;

/* Options as the user gave them, before defaults that depend on each other are filled in. */
typedef struct spec_draft {
    key_spec spec;
    uint64_t given;
} spec_draft;

option_set spec_options(spec_draft *draft); /* copy its `given` back after assigning */
gkv_status spec_draft_parse(spec_draft *draft, const char *text, fault *err);

/* Makes the spec of a tensor from its own options and, if not NULL, a connection's defaults. A
 * default that does not apply to the key is left out; an option of its own is an error. */
gkv_status spec_resolve(key_spec *spec, gkv_dtype dtype, uint64_t len, const spec_draft *own,
                        const spec_draft *defaults, fault *err);

gkv_status spec_check_shape(const key_spec *spec, fault *err); /* that it has `len` elements */

/* The options that apply, but for the shape: "reduce=mean optimizer=sgd lr=0.05 ...". */
void spec_format_options(const key_spec *spec, char out[SPEC_TEXT_BYTES]);

/* "f32[784,10]", or "a table of f32[64] rows" */
void spec_format_tensor(const key_spec *spec, char *out, size_t out_bytes);

/* False if they are the same. Otherwise spells the first difference, as each side has it. */
bool spec_differ(const key_spec *a, const key_spec *b, char a_text[OPTION_VALUE_BYTES],
                 char b_text[OPTION_VALUE_BYTES]);

/* Refuses a key that a client of that version of the protocol would not understand. */
gkv_status spec_check_version(const char *key, const key_spec *spec, uint32_t version, fault *err);

struct writer;
struct reader;
void put_spec(struct writer *w, const key_spec *spec);
gkv_status get_spec(struct reader *r, key_spec *spec, fault *err);

/* What `configure` changes. */
typedef struct hyper_change {
    uint32_t mask; /* bit i: hyper_id i */
    double values[HYPER_COUNT];
    bool bounds; /* it gives a table this: */
    int64_t max_rows;
} hyper_change;

gkv_status hyper_change_parse(hyper_change *change, const char *text, fault *err);

/* With no check. */
void hyper_change_write(const hyper_change *change, double *hyper, int64_t *max_rows);

/* Applies the change, unless the optimizer does not take it. */
gkv_status hyper_change_apply(const hyper_change *change, int optimizer, double *hyper, fault *err);

/* Refuses a bound for what is no table, and a change of the state that a table has room for. */
gkv_status hyper_change_check_table(const hyper_change *change, const key_spec *spec, fault *err);

const char *hyper_name(hyper_id id);
const char *reduce_name(int op);

static inline codec_params spec_push_codec(const key_spec *spec)
{
    return (codec_params){spec->codec, (float)spec->threshold, (float)spec->ratio};
}

static inline codec_params spec_pull_codec(const key_spec *spec)
{
    return (codec_params){spec->pull_codec, (float)spec->pull_threshold, (float)spec->pull_ratio};
}

static inline bool codec_feeds_back(int id)
{
    return id != CODEC_NONE && !codec_is_cast(id);
}

/* The others make sense only with error feedback, which would take a copy of the table. */
static inline bool codec_carries_rows(int id)
{
    return id == CODEC_NONE || id == CODEC_FP16 || id == CODEC_BF16 || id == CODEC_INT8;
}

/* Whether results carry the change of the weights. Quantizing the weights would swamp the update.
 */
static inline bool spec_pulls_deltas(const key_spec *spec)
{
    return !spec->dim && spec->optimizer != OPTIMIZER_NONE && codec_feeds_back(spec->pull_codec);
}

gkv_status check_name(const char *what, const char *name, size_t max_bytes, fault *err);

/* Bit i: the table's rows have gkv_array i. */
static inline uint32_t row_arrays(const key_spec *spec)
{
    return 1U << GKV_ARRAY_VALUE | (uint32_t)(spec->expire_after > 0) << GKV_ARRAY_LAST_PUSH |
           optimizer_states(spec->optimizer, spec->hyper) << GKV_ARRAY_STATE_0;
}

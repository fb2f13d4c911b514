#include "worker/request.h"
#include "base/text.h"

#include <math.h>
#include <stdlib.h>

typedef enum need { NEVER, MAYBE, ALWAYS } need;

/* What each kind of operation takes. */
typedef struct form {
    const char *verb;
    need in, out;
    bool named, takes_options, takes_stream;
    uint32_t flags;
    gkv_op_kind like; /* for a table: what it is to the worker */
} form;

static const form forms[] = {
    [GKV_INIT] = {"init", ALWAYS, MAYBE, true, true, true},
    [GKV_PUSH] = {"push", MAYBE, NEVER, true, .flags = GKV_WEIGHTED | GKV_SKIP | GKV_DETACH},
    [GKV_PULL] = {"pull", NEVER, ALWAYS, true, false, true, GKV_NEWER | GKV_RANGE | GKV_ALLOW_TORN},
    [GKV_PUSHPULL] = {"pushpull", MAYBE, ALWAYS, true, .flags = GKV_WEIGHTED | GKV_SKIP},
    [GKV_SET] = {"set", ALWAYS, NEVER, true, true, true},
    [GKV_DELETE] = {"delete", NEVER, NEVER, true},
    [GKV_CONFIGURE] = {"configure", NEVER, NEVER, true, true},
    [GKV_ALLREDUCE] = {"allreduce", MAYBE, MAYBE, true, true, .flags = GKV_WEIGHTED},
    [GKV_BROADCAST] = {"broadcast", MAYBE, MAYBE, true, true},
    [GKV_BARRIER] = {"barrier"},
    [GKV_DRAIN] = {"drain"},
    [GKV_INIT_TABLE] = {"init", NEVER, NEVER, true, true, .like = GKV_INIT},
    [GKV_PUSH_ROWS] = {"push", MAYBE, NEVER, true,
                       .flags = GKV_WEIGHTED | GKV_SKIP | GKV_DETACH | GKV_UNUSED,
                       .like = GKV_PUSH},
    [GKV_PULL_ROWS] = {"pull", NEVER, ALWAYS, true,
                       .flags = GKV_NEWER | GKV_ALLOW_TORN | GKV_CHANGED, .like = GKV_PULL},
    [GKV_SET_ROWS] = {"set", ALWAYS, NEVER, true, .like = GKV_SET},
    [GKV_DELETE_ROWS] = {"delete", NEVER, NEVER, true, .like = GKV_SET},
    [GKV_REDUCE_SCATTER] = {"reduce_scatter", ALWAYS, ALWAYS, true, true, .flags = GKV_WEIGHTED},
    [GKV_ALLGATHER] = {"allgather", ALWAYS, ALWAYS, true},
    [GKV_SEND] = {"send", ALWAYS, MAYBE, true},
    [GKV_RECEIVE] = {"receive", NEVER, ALWAYS, true},
};

static gkv_op_kind plain_kind(gkv_op_kind kind)
{
    return forms[kind].like ? forms[kind].like : kind;
}

const char *op_verb(const op *o)
{
    int kind = op_has_rows(o) ? (int)o->args.kind : o->kind;
    return (size_t)kind < COUNT_OF(forms) ? forms[kind].verb
           : kind == OP_GATHER            ? "gather"
                                          : "call";
}

gkv_status op_explain(const op *o, fault *err)
{
    if (!o->args.key || !*o->args.key)
        return err->status;
    return fault_prefix(err, "%s '%s'", op_is_collective(o) ? op_verb(o) : "key", o->args.key);
}

static gkv_status check_tensor(const op *o, const gkv_tensor *t, need needed, const char *what,
                               fault *err)
{
    if (t->dtype == GKV_DTYPE_NONE && (t->data || t->len))
        return fault_set(err, GKV_E_INVALID, "the %s has no dtype", what);
    if (t->dtype == GKV_DTYPE_NONE)
        return needed == ALWAYS ? fault_set(err, GKV_E_INVALID, "%s needs an %s", op_verb(o), what)
                                : GKV_OK;
    if (needed == NEVER)
        return fault_set(err, GKV_E_INVALID, "%s takes no %s", op_verb(o), what);
    if (!dtype_valid((int)t->dtype))
        return fault_set(err, GKV_E_INVALID, "the %s has the unknown dtype %d", what,
                         (int)t->dtype);
    if (t->len > MAX_KEY_ELEMS)
        return fault_set(err, GKV_E_INVALID, "the %s has more than 2^48 elements", what);
    if (!t->data && t->len > 0 && !o->args.stream)
        return fault_set(err, GKV_E_INVALID, "the %s's data is NULL", what);
    if (t->len > 0 && (uintptr_t)t->data % dtype_size(t->dtype) != 0)
        return fault_set(err, GKV_E_INVALID, "the %s is not aligned for %s", what,
                         dtypes[t->dtype].name);
    return GKV_OK;
}

static gkv_status check_pair(const gkv_op *a, fault *err)
{
    if (a->in.dtype == GKV_DTYPE_NONE || a->out.dtype == GKV_DTYPE_NONE)
        return GKV_OK;
    if (a->in.dtype != a->out.dtype || a->in.len != a->out.len)
        return fault_set(err, GKV_E_MISMATCH, "the input is %s[%llu], but the output is %s[%llu]",
                         dtypes[a->in.dtype].name, (unsigned long long)a->in.len,
                         dtypes[a->out.dtype].name, (unsigned long long)a->out.len);
    uintptr_t in = (uintptr_t)a->in.data, out = (uintptr_t)a->out.data;
    if (in != out && (in > out ? in - out : out - in) < a->in.len * dtype_size(a->in.dtype))
        return fault_set(err, GKV_E_INVALID, "the input and the output overlap in part");
    if (a->stream)
        return fault_set(err, GKV_E_INVALID, "a stream cannot be both input and output");
    return GKV_OK;
}

static gkv_status check_ids(const op *o, fault *err)
{
    const gkv_op *a = &o->args;
    if (!op_has_rows(o) && (a->ids || a->id_count))
        return fault_set(err, GKV_E_INVALID, "only operations on rows take ids");
    if (a->id_count > GKV_MAX_IDS)
        return fault_set(err, GKV_E_INVALID, "%zu ids, where the limit of one operation is %d",
                         a->id_count, GKV_MAX_IDS);
    if (a->id_count > 0 && (!a->ids || (uintptr_t)a->ids % sizeof *a->ids != 0))
        return fault_set(err, GKV_E_INVALID, "the ids are NULL or not aligned");
    if (a->id_count > 0 && op_pushes(o) && !a->in.dtype)
        return fault_set(err, GKV_E_INVALID, "a push of ids needs their gradients");
    return GKV_OK;
}

static gkv_status prepare_clipping(const op *o, fault *err)
{
    request *r = o->request;
    double limit = o->args.max_grad_norm;
    if (o->args.kind != GKV_PUSH && o->args.kind != GKV_PUSHPULL)
        return fault_set(err, GKV_E_UNSUPPORTED, "only a push of a dense key takes max_grad_norm");
    if (!(limit > 0))
        return fault_set(err, GKV_E_INVALID, "max_grad_norm must be above 0");
    if (r->norm && r->norm->limit != limit)
        return fault_set(err, GKV_E_INVALID,
                         "a request has one max_grad_norm, and not both %s and %s",
                         text_real(r->norm->limit).text, text_real(limit).text);
    if (!r->norm && !(r->norm = calloc(1, sizeof *r->norm)))
        return fault_no_memory(err);
    r->norm->limit = limit;
    return GKV_OK;
}

static gkv_status check_arguments(op *o, fault *err)
{
    const form *f = &forms[o->args.kind];
    gkv_op *a = &o->args;
    if (a->flags & ~f->flags)
        return fault_set(err, GKV_E_INVALID, "%s does not take flags 0x%x", f->verb,
                         a->flags & ~f->flags);
    if ((a->options && *a->options && !f->takes_options) || (a->stream && !f->takes_stream))
        return fault_set(err, GKV_E_INVALID, "%s takes no %s", f->verb,
                         a->stream ? "stream" : "options");
    if (a->array > (o->kind == GKV_SET || o->kind == GKV_PULL ? GKV_ARRAY_LAST_PUSH : 0U))
        return fault_set(err, GKV_E_INVALID, "%s cannot take array %u", f->verb, a->array);
    if (a->max_grad_norm != 0)
        TRY(prepare_clipping(o, err));
    TRY(check_ids(o, err));
    TRY(check_tensor(o, &a->in, f->in, "input", err));
    TRY(check_tensor(o, &a->out, f->out, "output", err));
    if (!(a->flags & GKV_WEIGHTED))
        a->weight = 1;
    if (!isfinite(a->weight) || a->weight < 0 || a->weight > 1e30)
        return fault_set(err, GKV_E_INVALID, "a weight must be from 0 to 1e30");
    if (a->weight != 0 && a->weight != 1 && a->in.dtype && !dtypes[a->in.dtype].is_float)
        return fault_set(err, GKV_E_UNSUPPORTED, "%s values cannot be weighted",
                         dtypes[a->in.dtype].name);
    if (a->flags & GKV_NEWER && a->flags & GKV_CHANGED)
        return fault_set(err, GKV_E_INVALID,
                         "a pull of what has changed cannot wait for a version");
    if (a->flags & GKV_NEWER && a->newer_than == UINT64_MAX)
        return fault_set(err, GKV_E_INVALID, "no version can be newer than 2^64 - 1");
    return op_has_blocks(o) ? GKV_OK : check_pair(a, err); /* blocks depend on the run */
}

/* Whether its options suit its kind. */
static gkv_status check_options(const op *o, fault *err)
{
    const key_spec *s = o->spec;
    if (!op_is_collective(o) && s->reduce > REDUCE_MAX)
        return fault_set(err, GKV_E_UNSUPPORTED, "reduce=%s is only for collectives",
                         reduce_name(s->reduce));
    if (op_is_collective(o) && s->optimizer != OPTIMIZER_NONE)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "a collective stores nothing, so it has no optimizer");
    if (o->kind == GKV_REDUCE_SCATTER && s->pull_codec != CODEC_NONE)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "it has no pull_codec, since each result goes to one rank");
    if (o->kind == GKV_BROADCAST &&
        (s->reduce != REDUCE_SUM || s->codec != CODEC_NONE || s->pull_codec != CODEC_NONE))
        return fault_set(err, GKV_E_INVALID, "its only options are shape, zstd and priority");
    return GKV_OK;
}

static gkv_status prepare_spec(op *o, const spec_draft *defaults, fault *err)
{
    const gkv_tensor *t = o->args.in.dtype && o->kind != GKV_ALLGATHER ? &o->args.in : &o->args.out;
    const gkv_tensor no_rows = {.dtype = GKV_DTYPE_F32};
    bool is_table = o->args.kind == GKV_INIT_TABLE;
    t = is_table ? &no_rows : t;
    if (!t->dtype)
        return fault_set(err, GKV_E_INVALID, "%s needs a tensor", op_verb(o));
    spec_draft own = {0};
    TRY(spec_draft_parse(&own, o->args.options, err));
    if (is_table != (own.spec.dim > 0))
        return fault_set(err, GKV_E_INVALID, "%s",
                         is_table ? "a table needs dim, the length of its rows"
                                  : "dim is for tables, which are declared with no value");
    gkv_status status =
        spec_resolve(o->spec, t->dtype, t->len, &own, op_is_collective(o) ? NULL : defaults, err);
    /* Most sets are of keys that exist, which defaults that do not suit them must not stop. */
    if (status != GKV_OK && o->kind == GKV_SET)
        status = spec_resolve(o->spec, t->dtype, t->len, &own, NULL, err);
    return status == GKV_OK ? check_options(o, err) : status;
}

static size_t extra_bytes(int kind)
{
    if (kind == GKV_INIT || kind == GKV_INIT_TABLE || kind == GKV_SET || kind == GKV_ALLREDUCE ||
        kind == GKV_BROADCAST || (kind >= GKV_REDUCE_SCATTER && kind <= GKV_RECEIVE))
        return sizeof(key_spec);
    return kind == GKV_CONFIGURE ? sizeof(hyper_change) : 0;
}

static size_t name_bytes(const gkv_op *a)
{
    return forms[a->kind].named ? (strlen(a->key) + 8) / 8 * 8 : 0;
}

static gkv_status prepare(op *o, uint8_t **room, const spec_draft *defaults, fault *err)
{
    o->spec = extra_bytes((int)o->args.kind) ? (key_spec *)*room : NULL;
    *room += extra_bytes((int)o->args.kind);
    size_t len = name_bytes(&o->args);
    o->args.key = len ? memcpy(*room, o->args.key, strlen(o->args.key) + 1) : "";
    *room += len;
    o->id = !len                  ? FENCE_ID
            : op_is_collective(o) ? collective_id(o->args.key)
                                  : key_id(o->args.key);

    gkv_status status = check_arguments(o, err);
    if (status == GKV_OK && o->kind == GKV_CONFIGURE)
        status = hyper_change_parse(o->change, o->args.options, err);
    else if (status == GKV_OK && o->spec)
        status = prepare_spec(o, defaults, err);
    o->args.options = NULL;
    return status == GKV_OK ? GKV_OK : op_explain(o, err);
}

/* Reads an operation as this version knows it, from a program that knows fewer members or more. */
static gkv_status read_op(const gkv_op *ops, size_t index, size_t op_size, gkv_op *out, fault *err)
{
    const uint8_t *from = (const uint8_t *)ops + index * op_size;
    if (op_size >= sizeof *out) {
        memcpy(out, from, sizeof *out);
    } else {
        *out = (gkv_op){0};
        memcpy(out, from, op_size);
    }
    for (size_t i = sizeof *out; i < op_size; i++)
        if (from[i] != 0)
            return fault_set(err, GKV_E_UNSUPPORTED, "an operation needs a newer libgradkv than %s",
                             GKV_VERSION);
    if (out->kind == 0 || (size_t)out->kind >= COUNT_OF(forms))
        return fault_set(err, GKV_E_INVALID, "operation %zu is of the unknown kind %d", index,
                         (int)out->kind);
    return GKV_OK;
}

static gkv_status check_company(const gkv_op *first, const gkv_op *other, fault *err)
{
    for (int i = 0; i < 2; i++) {
        gkv_op_kind kind = plain_kind((i ? other : first)->kind);
        if (!forms[kind].named)
            return fault_set(err, GKV_E_INVALID, "a %s must be alone in its batch",
                             forms[kind].verb);
        if ((kind == GKV_INIT || kind == GKV_DELETE) &&
            plain_kind(first->kind) != plain_kind(other->kind))
            return fault_set(err, GKV_E_INVALID, "%s and %s cannot share a batch",
                             forms[first->kind].verb, forms[other->kind].verb);
    }
    return GKV_OK;
}

static gkv_status allocate(request *r, size_t count, size_t room_bytes, fault *err)
{
    *r = (request){.count = count, .ops = calloc(1, count * sizeof(op) + room_bytes + 1)};
    if (!r->ops)
        return fault_no_memory(err);
    for (op *o = r->ops; o < r->ops + count; o++) {
        o->request = r;
        o->pair[0] = o->pair[1] = RANK_ANY;
        list_init(&o->in_key);
        list_init(&o->step.in_flight);
    }
    return GKV_OK;
}

gkv_status request_init(request *r, const gkv_op *ops, size_t count, size_t op_size,
                        const spec_draft *defaults, fault *err)
{
    r->ops = NULL;
    if (count > GKV_MAX_BATCH || (count > 0 && !ops) || op_size < offsetof(gkv_op, in))
        return fault_set(err, GKV_E_INVALID, "a batch is an array of at most %d operations",
                         GKV_MAX_BATCH);
    size_t room_bytes = 0;
    gkv_op args;
    for (size_t i = 0; i < count; i++) {
        TRY(read_op(ops, i, op_size, &args, err));
        if (i > 0)
            TRY(check_company(ops, &args, err));
        if (forms[args.kind].named)
            TRY(check_name("key", args.key, GKV_MAX_KEY_BYTES, err));
        room_bytes += extra_bytes((int)args.kind) + name_bytes(&args);
    }
    TRY(allocate(r, count, room_bytes, err));
    uint8_t *room = (uint8_t *)(r->ops + count);
    for (size_t i = 0; i < count; i++) {
        op *o = &r->ops[i];
        read_op(ops, i, op_size, &o->args, err);
        o->kind = (int)plain_kind(o->args.kind);
        if (prepare(o, &room, defaults, err) != GKV_OK) {
            request_fini(r);
            return err->status;
        }
    }
    return GKV_OK;
}

gkv_status request_init_blank(request *r, int kind, size_t count, fault *err)
{
    TRY(allocate(r, count, 0, err));
    for (op *o = r->ops; o < r->ops + count; o++) {
        o->kind = kind;
        o->id = FENCE_ID;
        o->args = (gkv_op){.key = "", .weight = 1};
    }
    return GKV_OK;
}

void request_fini(request *r)
{
    for (size_t i = 0; r->ops && i < r->count; i++) {
        writer_fini(&r->ops[i].call.body);
        free((void *)r->ops[i].result.skipped);
    }
    if (r->ops)
        free(r->norm);
    free(r->ops);
    r->ops = NULL;
}

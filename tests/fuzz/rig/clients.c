/* A rig's clients: what client/lib asks of a worker, without its threads and sockets. */
#include "base/hash.h"
#include "tests/fuzz/rig/rig.h"

#include <stdlib.h>

/* Lent to a request, and freed the moment that it completes. */
typedef struct loan {
    list link;
    void *data;
    size_t bytes;
} loan;

typedef struct order {
    request core;
    client *client;
    list link; /* among the completed */
    list loans;
    outcome *outcome;
    void (*then)(struct order *o); /* if it succeeds */
    bool reported, released, followed_up;
} order;

/* ---- Requests ---- */

static void free_loans(list *loans)
{
    for (loan *l; (l = LIST_POP(loans, loan, link));) {
        free(l->data);
        free(l);
    }
}

static void on_reported(request *core)
{
    order *o = CONTAINER_OF(core, order, core);
    REQUIRE(!o->reported);
    o->reported = true;
    if (o->outcome) {
        *o->outcome = (outcome){true, core->error.status};
        /* How many rows such a pull overwrites depends on the server's memory. */
        bool varies = core->count > 0 && core->ops[0].args.flags & GKV_CHANGED;
        LIST_EACH (loan, l, &o->loans, link)
            o->outcome->digest = varies ? 0 : hash_bytes(l->data, l->bytes, o->outcome->digest);
    }
    free_loans(&o->loans);
    list_append(&o->client->rig->completed, &o->link);
}

static void free_if_over(order *o)
{
    if (!o->released || !o->followed_up)
        return;
    o->client->rig->live_requests--;
    request_fini(&o->core);
    free(o);
}

static void on_released(request *core)
{
    order *o = CONTAINER_OF(core, order, core);
    REQUIRE(o->reported && !o->released);
    o->released = true;
    free_if_over(o);
}

static void note_failure(client *c, const fault *why)
{
    rig_note_failure(c->rig, why);
    if (c->rig->gives_up && c->worker)
        worker_fail(c->worker, why, FLAG_EVERYONE);
}

static void give_up(client *c, const fault *why)
{
    rig_note_failure(c->rig, why);
    if (c->worker)
        worker_fail(c->worker, why, 0);
}

bool clients_follow_up(rig *r)
{
    order *o = LIST_POP(&r->completed, order, link);
    if (!o)
        return false;
    if (o->core.error.status != GKV_OK)
        note_failure(o->client, &o->core.error);
    else if (o->then)
        o->then(o);
    o->followed_up = true;
    free_if_over(o);
    return true;
}

static order *order_new(client *c)
{
    order *o = spare_alloc(sizeof *o);
    *o = (order){.client = c};
    list_init(&o->loans);
    return o;
}

/* `made` is how the request's construction went. */
static void submit(order *o, gkv_status made, const fault *why)
{
    client *c = o->client;
    if (made != GKV_OK) {
        if (o->outcome)
            *o->outcome = (outcome){true, made};
        free_loans(&o->loans);
        free(o);
        note_failure(c, why);
        return;
    }
    o->core.reported = on_reported;
    o->core.released = on_released;
    c->rig->live_requests++;
    worker_submit(c->worker, &o->core, c->rig->now_us);
}

typedef void call_maker(const client *c, uint32_t index, const step *s, op *call);

/* Calls every shard for which `make` names a frame. */
static void call_shards(client *c, uint32_t count, call_maker *make, const step *s,
                        void (*then)(order *o))
{
    order *o = order_new(c);
    o->then = then;
    fault err;
    gkv_status status = request_init_blank(&o->core, OP_CALL, count, &err);
    for (uint32_t i = 0; status == GKV_OK && i < count; i++) {
        o->core.ops[i].call.shard = i;
        make(c, i, s, &o->core.ops[i]);
    }
    submit(o, status, &err);
}

/* ---- Joining ---- */

static entry entry_for(const client *c, uint32_t index)
{
    uint32_t flags = c->join_flags;
    return (entry){
        c->job,
        c->place.run,
        c->place.rank,
        c->place.size,
        rig_seat(c->rig, index),
        .if_exists = flags & JOIN_REPLACE ? IF_EXISTS_REPLACE : IF_EXISTS_RESUME,
        .on_loss = flags & JOIN_CONTINUE ? ON_LOSS_CONTINUE : ON_LOSS_FAIL,
        .temporary = flags & JOIN_TEMPORARY,
        .deterministic = flags & JOIN_DETERMINISTIC,
        .regrouped = c->place.regrouped,
        .is_view = flags & JOIN_SCRATCH,
    };
}

static void make_entry(const client *c, uint32_t index, const step *s, op *call)
{
    (void)s;
    entry e = entry_for(c, index);
    call->call.frame.type = FRAME_ENTER;
    put_entry(&call->call.body, &e);
}

static void make_application(const client *c, uint32_t index, const step *s, op *call)
{
    (void)s;
    application form = {entry_for(c, index),
                        1,
                        1000000,
                        20000000,
                        "",
                        1,
                        {{c->join_flags & (JOIN_CONTINUE | JOIN_DETERMINISTIC), "the terms"}}};
    form.entry.run = 0;
    call->call.frame.type = FRAME_JOIN;
    call->call.one_way = index > 0;
    put_application(&call->call.body, &form);
}

static void make_description(const client *c, uint32_t index, const step *s, op *call)
{
    (void)index, (void)s;
    call->call.frame.type = FRAME_DESCRIBE;
    call->call.one_way = true;
    put_u32(&call->call.body, c->place.rank / 2 * 2);
    put_text(&call->call.body, "1 by a wire");
}

static bool use_relays(client *c, client *const *ranks, bool sums_first)
{
    static const uint64_t machines[CLIENTS] = {1, 1, 2, 2};
    uint64_t own = machines[c->place.rank];
    bool ok = true;
    for (uint32_t i = 0; i < c->place.size; i++)
        ok = ok && (machines[i] == own || !sums_first || wire_to_rank(c, ranks[i], TO_RANK));
    for (uint32_t i = 0; i < c->place.size; i++)
        ok = ok && (machines[i] != own || wire_to_rank(c, ranks[i], TO_SIBLING));
    topology hosts = {0};
    ok = ok && topology_init(&hosts, machines, c->place.size) &&
         worker_use_relays(c->worker, &hosts, own, sums_first);
    topology_fini(&hosts);
    return ok;
}

/* The last rank of a run to enter links them all. */
static void form_hosts(const client *last)
{
    rig *r = last->rig;
    client *ranks[CLIENTS] = {0};
    uint32_t size = last->place.size, found = 0;
    for (client *c = r->clients; c < r->clients + CLIENTS && size <= CLIENTS; c++) {
        if (c->entered && c->place.run == last->place.run && c->place.size == size &&
            c->place.rank < size && !worker_failure(c->worker)) {
            ranks[c->place.rank] = c;
            found |= 1U << c->place.rank;
        }
    }
    if (size > CLIENTS || found != (1U << size) - 1)
        return;
    bool ok = true;
    for (uint32_t i = 0; i < size; i++)
        ok = ok && use_relays(ranks[i], ranks, last->join_flags & JOIN_SUMS_FIRST);
    for (uint32_t i = 0; i < size; i++) {
        ranks[i]->entered = false;
        ranks[i]->seated = ok;
        if (ok)
            call_shards(ranks[i], rig_shards(r), make_description, NULL, NULL);
        else
            give_up(ranks[i], &(fault){GKV_E_MEMORY, "no memory for a relay"});
    }
}

static void on_entered(order *o)
{
    client *c = o->client;
    c->entered = c->join_flags & JOIN_HOSTED && c->place.run;
    c->seated = !c->entered;
    if (c->entered)
        form_hosts(c);
}

static void on_admitted(order *o)
{
    client *c = o->client;
    const writer *body = &o->core.ops[0].call.body;
    reader reply = reader_of(body->data, body->len);
    admission before = c->place;
    fault err;
    if (get_admission(&reply, &c->place, &err) != GKV_OK) {
        give_up(c, &err);
    } else if (c->join_flags & JOIN_RING && c->place.size != c->rig->servers) {
        give_up(c, &(fault){GKV_E_INVALID, "a ring needs a shard for each rank"});
    } else if (c->place.run == before.run) {
        c->seated = true;
    } else {
        worker_enter(c->worker, c->place.run, c->place.rank, c->place.size);
        call_shards(c, rig_shards(c->rig), make_entry, NULL, on_entered);
    }
}

static void on_failure(void *arg, const fault *why, uint32_t flags)
{
    client *c = arg;
    REQUIRE(!accepted(why->status, why));
    c->failing = true;
    c->farewell_flags = flags;
}

static void on_parting(void *arg, uint32_t link)
{
    ((client *)arg)->links[link]->parting = true;
}

void client_join(client *c, const char *job, uint32_t rank, uint32_t size, uint32_t flags)
{
    rig *r = c->rig;
    client_dismantle(c);
    bool observer = flags & JOIN_OBSERVE;
    c->job = job;
    c->join_flags = flags;
    c->worker = worker_new(&(worker_config){
        kernels_best(), &checking_log, 1000000, 20000000, .observer = observer,
        .deterministic = flags & JOIN_DETERMINISTIC, .survives_loss = flags & JOIN_CONTINUE,
        .ring = flags & JOIN_RING, .seed = r->now_us << 8 | (uint64_t)(c - r->clients) << 4 | 1,
        .failed = on_failure, .parted = on_parting, .arg = c});
    bool connected = c->worker;
    for (uint32_t i = 0; connected && i < rig_shards(r); i++)
        connected = wire_connect(c, i);
    c->place = (admission){0};
    if (!connected) {
        give_up(c, &(fault){GKV_E_MEMORY, "no memory for a connection"});
    } else if (observer) {
        call_shards(c, rig_shards(r), make_entry, NULL, on_entered);
    } else {
        c->place = (admission){.rank = flags & JOIN_ANY_RANK ? RANK_ANY : rank, .size = size};
        call_shards(c, r->servers, make_application, NULL, on_admitted);
    }
}

/* ---- Ending ---- */

void client_end(client *c, ending how)
{
    static const fault why = {GKV_E_ABORTED, "the client ends"};
    if (!c->worker)
        return;
    if (how == END_CANCEL)
        worker_cancel_all(c->worker);
    else if (how != END_DIE)
        worker_fail(c->worker, &why, how == END_ABORT ? FLAG_EVERYONE : 0);
    if (how == END_DIE)
        wires_close(c, &why, NULL);
}

void client_dismantle(client *c)
{
    c->join_flags &= ~(uint32_t)JOIN_HOSTED;
    c->entered = false;
    client_end(c, END_DIE);
    client_end(c, END_ABANDON);
    while (clients_follow_up(c->rig))
        continue;
    REQUIRE(!c->worker || worker_idle(c->worker));
    worker_free(c->worker);
    free_loans(&c->tensors);
    memset(c->wires + SHARDS, 0, CLIENTS * sizeof(wire));
    c->worker = NULL;
    c->seated = c->failing = false;
    c->batch_count = 0;
}

/* ---- Operations ---- */

static void *lend(client *c, size_t bytes)
{
    loan *l = spare_alloc(sizeof *l);
    *l = (loan){.data = memset(spare_alloc(bytes), 0, bytes), .bytes = bytes};
    list_append(&c->tensors, &l->link);
    return l->data;
}

/* Whole numbers from 1 to 4, which every dtype and most codecs carry exactly. */
static gkv_tensor make_input(client *c, gkv_dtype dtype, uint64_t len, const step *s)
{
    size_t size = dtype_size(dtype), bytes = len * size;
    uint8_t *data = lend(c, bytes);
    for (size_t i = 0; i < min_u64(len, 64); i++) {
        float single = (float)((i + s->value + c->place.rank) % 4 + 1);
        double wide = single;
        if (dtype == GKV_DTYPE_F64)
            memcpy(data + i * size, &wide, size);
        else if (dtypes[dtype].is_float)
            kernels_scalar()->convert(dtype, data + i * size, GKV_DTYPE_F32, &single, 1);
        else
            data[i * size] = (uint8_t)single;
    }
    if (s->flags & OP_NAN && len > 0)
        memset(data + bytes - size, 0xff, size);
    return gkv_tensor_of(dtype, data, len);
}

static bool stream_zeros(void *arg, uint64_t offset_bytes, void *data, size_t len_bytes)
{
    REQUIRE(offset_bytes + len_bytes <= *(const uint64_t *)arg);
    memset(data, 0, len_bytes);
    return true;
}

static bool stream_away(void *arg, uint64_t offset_bytes, void *data, size_t len_bytes)
{
    REQUIRE(offset_bytes + len_bytes <= *(const uint64_t *)arg);
    *((uint64_t *)arg + 1) += hash_bytes(data, len_bytes, offset_bytes);
    return true;
}

static void use_stream(client *c, gkv_op *o)
{
    gkv_tensor *t = o->kind == GKV_PULL ? &o->out : &o->in;
    uint64_t *size_and_digest = lend(c, 2 * sizeof(uint64_t));
    size_and_digest[0] = t->len * dtype_size(t->dtype);
    t->data = NULL;
    o->stream = o->kind == GKV_PULL ? stream_away : stream_zeros;
    o->stream_arg = size_and_digest;
}

#define KINDS(...) kinds((const gkv_op_kind[]){__VA_ARGS__, 0})

static uint32_t kinds(const gkv_op_kind *kind)
{
    return *kind ? 1U << *kind | kinds(kind + 1) : 0;
}

static void add_blocks(client *c, gkv_op *o, gkv_dtype dtype, uint64_t len, const step *s)
{
    uint64_t ranks = max_u64(c->place.size, 1), block = len / ranks;
    bool scatters = o->kind == GKV_REDUCE_SCATTER;
    uint64_t out_len = scatters ? block : block * ranks;
    o->in = make_input(c, dtype, scatters ? block * ranks : block, s);
    o->out = gkv_tensor_of(dtype, lend(c, out_len * dtype_size(dtype)), out_len);
}

static void add_tensors(client *c, gkv_op *o, const sample *like, const step *s)
{
    uint32_t kind = 1U << o->kind;
    gkv_dtype dtype = o->array ? dtypes[like->dtype].accumulator : like->dtype;
    uint64_t len = like->len * (s->flags & OP_LONG && like->len < KIB ? 128 : 1);
    if (kind & KINDS(GKV_PUSH_ROWS, GKV_PULL_ROWS, GKV_SET_ROWS, GKV_DELETE_ROWS)) {
        o->id_count = len > KIB ? 1 : s->value % 32;
        uint64_t *ids = lend(c, o->id_count * sizeof *ids);
        for (size_t i = 0; i < o->id_count; i++)
            ids[i] = (i + c->place.rank) % 13 + (s->value >> 8);
        o->ids = ids;
        len *= o->id_count;
    }
    if (o->flags & GKV_RANGE) {
        o->first = s->value % (len + 1);
        len = (len - o->first) / 2;
    }
    if (kind & KINDS(GKV_REDUCE_SCATTER, GKV_ALLGATHER)) {
        add_blocks(c, o, dtype, len, s);
        return;
    }
    bool sends = kind & KINDS(GKV_INIT, GKV_PUSH, GKV_PUSHPULL, GKV_SET, GKV_ALLREDUCE,
                              GKV_PUSH_ROWS, GKV_SET_ROWS) ||
                 (o->kind == GKV_BROADCAST && (uint32_t)o->root == c->place.rank);
    if (sends && !(s->flags & OP_NO_INPUT))
        o->in = make_input(c, dtype, len, s);
    if (kind & KINDS(GKV_INIT, GKV_PULL, GKV_PUSHPULL, GKV_ALLREDUCE, GKV_BROADCAST, GKV_PULL_ROWS))
        o->out = s->flags & OP_IN_PLACE && o->in.dtype
                     ? o->in
                     : gkv_tensor_of(dtype, lend(c, len * dtype_size(dtype)), len);
    if (s->flags & OP_STREAM)
        use_stream(c, o);
}

static gkv_op make_op(client *c, const step *s)
{
    static const char *const changes[] = {"lr=0.25", "lr=2 eps=1", "momentum=0.5", "beta1=0",
                                          "max_rows=2"};
    const sample *key = &samples[s->with % SAMPLE_COUNT],
                 *other = &samples[s->value % SAMPLE_COUNT];
    gkv_op o = {
        .kind = (s->what + GKV_DELETE_ROWS - 1U) % GKV_DELETE_ROWS + 1,
        .flags = (uint8_t)s->flags,
        .key = key->name,
        .weight = (double)(s->value % 5),
        .newer_than = s->value,
        .priority = (int32_t)(s->value >> 32) % 3,
        .root = (int32_t)(s->value % CLIENTS),
        .array = s->flags & OP_ARRAY ? s->value % (GKV_ARRAY_LAST_PUSH + 1) : 0,
        .max_grad_norm = s->flags & OP_CLIPPED ? 0.5 : 0,
    };
    if (s->flags & OP_BLOCKS && 1U << o.kind & KINDS(GKV_ALLREDUCE, GKV_BROADCAST))
        o.kind = o.kind == GKV_ALLREDUCE ? GKV_REDUCE_SCATTER : GKV_ALLGATHER;
    if (o.kind == GKV_CONFIGURE)
        o.options = changes[s->value % COUNT_OF(changes)];
    else if (1U << o.kind &
             KINDS(GKV_INIT, GKV_SET, GKV_ALLREDUCE, GKV_REDUCE_SCATTER, GKV_INIT_TABLE))
        o.options = (s->flags & OP_OTHER_OPTIONS ? other : key)->options;
    add_tensors(c, &o, s->flags & OP_OTHER_TENSOR ? other : key, s);
    return o;
}

void client_operate(client *c, const step *s)
{
    rig *r = c->rig;
    if (!c->seated)
        return;
    c->batch[c->batch_count++] = make_op(c, s);
    if (s->flags & OP_BATCHED && c->batch_count < COUNT_OF(c->batch))
        return;
    order *o = order_new(c);
    for (loan *l; (l = LIST_POP(&c->tensors, loan, link));)
        list_append(&o->loans, &l->link);
    if (r->outcome_count < COUNT_OF(r->outcomes))
        o->outcome = &r->outcomes[r->outcome_count++];
    fault err;
    gkv_status status =
        request_init(&o->core, c->batch, c->batch_count, sizeof(gkv_op), NULL, &err);
    c->batch_count = 0;
    submit(o, status, &err);
}

/* ---- Calls ---- */

static void make_call(const client *c, uint32_t index, const step *s, op *call)
{
    static const uint8_t types[CALL_COUNT] = {
        [CALL_LEAVE] = FRAME_LEAVE,
        [CALL_LIST] = FRAME_LIST,
        [CALL_JOBS] = FRAME_JOBS,
        [CALL_SUMMARIZE] = FRAME_SUMMARIZE,
        [CALL_SCAN] = FRAME_SCAN,
        [CALL_MEND] = FRAME_MEND,
        [CALL_EVICT] = FRAME_EVICT,
        [CALL_DROP] = FRAME_DROP,
        [CALL_CUT] = FRAME_CUT,
        [CALL_AWAIT] = FRAME_AWAIT,
        [CALL_CATALOG] = FRAME_CATALOG,
        [CALL_VERIFY] = FRAME_VERIFY,
        [CALL_LOAD] = FRAME_LOAD,
        [CALL_INSTALL] = FRAME_INSTALL,
        [CALL_PRUNE] = FRAME_PRUNE,
        [CALL_REPORT] = FRAME_REPORT,
        [CALL_BEGIN_WRITE] = FRAME_BEGIN_WRITE,
        [CALL_CONFIRM] = FRAME_CONFIRM,
        [CALL_ESTABLISH] = FRAME_ESTABLISH,
        [CALL_CHANGES] = FRAME_CHANGES,
    };
    const sample *key = &samples[s->with % SAMPLE_COUNT];
    uint64_t id = key_id(key->name);
    frame *f = &call->call.frame;
    writer *body = &call->call.body;
    *f =
        (frame){types[s->what % CALL_COUNT], .flags = (s->flags ^ FLAG_WANT) & FLAG_WANT, .key = id,
                .version = s->value, .birth = c->rig->births[id % COUNT_OF(c->rig->births)]};
    generation g = {1, s->value % 4};
    switch (f->type) {
    case FRAME_LIST:
        put_u64(body, id);
        put_u64(body, s->value);
        put_text(body, s->with ? key->name : "*");
        break;
    case FRAME_JOBS:
        put_text(body, "");
        break;
    case FRAME_REPORT:
        put_text(body, c->job);
        break;
    case FRAME_BEGIN_WRITE:
        f->flags = s->value % 2 ? FLAG_EXCLUSIVE : 0;
        break;
    case FRAME_CONFIRM:
        put_confirmation(body, &(confirmation){1, s->with % 2, (uint32_t)s->value});
        break;
    case FRAME_ESTABLISH:
        f->job_birth = 1;
        call->call.one_way = true;
        break;
    case FRAME_SUMMARIZE:
        call->call.shard = place_home(worker_layout(c->worker), id);
        f->len_elems = (uint32_t)min_u64(key->len, index + 5);
        put_f64(body, 0);
        put_f64(body, (double)s->value);
        break;
    case FRAME_SCAN:
        f->len_elems = (uint32_t)s->value;
        f->offset = s->value >> 32;
        break;
    case FRAME_CHANGES:
        f->array = s->value % 2;
        f->len_elems = (uint8_t)(s->value >> 1);
        f->version = (uint8_t)(s->value >> 9);
        f->offset = s->value >> 32;
        break;
    case FRAME_EVICT:
        put_u32(body, (uint32_t)s->value);
        put_text(body, "a reason");
        break;
    case FRAME_INSTALL:
        put_generation(body, g);
        put_u64(body, c->place.run | 1);
        put_u8(body, s->with % 2);
        break;
    case FRAME_PRUNE:
        put_generation(body, g);
        put_generation(body, (generation){1, g.sequence + s->with % 2});
        break;
    default:
        put_generation(body, g);
    }
}

/* What a checkpoint and a restore do to the worker. */
static void rewind_worker(client *c)
{
    writer saved = {0};
    worker_put_residuals(c->worker, &saved);
    worker_rewind(c->worker);
    reader r = reader_of(saved.data, saved.len);
    fault err;
    if ((saved.failed ? fault_no_memory(&err) : worker_get_residuals(c->worker, &r, &err)) !=
        GKV_OK)
        note_failure(c, &err);
    writer_fini(&saved);
}

static void on_left(order *o)
{
    worker *w = o->client->worker;
    if (worker_relay_idle(w))
        worker_say_goodbye(w);
}

void client_call(client *c, const step *s)
{
    call_kind kind = s->what % CALL_COUNT;
    if (kind == CALL_REGROUP && c->join_flags & JOIN_HOSTED)
        return; /* a run with hosts keeps its ranks */
    bool needs_rest = kind == CALL_LEAVE || kind == CALL_REGROUP || kind == CALL_REWIND;
    if (!c->seated || (needs_rest && (!c->place.run || !worker_idle(c->worker))))
        return;
    c->seated = kind != CALL_LEAVE && kind != CALL_REGROUP;
    c->place.regrouped = kind == CALL_REGROUP;
    if (kind == CALL_REWIND)
        rewind_worker(c);
    else if (kind == CALL_REGROUP)
        call_shards(c, 1, make_application, s, on_admitted);
    else
        call_shards(c, rig_shards(c->rig), make_call, s, kind == CALL_LEAVE ? on_left : NULL);
}

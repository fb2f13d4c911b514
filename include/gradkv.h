/* gradkv: a parameter server for training over ordinary networks.
 *
 * A worker opens a job, declares its tensors, then trades gradients for weights:
 *
 *     gkv *kv;
 *     gkv_tensor weights = GKV_F32(w, n), gradient = GKV_F32(g, n);
 *     if (gkv_open(&kv, "optimizer=sgd lr=0.05") != GKV_OK)
 *         die(gkv_error());
 *     gkv_init(kv, "w", weights, "shape=784x10");
 *     for (int step = 0; step < steps; step++) {
 *         backward(w, g);
 *         gkv_pushpull(kv, "w", gradient, weights);
 *     }
 *     gkv_close(kv);
 *
 * The same program runs against servers, or with none in allreduce mode. This header reads from the
 * simple to the general: errors, tensors, connections, keys, tables, collectives, batches,
 * checkpoints, publications, inspection, a job's servers.
 *
 * Threads. Any thread may make any call, at the same time as others, except that nothing may
 * overlap gkv_close() of the same connection or gkv_request_free() of the same request.
 *
 * The library is a guest. It never exits, raises SIGPIPE, installs a signal handler or changes a
 * setting of the process. Hooks aside, it keeps no pointer of yours after the call or request has
 * completed. */
#ifndef GRADKV_H
#define GRADKV_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GKV_VERSION "0.1.0"

/* The version of the library that is running, which may be newer than GKV_VERSION. */
const char *gkv_version(void);

/* ---- Errors --------------------------------------------------------------------------------- */

/* Later versions may add values: treat one that you do not know as a failure. */
typedef enum gkv_status {
    GKV_OK = 0,

    /* The call was refused and changed nothing. */
    GKV_E_INVALID = 1,     /* a bad argument or option */
    GKV_E_NOT_FOUND = 2,   /* no such key, job or rank */
    GKV_E_EXISTS = 3,      /* the job exists, and if_exists=fail */
    GKV_E_MISMATCH = 4,    /* a dtype, size or option differs from the key's or another rank's */
    GKV_E_UNSUPPORTED = 5, /* this mode, role or version cannot do that */
    GKV_E_DENIED = 6,      /* authentication failed, or the credential does not allow it */
    GKV_E_BUSY = 7,        /* not during a live run, or another's write or version */
    GKV_E_MEMORY = 8,      /* out of memory here, or over a server's limit or quota */

    /* Something happened on the way. */
    GKV_E_PENDING = 9,      /* gkv_wait() ran out of time; the request goes on */
    GKV_E_TIMEOUT = 10,     /* connect_timeout or stall_timeout passed */
    GKV_E_LOST = 11,        /* a rank or server died, froze, was cut off or left too early */
    GKV_E_ABORTED = 12,     /* a rank or an operator ended the run */
    GKV_E_INTERRUPTED = 13, /* the `interrupted` hook or gkv_cancel() ended the wait */
    GKV_E_DATA = 14,        /* stored data is missing or was caught in the middle of a round */
    GKV_E_PROTOCOL = 15,    /* the peer does not speak gradkv, or broke the protocol */
    GKV_E_SYSTEM = 16,      /* the operating system refused something */
} gkv_status;

/* Why the calling thread's last failed call failed: one line of UTF-8 that names the thing, the
 * values and, where there is one, the remedy. Valid until the thread's next call. */
const char *gkv_error(void);

/* The constant's name, such as "GKV_E_LOST". */
const char *gkv_status_name(gkv_status status);

/* ---- Tensors -------------------------------------------------------------------------------- */

typedef enum gkv_dtype {
    GKV_DTYPE_NONE = 0,
    GKV_DTYPE_F32 = 1,
    GKV_DTYPE_F64 = 2,
    GKV_DTYPE_F16 = 3,
    GKV_DTYPE_BF16 = 4,
    GKV_DTYPE_I8 = 5,
    GKV_DTYPE_U8 = 6,
    GKV_DTYPE_I32 = 7,
    GKV_DTYPE_I64 = 8,
    GKV_DTYPE_BOOL = 9, /* one byte, 0 or 1 */
} gkv_dtype;

const char *gkv_dtype_name(gkv_dtype dtype); /* "f32"; NULL for what is not a dtype */
size_t gkv_dtype_size(gkv_dtype dtype);      /* in bytes; 0 for what is not a dtype */

/* A view of your memory: `len` contiguous elements, aligned for their type. An input is only
 * read. */
typedef struct gkv_tensor {
    void *data;
    uint64_t len;
    gkv_dtype dtype;
} gkv_tensor;

static inline gkv_tensor gkv_tensor_of(gkv_dtype dtype, const void *data, uint64_t len)
{
    gkv_tensor tensor = {(void *)data, len, dtype};
    return tensor;
}

#define GKV_F32(data, len) gkv_tensor_of(GKV_DTYPE_F32, data, len)
#define GKV_F64(data, len) gkv_tensor_of(GKV_DTYPE_F64, data, len)
#define GKV_F16(data, len) gkv_tensor_of(GKV_DTYPE_F16, data, len)
#define GKV_BF16(data, len) gkv_tensor_of(GKV_DTYPE_BF16, data, len)
#define GKV_I8(data, len) gkv_tensor_of(GKV_DTYPE_I8, data, len)
#define GKV_U8(data, len) gkv_tensor_of(GKV_DTYPE_U8, data, len)
#define GKV_I32(data, len) gkv_tensor_of(GKV_DTYPE_I32, data, len)
#define GKV_I64(data, len) gkv_tensor_of(GKV_DTYPE_I64, data, len)
#define GKV_BOOL(data, len) gkv_tensor_of(GKV_DTYPE_BOOL, data, len)

/* As a gradient: take part in the round and contribute nothing. */
#define GKV_NO_TENSOR gkv_tensor_of(GKV_DTYPE_NONE, NULL, 0)

#define GKV_MAX_DIMS 16
#define GKV_MAX_KEY_BYTES 1024 /* a key is a UTF-8 name */
#define GKV_MAX_JOB_BYTES 255
#define GKV_MAX_RANKS 4096

/* An integer key is its decimal spelling. The text lasts until the end of the enclosing block. In
 * C++, call the function with an array of your own. */
#define GKV_INT_KEY(number) gkv_int_key((char[24]){0}, number)
const char *gkv_int_key(char text[24], int64_t number);

/* ---- Connections ---------------------------------------------------------------------------- */

/* One process's place in one job. A process may have several. */
typedef struct gkv gkv;

/* Joins a job, and returns when all of its ranks have. Servers and ranks may start in any order.
 *
 * `options` is NULL or `name=value` pairs separated by spaces. A value may be in single or double
 * quotes, and in double quotes a backslash escapes the next character. An option that is not given
 * comes from GRADKV_<NAME> in the environment, then from the launcher (torchrun, mpirun, srun and
 * others), then from its default. Options of keys set the defaults of this connection's keys. */
gkv_status gkv_open(gkv **kv, const char *options);

/* Finishes this rank's requests and the versions that it publishes, leaves the run and frees `kv`,
 * whatever the result. In allreduce and hybrid mode it serves the other ranks until they close too.
 * Returns the run's failure, if it failed. Accepts NULL.
 *
 * In the child of a fork(), every other call on `kv` fails, and this one only closes the child's
 * copies of the sockets. Until the child does so or execs, the parent's death is noticed after
 * `timeout` and not at once. */
gkv_status gkv_close(gkv *kv);

int gkv_rank(const gkv *kv);         /* -1 for an observer */
int gkv_size(const gkv *kv);         /* 0 for an observer */
const char *gkv_mode(const gkv *kv); /* "ps", "allreduce" or "hybrid" */
const char *gkv_job(const gkv *kv);  /* "" for an observer that has no job */
bool gkv_resumed(const gkv *kv);     /* whether the job held keys when it was opened */
bool gkv_joined_late(const gkv *kv); /* whether a gkv_regroup() let it into a live run */

/* GKV_OK while the run lives. Once it has failed, why it did: every request then fails in the same
 * way, and all that is left to do is gkv_close().
 *
 * But an observer that has lost a server connects again in its next call outside a callback, which
 * may block for `connect_timeout`, even in gkv_submit(). No request is repeated. If the job was
 * lost or replaced meanwhile, the next write or wait for a version fails, once, with GKV_E_DATA. */
gkv_status gkv_health(gkv *kv);

/* Ends the run for every rank, with `why` in their error. Completes all of this rank's requests.
 * Call it before gkv_close() when the worker gives up, so that the run does not count as clean. */
gkv_status gkv_abort(gkv *kv, const char *why);

/* The same, but under on_loss=continue only this rank goes, and the others take it as lost. */
gkv_status gkv_abandon(gkv *kv, const char *why);

typedef enum gkv_log_level {
    GKV_LOG_ERROR = 1,
    GKV_LOG_WARN = 2,
    GKV_LOG_INFO = 3,
    GKV_LOG_DEBUG = 4,
} gkv_log_level;

/* Any member may be NULL. Neither hook may call the library. */
typedef struct gkv_hooks {
    size_t size; /* sizeof(gkv_hooks) */
    void *arg;

    /* Takes the lines that would go to standard error, on any thread. */
    void (*log)(void *arg, gkv_log_level level, const char *line);

    /* Asked ten times a second by a blocked call, on the caller's thread. If it says true,
     * gkv_wait() returns GKV_E_INTERRUPTED and the request goes on; any other call aborts the run,
     * since it must give your buffers back, and returns GKV_E_INTERRUPTED. */
    bool (*interrupted)(void *arg);
} gkv_hooks;

gkv_status gkv_open_with(gkv **kv, const char *options, const gkv_hooks *hooks);

/* ---- Keys ----------------------------------------------------------------------------------- */

/* These calls block. After a failure, inputs are untouched unless they are also outputs, and
 * outputs hold an unspecified mix of old and new elements. One rank's calls on one key take effect
 * in the order it made them; ranks may use different keys in different orders. */

/* Declares a key. If it is new it gets rank 0's `value`; if it exists it is kept; either way
 * `value` then holds what is stored. Rank 0 waits for nobody, and other ranks wait for rank 0.
 *
 * `options` are the key's, such as "shape=784x10 optimizer=adam lr=1e-3". A declaration that
 * differs from the first fails with GKV_E_MISMATCH, and fails the run if there are other ranks. */
gkv_status gkv_init(gkv *kv, const char *key, gkv_tensor value, const char *options);

/* Contributes to the key's next round: a rank's n-th push belongs to round n. When every rank has
 * pushed, the reduced value is the optimizer's gradient, or with no optimizer the key's new value.
 *
 * Does not wait for other ranks. While the key's previous round is open it keeps a copy, and only
 * beyond 256 MiB of copies does it wait. */
gkv_status gkv_push(gkv *kv, const char *key, gkv_tensor gradient);

/* Reads the key, after the round of this rank's last push. A read never mixes rounds. */
gkv_status gkv_pull(gkv *kv, const char *key, gkv_tensor out);

/* Pushes and pulls in one round trip, with the result streaming back while the gradient still goes
 * out. This is the fast path. `gradient` and `out` may be the same memory. */
gkv_status gkv_pushpull(gkv *kv, const char *key, gkv_tensor gradient, gkv_tensor out);

/* Replaces the key's value exactly and keeps its optimizer state, or creates the key. It involves
 * no other rank, so keep it apart from their sets and pushes of the key, by a barrier if you
 * must. */
gkv_status gkv_set(gkv *kv, const char *key, gkv_tensor value);

/* Removes the key. It involves no other rank. */
gkv_status gkv_delete(gkv *kv, const char *key);

/* Changes numeric hyperparameters, such as "lr=1e-4", from this rank's next round of the key, with
 * no round trip. A table's max_rows changes at once. Where ranks disagree, the lowest rank wins and
 * a warning says so. */
gkv_status gkv_configure(gkv *kv, const char *key, const char *options);

/* ---- Tables --------------------------------------------------------------------------------- */

/* A table is a key that maps any 64-bit id to a row of `dim` f32 values, and is spread over all the
 * servers. A row that has not been written is a function of the table's seed and its id, and takes
 * no memory. Rounds, gkv_configure() and gkv_delete() work as for any key.
 *
 * In these calls `ids` may come in any order, repeat or be none, and the tensor has one row for
 * each. */

#define GKV_MAX_TABLE_DIM 65536
#define GKV_MAX_IDS (1 << 24) /* in one operation */

/* Declares a table, as gkv_init() does a tensor. `options` must give `dim`, as in
 * "dim=64 init=normal scale=0.01 seed=1 optimizer=adagrad lr=0.1". */
gkv_status gkv_init_table(gkv *kv, const char *table, const char *options);

/* Reads rows, after the round of this rank's last push. */
gkv_status gkv_pull_rows(gkv *kv, const char *table, const uint64_t *ids, size_t count,
                         gkv_tensor out);

/* Contributes to the table's next round, as gkv_push() does. The gradients of a repeated id are
 * summed. The round updates only the rows that some rank pushed; a mean is over all ranks. */
gkv_status gkv_push_rows(gkv *kv, const char *table, const uint64_t *ids, size_t count,
                         gkv_tensor gradients);

/* Replaces rows exactly and keeps their optimizer state. Of a repeated id, the last row wins. It
 * involves no other rank. If a server refuses it for want of memory, the others may have stored
 * theirs. */
gkv_status gkv_set_rows(gkv *kv, const char *table, const uint64_t *ids, size_t count,
                        gkv_tensor rows);

/* Makes rows as if they had never been written. It involves no other rank. */
gkv_status gkv_delete_rows(gkv *kv, const char *table, const uint64_t *ids, size_t count);

/* Reads the next of the stored rows, exactly and in no set order. Start with `*cursor` 0. `*count`
 * says how many `ids` and `rows` have room for, and becomes how many they got: fewer only at the
 * end. `rows` may be GKV_NO_TENSOR. On a busy table a scan spans rounds, and gives each row that is
 * stored all the while exactly once. */
gkv_status gkv_scan_rows(gkv *kv, const char *table, uint64_t *cursor, uint64_t *ids, size_t *count,
                         gkv_tensor rows);

/* What brings a copy of a table up to date. Later versions add members at its end. */
typedef struct gkv_changes {
    const uint64_t *ids; /* of the rows to store; they ascend */
    const float *rows;   /* exact, and `dim` values for each */
    size_t count, dim;
    const uint64_t *deleted; /* to remove, where the copy has them; ascending, and not in `ids` */
    size_t deleted_count;
    const char *cursor; /* for the next call, on any connection: under 64 letters, digits and '-' */
    bool complete;      /* these are all the rows, so the copy must drop any other */
} gkv_changes;

enum { GKV_IDS_ONLY = 1 << 0 }; /* `rows` is NULL */

/* Reads the rows that were pushed or set, and the ids that were deleted, evicted or expired, since
 * the call that gave the cursor `since`. With NULL or "0" it gives every row. So it does if the
 * servers cannot tell what has changed, as after a restore or a restart. It may span rounds, as a
 * scan does, and what changes meanwhile comes again with the next call. */
gkv_status gkv_table_changes(gkv *kv, const char *table, const char *since, uint32_t flags,
                             gkv_changes **changes);
void gkv_changes_free(gkv_changes *changes); /* accepts NULL */

/* A tool moves a whole table between runs like this. gkv_stat() gives its `options`, `version`,
 * `steps` and `arrays`, and gkv_scan_rows() its ids and weights. GKV_PULL_ROWS with `array` set to
 * GKV_ARRAY_STATE_0 and so on then reads those rows' optimizer state, exactly. To write it all,
 * call gkv_init_table(), gkv_set_rows(), GKV_SET_ROWS with each array, and last gkv_set_counts().
 *
 * A state has `dim` values for a row, as the weights have. Under `rowwise` its one value is
 * repeated when read, and the first is taken when set. So is GKV_ARRAY_LAST_PUSH, which must be set
 * last. Setting the state of a row that is not stored does nothing. Only checkpoints keep the order
 * of eviction and the ids that await admission. */

/* ---- Collectives ---------------------------------------------------------------------------- */

/* These store nothing and need no init. Calls are matched by name, apart from the names of keys: a
 * rank's n-th call with a name meets every other rank's n-th. They work in every mode. */

/* Reduces `data` in place over all ranks. `options` is NULL or sets reduce, codecs, zstd, priority
 * and a shape for the ranks to compare; the connection's defaults for keys do not apply. Beside the
 * reductions of keys there are product, and for integers and bools and, or and xor. */
gkv_status gkv_allreduce(gkv *kv, const char *name, gkv_tensor data, const char *options);

/* The same, but only the root's `data` is overwritten. */
gkv_status gkv_reduce(gkv *kv, const char *name, gkv_tensor data, int root, const char *options);

/* Copies the root's `data` over everybody else's. Under on_loss=continue, if the root goes before
 * it has sent it all, the call fails on every rank with GKV_E_LOST and the run goes on. */
gkv_status gkv_broadcast(gkv *kv, const char *name, gkv_tensor data, int root);

/* In these two, `all` has a block for each rank, in rank order, and `own` is the size of one. It
 * may be this rank's block in `all`, and must not overlap it otherwise.
 *
 * The first reduces `all` over the ranks, and gives each its block of the result. It takes the
 * options of gkv_allreduce(), but for pull_codec. The second puts every rank's `own` in its place.
 * If a rank drains or has been lost, that fails with GKV_E_LOST and the run goes on. */
gkv_status gkv_reduce_scatter(gkv *kv, const char *name, gkv_tensor all, gkv_tensor own,
                              const char *options);
gkv_status gkv_allgather_into(gkv *kv, const char *name, gkv_tensor own, gkv_tensor all);

/* A rank's n-th send with a name to another meets that one's n-th receive from it, of the same
 * dtype and length. Both return once it has arrived. Without servers, and in hybrid mode, it goes
 * straight there. */
gkv_status gkv_send(gkv *kv, const char *name, gkv_tensor data, int to);
gkv_status gkv_receive(gkv *kv, const char *name, gkv_tensor out, int from);

/* Sends in[r] to each rank r, and receives out[r] from it. GKV_NO_TENSOR leaves a transfer out,
 * which both its ranks must do. So it also scatters, and gathers into the caller's tensors. */
gkv_status gkv_all_to_all(gkv *kv, const char *name, const gkv_tensor *in, const gkv_tensor *out);

/* A list that a call made for you; see "Inspection" below. */
typedef struct gkv_list gkv_list;

/* Collects each rank's `data`, of any length and dtype, in rank order: read `*parts` with
 * gkv_list_tensor(). gkv_gather() gives the list to the root, and NULL to the others. The part of a
 * rank that drains, or that the run has gone on without, is empty. */
gkv_status gkv_gather(gkv *kv, const char *name, gkv_tensor data, int root, gkv_list **parts);
gkv_status gkv_allgather(gkv *kv, const char *name, gkv_tensor data, gkv_list **parts);

/* Returns when every rank has called it. By then the servers have each rank's earlier pushes and
 * sets, except those that wait behind an open round of their key. */
gkv_status gkv_barrier(gkv *kv);

/* For a rank that has run out of data: after its last push, rounds and collectives go on without
 * it. Returns when every rank has called it, and then all take part again. It first waits for a
 * collective gkv_publish() that is under way; a GKV_DRAIN in gkv_submit() is then GKV_E_BUSY. */
gkv_status gkv_drain(gkv *kv);

/* Drains, and under on_loss=continue then waits until there are `min_workers`, admits the workers
 * that wait in gkv_open() and gives out ranks: read gkv_rank() and gkv_size() again. The members
 * keep their order. No other call on `kv` may overlap it. Not in allreduce mode. */
gkv_status gkv_regroup(gkv *kv);

/* ---- Batches and requests ------------------------------------------------------------------- */

typedef enum gkv_op_kind {
    GKV_INIT = 1,     /* in, options; out, if given, gets the stored value */
    GKV_PUSH = 2,     /* in */
    GKV_PULL = 3,     /* out */
    GKV_PUSHPULL = 4, /* in, out */
    GKV_SET = 5,      /* in; options, used only if it creates the key */
    GKV_DELETE = 6,
    GKV_CONFIGURE = 7, /* options */
    GKV_ALLREDUCE = 8, /* in, options; out unless this rank does not want the result */
    GKV_BROADCAST = 9, /* root; in at the root, out elsewhere; options: shape, zstd, priority */
    GKV_BARRIER = 10,  /* no key */
    GKV_DRAIN = 11,    /* no key */

    /* For tables. All that is said here of inits, pushes, pulls and sets holds for these too, but
     * that they take no stream and no GKV_RANGE. */
    GKV_INIT_TABLE = 12,  /* options */
    GKV_PUSH_ROWS = 13,   /* ids, in */
    GKV_PULL_ROWS = 14,   /* ids, out */
    GKV_SET_ROWS = 15,    /* ids, in */
    GKV_DELETE_ROWS = 16, /* ids; it counts as a set */

    GKV_REDUCE_SCATTER = 17, /* in, out, options */
    GKV_ALLGATHER = 18,      /* in, out; as gkv_allgather_into() */
    GKV_SEND = 19,           /* root, which is the receiver; in; out if that is this rank */
    GKV_RECEIVE = 20,        /* root, which is the sender; out */
} gkv_op_kind;

enum {
    /* Push, pushpull, reductions: `weight` counts, where otherwise it is 1. A sum is sum(w g), a
     * mean is sum(w g) / sum(w), and a round whose weights are all 0 changes nothing. */
    GKV_WEIGHTED = 1 << 0,
    /* Push, pushpull: the round changes nothing, whatever other ranks push. */
    GKV_SKIP = 1 << 1,
    /* Push: complete as gkv_push() does, once `in` is sent or copied, and not when the round
     * closes. The result then tells nothing of the round. */
    GKV_DETACH = 1 << 2,
    /* Pull: wait until the key's version is above `newer_than`. */
    GKV_NEWER = 1 << 3,
    /* Pull: read only the `out.len` elements from `first` on. */
    GKV_RANGE = 1 << 4,
    /* Pull: accept what a failed run left in the middle of a round. */
    GKV_ALLOW_TORN = 1 << 5,
    /* Pull of rows: `out` holds what an earlier pull of these ids gave, whose result had the
     * version `newer_than`, so only rows that may have changed need to come. That pull must have
     * been on this connection, since the last restore and the table's creation. */
    GKV_CHANGED = 1 << 6,
    /* Push of rows, with no tensor: the batch did not use the table. The weight counts in the mean,
     * as with no ids, but a round to which no rank brings a tensor is not an update or a step. */
    GKV_UNUSED = 1 << 7,
};

/* Stands in for the memory of a tensor too large to hold: fills `data` for an init or set, and
 * takes it for a pull. Pieces come in any order, and a pull may deliver a piece again, newer. It
 * runs where callbacks do. Returning false fails the request with GKV_E_SYSTEM. */
typedef bool (*gkv_stream_fn)(void *arg, uint64_t offset_bytes, void *data, size_t len_bytes);

/* The arrays of a key. All but the value are f32 for f16 and bf16 keys, and appear with the first
 * update that needs them. They are for tools that move a job, such as `gradkv dump`. */
typedef enum gkv_array {
    GKV_ARRAY_VALUE = 0,    /* setting it drops the next two */
    GKV_ARRAY_MASTER = 1,   /* the optimizer's weights, where the value is coarser */
    GKV_ARRAY_RESIDUAL = 2, /* of the pull_codec */
    GKV_ARRAY_STATE_0 = 3,  /* the optimizer's state */
    GKV_ARRAY_STATE_1 = 4,
    GKV_ARRAY_STATE_2 = 5,
    GKV_ARRAY_LAST_PUSH = 6, /* under expire_after: the table's steps then, modulo 2^24 */
} gkv_array;

/* One operation. Zero the members that you do not use, as a designated initializer does: later
 * versions add members at the end, where zero keeps today's meaning. */
typedef struct gkv_op {
    gkv_op_kind kind;
    uint32_t flags;
    const char *key;
    gkv_tensor in;
    gkv_tensor out;
    const char *options;
    double weight;
    uint64_t newer_than;
    uint64_t first;
    int32_t priority; /* added to the key's; larger goes first */
    int32_t root;
    gkv_stream_fn stream; /* used in place of the tensor's `data` */
    void *stream_arg;
    uint32_t array;      /* set, pull: a gkv_array */
    const uint64_t *ids; /* of a table's rows; borrowed as an input is */
    size_t id_count;
    double max_grad_norm; /* push, pushpull: see gkv_submit(); 0 for no clipping */
} gkv_op;

#define GKV_MAX_BATCH (1 << 20)

typedef struct gkv_request gkv_request;

/* The next two calls go through these, which learn the size of gkv_op that you compiled with. */
gkv_status gkv_submit_sized(gkv *kv, const gkv_op *ops, size_t count, size_t op_size,
                            gkv_request **submitted);
gkv_status gkv_execute_sized(gkv *kv, const gkv_op *ops, size_t count, size_t op_size,
                             gkv_request **completed);

/* Starts `count` operations as one request. It waits only if it is an observer's that must first
 * connect again, or ask whether a job that could not be read is in order now.
 *
 * `ops` and their strings are copied. Their tensors are borrowed until the request completes: do
 * not write to an input, touch an output or free either before then. An accepted request completes
 * exactly once, and must be freed. If the call fails, there is no request.
 *
 * - Inits share a batch only with inits, and deletes with deletes. A barrier or drain goes alone.
 * - Several pushes of one key are reduced here and count as one, with the first one's weight.
 * - If a tensor does not fit its key, the request fails before any of it is pushed. Its sets may
 *   have created the keys that were missing.
 * - If a gradient for an optimizer is not finite, or is beyond its codec's range, the round of
 *   every key that the request pushes is skipped.
 * - The pushes that have a `max_grad_norm` are clipped together: if the norm of all their reduced
 *   gradients is above it, those are scaled down to it. Every rank must give the same limit and the
 *   same keys, which are dense and synchronous and have an optimizer. INFINITY only measures.
 * - Keys that are always written by the same batch of keys, and are pulled in one batch, come from
 *   the same write.
 */
static inline gkv_status gkv_submit(gkv *kv, const gkv_op *ops, size_t count,
                                    gkv_request **submitted)
{
    return gkv_submit_sized(kv, ops, count, sizeof(gkv_op), submitted);
}

/* Submits and waits, which is quicker than doing so in two calls. `completed` may be NULL;
 * otherwise, on success, it gets the request, for its results. */
static inline gkv_status gkv_execute(gkv *kv, const gkv_op *ops, size_t count,
                                     gkv_request **completed)
{
    return gkv_execute_sized(kv, ops, count, sizeof(gkv_op), completed);
}

#define GKV_FOREVER (-1.0)

/* Waits for the request and returns its status, with its message in gkv_error(). A timeout of 0
 * polls. After GKV_E_PENDING the request goes on and still owns its tensors: wait again, or take
 * them back with gkv_abort(). You may wait again for a completed request, even after you have
 * called gkv_close(). */
gkv_status gkv_wait(gkv_request *request, double timeout_s);

/* Has `callback` run once, when the request completes: at once on this thread if it has, and
 * otherwise on the library's thread or on one that is blocked in a call on the same connection.
 * The callback may submit, poll, and free requests. It must be quick, and calls that would block
 * fail there. A request takes one callback. */
typedef void (*gkv_callback)(void *arg, gkv_request *request, gkv_status status);
gkv_status gkv_on_complete(gkv_request *request, gkv_callback callback, void *arg);

/* Makes the request's pulls that still wait for a newer version fail, within a second, with
 * GKV_E_INTERRUPTED. Other operations cannot be taken back. gkv_close() does this to all. */
void gkv_cancel(gkv_request *request);

/* What became of one operation. */
typedef struct gkv_result {
    uint64_t version;   /* of the key, after the operation; it counts the key's updates */
    const int *skipped; /* the ranks that made the round change nothing, ascending */
    size_t skipped_count;
    bool overflowed;  /* some elements kept their old state, as the update was not finite */
    bool created;     /* this init or set made the key */
    double grad_norm; /* under max_grad_norm: before clipping, or NaN if the round was skipped */
} gkv_result;

/* The result of the index-th operation, or NULL unless the request has completed well. */
const gkv_result *gkv_request_result(gkv_request *request, size_t index);

/* Gives up the handle. A request that has not completed goes on, still borrows its tensors and
 * still runs its callback. Accepts NULL. */
void gkv_request_free(gkv_request *request);

/* ---- Checkpoints ---------------------------------------------------------------------------- */

/* These need a named job, and a data directory on every server or, in allreduce mode, on every
 * rank. All ranks call them, and no other call on `kv` may overlap them.
 *
 * After a run that failed, gkv_open() itself rolls the keys back to the newest checkpoint. */

/* Finishes all requests, and takes one snapshot of every key with its optimizer's state, the
 * codecs' residuals, and the workers' own `state`. Ranks that give the same `replica_set` have the
 * same state, so only the lowest one's is kept. Older checkpoints beyond `keep_checkpoints` are
 * then removed.
 *
 * With `written` NULL, it returns once the checkpoint will survive a crash. Otherwise it returns as
 * soon as the snapshot is taken and `state` is copied, with a request that completes at that point.
 * If a checkpoint fails, the run goes on, and the ones before it stay. Between runs, an observer
 * may take one too, with no state. */
gkv_status gkv_checkpoint(gkv *kv, const void *state, size_t len_bytes, int replica_set,
                          gkv_request **written);

/* Rewinds all of that to the newest checkpoint that can be read, with a warning for each that
 * cannot. `*state` is NULL if there is none, and otherwise a list of one u8 tensor: this rank's
 * state, or for a rank that was not there, that of replica set 0. Pull the keys again afterwards.
 * Keys that the checkpoint lacks are deleted, unless they have never been updated.
 *
 * A newcomer to a live run may start as the others did: before its first push or collective, one
 * call involves nobody and rewinds nothing. It gives the state that the members last checkpointed
 * or restored, or NULL. */
gkv_status gkv_restore(gkv *kv, gkv_list **state);

typedef struct gkv_checkpoint_info {
    const char *id;      /* an observer reads its keys by opening with checkpoint=ID */
    const char *problem; /* "" if it is whole */
    int64_t time_s;      /* since 1970 */
    uint64_t bytes;      /* on the servers' disks */
    bool damaged;        /* its problem is not just that it was never finished */
} gkv_checkpoint_info;

/* Lists the job's checkpoints, the newest first. With `verify`, the servers read all of them. Any
 * rank or observer may call this alone. */
gkv_status gkv_checkpoints(gkv *kv, bool verify, gkv_list **checkpoints);

const gkv_checkpoint_info *gkv_list_checkpoint(const gkv_list *list, size_t index);

/* ---- Publications --------------------------------------------------------------------------- */

/* A publication carries a model's weights to readers that come and go. It is a named set of tensors
 * in a job on servers, in versions that count from 1, never change and appear whole or not at all.
 * Only what differs from the last version travels, exactly. It stands outside the job's runs and
 * checkpoints, and a server that has a data directory writes each version there before it counts.
 *
 * Publishers and followers have connections of their own, which they make again when they are lost.
 * So neither a failure nor an interruption of these calls harms a run, unless it is collective. */

#define GKV_MAX_PUBLICATIONS 1024 /* of a job */
#define GKV_MAX_PUBLISHED_TENSORS (1 << 20)
#define GKV_MAX_NOTE_BYTES (16 << 20)

/* By custom, a U8 tensor whose name begins so is a file, such as a model's config.json. */
#define GKV_FILE_PREFIX ".gradkv/files/"

/* Of a dtype as safetensors spells it, such as "BF16" or "F8_E4M3"; 0 for any other text. */
unsigned gkv_element_bits(const char *dtype);

/* A tensor, or a box of it: in each dimension, `extent` indices from `start` on. Both are NULL for
 * the whole tensor, as they must be where an element is less than a byte. */
typedef struct gkv_named_tensor {
    const char *name;
    const char *dtype; /* as in gkv_element_bits() */
    uint32_t ndim;
    const uint64_t *shape; /* of the whole tensor */
    const uint64_t *start, *extent;
    const void *data; /* the box's elements, in row-major order */
} gkv_named_tensor;

enum {
    /* Every rank of the run calls it, each with the boxes that it has. Together they must cover
     * each tensor once, though of a box that several give, the lowest rank's is taken. So is its
     * note. */
    GKV_COLLECTIVE = 1 << 0,
    /* Keep no copy to compare the next version with, which then sends all that has changed in full.
     * The tensors are borrowed until the version is complete. */
    GKV_ONCE = 1 << 1,
};

/* Makes the next version. A worker may, at any time, and so may an observer with the write role.
 * Tensors may be added, dropped and reshaped. Those with the same data are tied, and travel once.
 * The connection keeps a copy of them, until it closes. If another publisher begins a version of
 * the name meanwhile, this one fails with GKV_E_BUSY.
 *
 * With `published` NULL it returns when readers can have the version, and gives its number unless
 * `version` is NULL. Otherwise it returns as soon as the tensors have been read, with a request
 * whose one result has the number. It first waits for this connection's last version of the name.
 */
gkv_status gkv_publish(gkv *kv, const char *name, const gkv_named_tensor *tensors, size_t count,
                       const void *note, size_t note_bytes, uint32_t flags, uint64_t *version,
                       gkv_request **published);

/* Removes a publication. Its followers keep what they have, and wait for it to be made again. */
gkv_status gkv_unpublish(gkv *kv, const char *name);

/* A reader of one publication. It keeps a copy of its own, and never writes to the caller's tensors
 * but in gkv_follower_apply(). Calls on one follower must not overlap. */
typedef struct gkv_follower gkv_follower;

/* The indices from `start` to before `stop` in one dimension of a tensor, or with `dim` -1 all. */
typedef struct gkv_slice {
    const char *name;
    int dim;
    uint64_t start, stop;
} gkv_slice;

enum { GKV_ONLY_LISTED = 1 << 0 }; /* the follower does not want the tensors that `slices` lacks */

/* Waits for nothing: neither the job nor the publication need exist yet. */
gkv_status gkv_follow(gkv *kv, const char *name, const gkv_slice *slices, size_t count,
                      uint32_t flags, gkv_follower **follower);

/* Accepts NULL. gkv_close() frees those that are left. */
void gkv_follower_free(gkv_follower *follower);

/* Has `progress` told, on the fetching thread, how many of a version's bytes are up to date. */
void gkv_follower_on_progress(gkv_follower *follower,
                              void (*progress)(void *arg, uint64_t done_bytes, uint64_t all_bytes),
                              void *arg);

/* What a follower wants of one tensor. */
typedef struct gkv_fetched_tensor {
    const char *name, *dtype;
    uint32_t ndim;
    const uint64_t *shape; /* of its slice */
    uint64_t bytes;
    size_t same_as; /* the index of the first tensor that it is tied to, or its own */
} gkv_fetched_tensor;

typedef struct gkv_fetched {
    uint64_t version;
    uint64_t history; /* differs once a publication was removed or lost, and counts from 1 again */
    const void *note;
    size_t note_bytes;
    const gkv_fetched_tensor *const *tensors; /* in the publisher's order */
    size_t tensor_count;
} gkv_fetched;

/* Waits for a version that is newer than the last one fetched, and gets the newest. It outlasts
 * lost servers. After `timeout_s` without one it returns GKV_E_PENDING, but it finishes a transfer
 * that has begun. It takes GKV_FOREVER. A version that lacks one of the slices is GKV_E_MISMATCH.
 *
 * `*fetched` lasts until a later fetch begins a transfer, as does what can be applied. */
gkv_status gkv_follower_fetch(gkv_follower *follower, double timeout_s,
                              const gkv_fetched **fetched);

/* Copies the tensors of the version that has been fetched, from the `first` on, to `count` places.
 * NULL leaves one out. It needs no server, and may be repeated. */
gkv_status gkv_follower_apply(gkv_follower *follower, size_t first, void *const *outs,
                              size_t count);

typedef struct gkv_follower_info {
    const char *name;    /* its connection's `name` option */
    const char *address; /* as the server sees it */
    uint64_t version;    /* that it has fetched; 0 if none */
} gkv_follower_info;

typedef struct gkv_publication_info {
    const char *name;
    uint64_t version;
    int64_t time_s; /* since 1970 */
    uint64_t tensor_count;
    uint64_t bytes;                            /* with tied tensors counted once */
    const gkv_follower_info *const *followers; /* at most 1,024 */
    size_t follower_count;
} gkv_publication_info;

/* Lists the job's publications, sorted by name. */
gkv_status gkv_publications(gkv *kv, gkv_list **publications);

const gkv_publication_info *gkv_list_publication(const gkv_list *list, size_t index);

/* ---- Inspection ----------------------------------------------------------------------------- */

/* These never stall a run. Open with "role=observer" to use them without joining one; with no
 * `job`, an observer takes the servers' only job, if there is just one.
 *
 * The library allocates the structs below, and later versions add members at their end. They last
 * until their list is freed. An accessor returns NULL past the end or for another kind of list. */
size_t gkv_list_count(const gkv_list *list);
void gkv_list_free(gkv_list *list); /* accepts NULL */

const gkv_tensor *gkv_list_tensor(const gkv_list *list, size_t index);

/* Where a run of a key's elements is stored. */
typedef struct gkv_part {
    const char *server;
    uint32_t lane;
    uint64_t first;
    uint64_t len;
} gkv_part;

#define GKV_HISTOGRAM_BINS 16

/* Worked out where the data is, piece by piece, so on a busy key it may span rounds. The first four
 * and the histogram, whose bins divide [min, max] evenly, cover the finite elements. */
typedef struct gkv_summary {
    double min, max, mean, norm;
    uint64_t zeros, nans, infinities;
    uint64_t histogram[GKV_HISTOGRAM_BINS];
} gkv_summary;

typedef struct gkv_key_info {
    const char *name;
    gkv_dtype dtype;
    uint32_t ndim;
    const uint64_t *shape;
    uint64_t len;
    uint64_t bytes;
    uint64_t version;
    const char *options; /* those that apply to it, with hyperparameters as last configured */
    const gkv_part *parts;
    size_t part_count;
    const gkv_summary *summary;   /* NULL unless asked for */
    const char *declared_options; /* before any configure */
    uint64_t steps;               /* that its optimizer has taken */
    uint32_t arrays;              /* bit i: it has gkv_array i */
    bool is_table; /* then its shape is (stored rows, dim), and its parts are in a scan's order */
} gkv_key_info;

/* Lists the job's keys that match the shell pattern `glob` (NULL for all), sorted by name. Those
 * under ".gradkv/" hold the workers' state in a checkpoint, and only a pattern that begins so lists
 * them. */
gkv_status gkv_keys(gkv *kv, const char *glob, gkv_list **keys);

/* Describes one key, as a list of one. With `summarize`, the servers also read its values. */
gkv_status gkv_stat(gkv *kv, const char *key, bool summarize, gkv_list **keys);

/* Gives a key the counts that it had elsewhere. An observer does so between runs. A rank does so
 * between its rounds of the key, and keeps the version as it is, since the others rely on that. */
gkv_status gkv_set_counts(gkv *kv, const char *key, uint64_t version, uint64_t steps);

const gkv_key_info *gkv_list_key(const gkv_list *list, size_t index);

typedef struct gkv_rank_info {
    int rank;
    const char *name;    /* its `name` option: by default its host and pid */
    const char *host;    /* as it calls itself */
    const char *address; /* as the first server sees it */
    int64_t pid;
    const char *state;     /* "joining", "active", "draining", "closed", "lost" or "stopped" */
    double last_push_s;    /* how long ago; negative if never */
    double kept_waiting_s; /* for how long in all closed rounds had lacked only it */
    int group; /* the lowest of the ranks that sum their values with it on its host, or -1 */
    const char *links; /* its transports, and why not faster ones; "" if it has not said */
} gkv_rank_info;

/* A round, collective or declaration that some ranks wait in. */
typedef struct gkv_wait_info {
    const char *key;
    uint64_t round;
    double waiting_s;
    const int *missing; /* the ranks that it waits for */
    size_t missing_count;
    const char *text; /* the same as a sentence */
} gkv_wait_info;

typedef struct gkv_job_info {
    const char *name;
    /* "gathering", "running", "idle", "failed", only "on disk", or "lost". With a map, also "empty"
     * if it has nothing else, or "unreachable" if a slot is, and then all its numbers are 0. */
    const char *state;
    const char *failure; /* why the last run that ended failed, or it is unreachable; or "" */
    bool temporary;
    int size; /* of the present or last run */
    uint64_t keys;
    uint64_t bytes;        /* of the keys' values */
    uint64_t memory_bytes; /* reserved on the servers */
    uint64_t rounds;       /* closed, over all keys */
    uint64_t bytes_in;     /* tensor data that the servers received and sent, as on the wire */
    uint64_t bytes_out;
    const gkv_rank_info *const *ranks;
    size_t rank_count;
    const gkv_wait_info *const *waits; /* the longest first, and at most 64 */
    size_t wait_count;
    double checkpoint_age_s;        /* of the newest whole one, to a second; negative if none */
    uint64_t failed_checkpoints;    /* since the servers started */
    const char *checkpoint_failure; /* where and why the last one failed; "" if it did not */
    bool has_map;                   /* see gkv_read_map() */
} gkv_job_info;

/* Lists the servers' jobs that this credential may see, sorted by name. */
gkv_status gkv_jobs(gkv *kv, gkv_list **jobs);

const gkv_job_info *gkv_list_job(const gkv_list *list, size_t index);

/* An observer may write between runs. Its request completes when every server has its share, and
 * then stays. If the observer dies before that, readers and the next run are refused with
 * GKV_E_DATA until the keys have been set again, or the job recovered.
 *
 * A write that the next run would discard is refused, with GKV_E_DATA, and one during a run with
 * GKV_E_BUSY. This asks in advance. */
gkv_status gkv_check_writable(gkv *kv);

/* For an observer: puts the job in order, by going back to its newest checkpoint or, with none,
 * accepting what a failure has left. A job that is in order stays as it is. No other call on `kv`
 * may overlap this one or the next two. */
gkv_status gkv_recover(gkv *kv);

/* For a tool that fills a job in many calls. The first drops the job, if there is one, and keeps
 * runs and other writers away until the second. If the connection ends in between, no run opens the
 * job until it has been replaced again. */
gkv_status gkv_begin_replace(gkv *kv);
gkv_status gkv_end_replace(gkv *kv);

/* Administration, by an observer. On servers with credentials these need the admin role. The first
 * deletes its job, with the checkpoints, publications and map, unless it has a live run. */
gkv_status gkv_drop(gkv *kv);
gkv_status gkv_evict(gkv *kv, int rank, const char *why); /* treats the rank as lost */
gkv_status gkv_abort_run(gkv *kv, const char *why);       /* fails the job's live run */

/* What this connection, its publishers and its followers have moved through sockets and shared
 * memory, headers included and TLS aside. */
uint64_t gkv_bytes_sent(const gkv *kv);
uint64_t gkv_bytes_received(const gkv *kv);

typedef struct gkv_option_info {
    const char *name;
    const char *fallback; /* the default, or "" if it has none or depends on other options */
    const char *help;
    bool of_key; /* else of a connection */
} gkv_option_info;

/* Enumerates the options, for help texts. NULL past the end. */
const gkv_option_info *gkv_option(size_t index);

/* ---- A job's servers ------------------------------------------------------------------------ */

/* A job that was made with replicas=2, or with more slots than servers, has a map: which server has
 * each slot, and which its backup. These calls take an observer's `options` and no connection, so
 * they work while slots cannot be reached. One of the `servers` must answer, and each that is asked
 * has `connect_timeout` to. With no `job` they take the only one that has a map. */

typedef struct gkv_server_info {
    const char *address; /* that it advertises */
    bool leaving;        /* it has been removed, and still has slots */
    bool answers;
    bool reaches_etcd;
    const char *problem; /* why it does not answer, or cannot serve or copy a slot; or "" */
} gkv_server_info;

typedef struct gkv_slot_info {
    const char *primary, *backup; /* addresses; "" for none */
    const char *wanted_primary, *wanted_backup;
    const char *state; /* "ok", "misplaced", "no backup", "copying" or "unreachable" */
} gkv_slot_info;

typedef struct gkv_map {
    const char *job;
    int replicas;
    bool redundant;    /* it has replicas, and every slot has its backup */
    bool settled;      /* every slot is "ok" */
    bool etcd_reached; /* by all the servers that answer; without it nothing fails over or moves */
    const gkv_server_info *const *servers;
    size_t server_count;
    const gkv_slot_info *const *slots;
    size_t slot_count;
    const char *concerned; /* the advertised address of the server just added or removed; or "" */
} gkv_map;

/* GKV_E_NOT_FOUND if the job has none. */
gkv_status gkv_read_map(const char *options, gkv_map **map);
void gkv_map_free(gkv_map *map); /* accepts NULL */

enum {
    /* The server will never come back. GKV_E_BUSY while it answers. If it has the only copy of a
     * slot, GKV_E_DATA says what would be lost, unless the next is given too. */
    GKV_GONE = 1 << 0,
    GKV_ACCEPT_LOSS = 1 << 1,
};

/* These need the admin role. They return at once, with the new map unless `map` is NULL, and the
 * slots then move, even under a run, until it is settled. `server` is any address that reaches it,
 * or for one that is down, its address in the map. */
gkv_status gkv_add_server(const char *options, const char *server, gkv_map **map);
gkv_status gkv_remove_server(const char *options, const char *server, uint32_t flags,
                             gkv_map **map);

#ifdef __cplusplus
}
#endif

#endif

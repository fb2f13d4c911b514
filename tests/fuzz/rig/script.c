#include "tests/fuzz/rig/script.h"
#include "wire/messages.h"

const sample samples[SAMPLE_COUNT] = {
    [PLAIN] = {"plain", GKV_DTYPE_F32, 6, "shape=2x3"},
    [ADAM] = {"adam", GKV_DTYPE_F64, 5, "optimizer=adam lr=0.1"},
    [HALF] = {"half", GKV_DTYPE_BF16, 9, "optimizer=sgd lr=0.5 momentum=0.9 codec=2bit"},
    [COUNTS] = {"counts", GKV_DTYPE_I64, 3, "reduce=max"},
    [EMPTY] = {"empty", GKV_DTYPE_F16, 0, ""},
    [STALE] = {"stale", GKV_DTYPE_F32, 4, "optimizer=add consistency=async staleness=1"},
    [DELTAS] = {"deltas", GKV_DTYPE_F32, 40, "optimizer=adagrad codec=1bit pull_codec=int8"},
    [SPARSE] = {"sparse", GKV_DTYPE_F32, 200, "codec=topk ratio=0.1 pull_codec=fp16 zstd=on"},
    [WIDE] = {"wide", GKV_DTYPE_U8, 16400, ""},
    [PAGED] = {"paged", GKV_DTYPE_F16, 70000, "optimizer=sgd lr=1"},
    [STATE] = {".gradkv/state/0", GKV_DTYPE_U8, 7, ""},
    [TABLE] = {"table", GKV_DTYPE_F32, 3, "dim=3 optimizer=adam lr=0.1 init=normal seed=1"},
    [BOUNDED_TABLE] = {"bounded", GKV_DTYPE_F32, 2,
                       "dim=2 optimizer=adagrad rowwise=on max_rows=4 admit_after=2 codec=fp16 "
                       "expire_after=2"},
    [ASYNC_TABLE] = {"async", GKV_DTYPE_F32, 64,
                     "dim=64 optimizer=add consistency=async init=zeros codec=int8 zstd=on"},
};

// clang-format off
#define JOIN(who, size, flags) {DO_JOIN, who, (size) - 1, 0, flags}
#define OP(who, kind, ...) {DO_OP, who, GKV_##kind, __VA_ARGS__}
#define CALL(who, kind, ...) {DO_CALL, who, CALL_##kind, __VA_ARGS__}
#define WAIT(ms) {DO_WAIT, .value = (ms)}
#define END(who, how) {DO_END, who, END_##how}
#define STALL(who, direction, shard) {DO_STALL, who, direction, shard}
#define RESTART(as) {DO_RESTART, .what = (as)}
#define SCRIPT(steps) {#steps, steps, COUNT_OF(steps)}
// clang-format on

static const step rounds[] = {
    JOIN(A | B, 2, 0),
    OP(A | B, INIT, PLAIN, OP_BATCHED),
    OP(A | B, INIT, EMPTY, OP_BATCHED),
    OP(A | B, INIT, ADAM),
    OP(A, PUSH, PLAIN, GKV_DETACH),
    OP(A, PUSH, PLAIN, GKV_DETACH, 1),
    OP(B, PUSH, PLAIN, GKV_WEIGHTED, 2),
    OP(B, PUSHPULL, PLAIN, OP_IN_PLACE),
    OP(A | B, CONFIGURE, ADAM),
    OP(A | B, PUSH, ADAM, OP_BATCHED),
    OP(A | B, PUSHPULL, ADAM, OP_BATCHED, 3),
    OP(A | B, PUSHPULL, EMPTY),
    OP(A, PUSHPULL, ADAM, OP_NAN),
    OP(B, PUSHPULL, ADAM),
    OP(B, PULL, ADAM, OP_BATCHED),
    OP(B, PULL, PLAIN),
    CALL(A | B, LEAVE, 0),
};

static const step codecs[] = {
    JOIN(A | B, 2, JOIN_DETERMINISTIC),
    OP(A | B, INIT, DELTAS, OP_BATCHED),
    OP(A | B, INIT, HALF, OP_BATCHED),
    OP(A | B, INIT, SPARSE),
    OP(A | B, PUSHPULL, DELTAS),
    OP(A | B, PUSHPULL, DELTAS, 0, 1),
    OP(A | B, PUSHPULL, HALF),
    OP(A | B, PUSHPULL, SPARSE),
    OP(A | B, PUSH, DELTAS, OP_CLIPPED | OP_BATCHED),
    OP(A | B, PUSHPULL, HALF, OP_CLIPPED),
    CALL(A | B, REWIND, 0),
    OP(A, PULL, DELTAS),
};

static const step large[] = {
    JOIN(A | B, 2, JOIN_TEMPORARY),  OP(A | B, INIT, WIDE),       OP(A | B, PUSHPULL, WIDE),
    OP(A, PULL, WIDE, GKV_RANGE, 9), OP(B, SET, WIDE, OP_STREAM), OP(A, PULL, WIDE, OP_STREAM),
};

static const step collectives[] = {
    JOIN(A | B | C, 3, JOIN_TEMPORARY),
    OP(A | B | C, ALLREDUCE, COUNTS),
    OP(A | B | C, ALLREDUCE, SPARSE),
    OP(A | B | C, BROADCAST, PLAIN, 0, 1),
    OP(A | B | C, BARRIER, 0),
    OP(C, DRAIN, 0),
    OP(A | B, ALLREDUCE, PLAIN, GKV_WEIGHTED, 3),
    OP(A | B, DRAIN, 0),
    CALL(A | B | C, LEAVE, 0),
};

static const step ring[] = {
    JOIN(A | B, 2, JOIN_RING),
    OP(A | B, ALLREDUCE, PLAIN),
    OP(A | B, ALLREDUCE, COUNTS, OP_IN_PLACE),
};

static const step observer[] = {
    JOIN(D, 1, JOIN_OBSERVE),
    CALL(D, REPORT, 0),
    CALL(D, BEGIN_WRITE, 0),
    CALL(D, CONFIRM, 1),
    OP(D, SET, PLAIN),
    CALL(D, CONFIRM, 0, 0, CONFIRM_FINISHED | CONFIRM_END_WRITE),
    CALL(D, ESTABLISH, 0),
    OP(D, SET, COUNTS),
    OP(D, DELETE, COUNTS),
    JOIN(A | B, 2, 0),
    OP(A | B, INIT, PLAIN),
    OP(A | B, INIT, STALE),
    OP(D, PULL, PLAIN, GKV_NEWER, 1),
    OP(A | B, PUSH, PLAIN),
    OP(A, PUSH, PLAIN),
    CALL(D, JOBS, 0),
    OP(B, PUSH, PLAIN),
    OP(A, PUSH, STALE),
    OP(A, PUSHPULL, STALE),
    OP(B, PUSHPULL, STALE),
    CALL(D, LIST, 0),
    CALL(D, SUMMARIZE, PLAIN),
    CALL(A | B, LEAVE, 0),
    CALL(D, DROP, 0),
};

static const step tables[] = {
    JOIN(A | B, 2, 0),
    OP(A | B, INIT_TABLE, TABLE, OP_BATCHED),
    OP(A | B, INIT_TABLE, BOUNDED_TABLE),
    OP(A, SET_ROWS, TABLE, 0, 5),
    OP(A | B, PUSH_ROWS, TABLE, OP_BATCHED, 7),
    OP(A | B, PULL_ROWS, TABLE, 0, 23),
    OP(A | B, PUSH_ROWS, BOUNDED_TABLE, 0, 9),
    OP(A | B, PUSH_ROWS, BOUNDED_TABLE, 0, 9),
    OP(A, PULL_ROWS, TABLE, GKV_CHANGED, 2),
    OP(B, DELETE_ROWS, TABLE, 0, 2),
    OP(A, PULL_ROWS, TABLE, GKV_CHANGED, 2),
    CALL(A, SCAN, TABLE, 0, 100),
    CALL(A, CHANGES, TABLE, 0, 101),
    OP(A, SET_ROWS, TABLE, 0, 5),
    CALL(A, CHANGES, TABLE, 0, 100),
    OP(A, PULL_ROWS, BOUNDED_TABLE, 0, 9),
    OP(A, INIT_TABLE, ASYNC_TABLE),
    OP(A, PUSH_ROWS, ASYNC_TABLE, 0, 6),
};

static const step checkpoints[] = {
    JOIN(A, 1, 0),
    OP(A, INIT, HALF),
    OP(A, INIT_TABLE, TABLE),
    OP(A, PUSH, HALF),
    OP(A, PUSH_ROWS, TABLE, 0, 7),
    OP(A, SET, STATE),
    CALL(A, CUT, 0, 0, 1),
    CALL(A, AWAIT, 0, 0, 1),
    CALL(A, PRUNE, 0, 0, 1),
    OP(A, PUSH, HALF),
    CALL(A, CATALOG, 0),
    CALL(A, VERIFY, 0, 0, 1),
    CALL(A, LOAD, 0, 0, 1),
    CALL(A, INSTALL, 0, 0, 1),
    CALL(A, REWIND, 0),
    OP(A, PULL, HALF, OP_ARRAY, GKV_ARRAY_STATE_0),
    OP(A, PULL_ROWS, TABLE, 0, 7),
};

static const step regrouping[] = {
    JOIN(A | B, 2, JOIN_CONTINUE),
    OP(A | B, INIT, ADAM),
    JOIN(C, 2, JOIN_CONTINUE | JOIN_ANY_RANK),
    OP(A | B, DRAIN, 0),
    CALL(A | B, REGROUP, 0),
    OP(C, INIT, ADAM),
    CALL(B, LEAVE, 0),
    OP(A | C, PUSHPULL, ADAM),
};

static const step relays[] = {
    JOIN(A | B | C, 3, JOIN_HOSTED),
    OP(A | B | C, INIT, ADAM, OP_LONG | OP_BATCHED),
    OP(A | B | C, INIT, DELTAS, OP_LONG),
    OP(A | C, PUSHPULL, ADAM, OP_LONG),
    OP(B, PUSH, ADAM, OP_LONG | GKV_WEIGHTED, 2),
    OP(A | B | C, PUSHPULL, DELTAS, OP_LONG),
    CALL(A | B | C, REWIND, 0),
    OP(A | B | C, PUSHPULL, DELTAS, OP_LONG),
    OP(A | B | C, BARRIER, 0),
    OP(B, DRAIN, 0),
    OP(A | C, ALLREDUCE, WIDE),
    OP(A | C, DRAIN, 0),
    CALL(A | B | C, LEAVE, 0),
};

static const step blocks[] = {
    JOIN(A | B, 2, JOIN_HOSTED | JOIN_TEMPORARY), OP(A | B, ALLREDUCE, COUNTS, OP_LONG | OP_BLOCKS),
    OP(A | B, ALLREDUCE, PLAIN, OP_BLOCKS),       OP(A | B, BROADCAST, WIDE, OP_BLOCKS),
    OP(A | B, BROADCAST, COUNTS, OP_LONG, 1),     CALL(A | B, LEAVE, 0),
};

static const step strands[] = {
    JOIN(A | B | C, 3, JOIN_HOSTED | JOIN_SUMS_FIRST),
    OP(A | B | C, INIT, WIDE, OP_BATCHED),
    OP(A | B | C, INIT, HALF, OP_LONG),
    OP(A | B | C, PUSHPULL, WIDE),
    OP(A | C, PUSHPULL, HALF, OP_LONG),
    OP(B, PUSH, HALF, OP_LONG | OP_NO_INPUT),
    CALL(A | B | C, LEAVE, 0),
};

/* The barrier waits for a relayed round, whose last values come straight from a rank. */
static const step overtaking[] = {
    RESTART(ONE_SHARD),         JOIN(A | B | C, 3, JOIN_HOSTED | JOIN_TEMPORARY),
    OP(A | B | C, INIT, PAGED), OP(A | B, PUSH, PAGED),
    OP(A | C, BARRIER, 0),      OP(C, PUSH, PAGED, AT_ONCE),
    OP(B, BARRIER, 0),
};

const script calm_scripts[] = {
    SCRIPT(rounds),      SCRIPT(codecs),
    SCRIPT(large),       SCRIPT(collectives),
    SCRIPT(ring),        SCRIPT(tables),
    SCRIPT(checkpoints), SCRIPT(regrouping),
    SCRIPT(observer),    SCRIPT(relays),
    SCRIPT(blocks),      SCRIPT(strands),
    SCRIPT(overtaking),  {0},
};

static const step torn[] = {
    JOIN(A | B, 2, 0),
    OP(A | B, INIT, WIDE),
    STALL(B, 0, 1),
    OP(A | B, PUSH, WIDE),
    END(B, DIE),
    JOIN(D, 1, JOIN_OBSERVE),
    OP(D, PULL, WIDE, AT_ONCE),
    WAIT(2000),
    OP(D, PULL, WIDE, GKV_ALLOW_TORN),
    CALL(D, MEND, WIDE, 0, 1),
};

static const step pages[] = {
    RESTART(TWO_LANES),         JOIN(A | B, 2, 0), OP(A | B, INIT, PAGED),
    OP(A | B, PUSHPULL, PAGED), OP(A, SET, PAGED),
};

static const step losses[] = {
    JOIN(A | B | C, 3, JOIN_CONTINUE),
    JOIN(D, 1, JOIN_OBSERVE),
    OP(A | B | C, INIT, ADAM),
    OP(A | B | C, INIT_TABLE, ASYNC_TABLE),
    OP(A | C, PUSH_ROWS, ASYNC_TABLE, 0, 6),
    OP(A | B, PUSHPULL, ADAM),
    WAIT(1500),
    END(C, ABANDON),
    OP(A, ALLREDUCE, PLAIN),
    CALL(D, EVICT, 0, 0, 1),
    OP(D, PULL, ADAM, GKV_NEWER, 7),
    END(D, CANCEL),
    WAIT(2000),
    END(A, ABORT),
};

static const step stalls[] = {
    JOIN(A, 3, 0),     JOIN(B, 2, 0),      WAIT(1500),        WAIT(30000),
    JOIN(A | B, 2, 0), OP(B, INIT, PLAIN), OP(A, BARRIER, 0), JOIN(D, 1, JOIN_OBSERVE),
    WAIT(1500),        CALL(D, JOBS, 0),   WAIT(30000),
};

static const step mismatches[] = {
    RESTART(ONE_SHARD),
    JOIN(A | B, 2, 0),
    OP(A | B, INIT, ADAM),
    OP(A, CONFIGURE, ADAM, 0, 1),
    OP(B, CONFIGURE, ADAM, 0, 2),
    OP(A | B, PUSH, ADAM),
    JOIN(D, 1, JOIN_OBSERVE | JOIN_READ_ONLY),
    OP(D, SET, ADAM),
    OP(A, INIT, PLAIN),
    OP(B, INIT, PLAIN, OP_OTHER_OPTIONS, ADAM),
};

static const step saves[] = {
    JOIN(A, 1, 0),
    OP(A, INIT, DELTAS),
    OP(A, INIT_TABLE, BOUNDED_TABLE),
    OP(A, PUSHPULL, DELTAS),
    OP(A, SET_ROWS, BOUNDED_TABLE, 0, 3),
    CALL(A, CUT, 0, 0, 1),
    CALL(A, LEAVE, 0),
    RESTART(TWO_SERVERS),
    JOIN(D, 1, JOIN_OBSERVE | JOIN_SCRATCH),
    CALL(D, LOAD, 0, 0, 1),
    CALL(D, INSTALL, 0, 0, 1),
    OP(D, PULL, DELTAS),
    JOIN(A, 1, 0),
    OP(A, PUSHPULL, DELTAS),
};

static const step late_relays[] = {
    JOIN(A | B | C | D, 4, JOIN_HOSTED),
    OP(A | B | C | D, INIT, SPARSE, OP_LONG),
    STALL(A, 0, 3),
    STALL(A, 1, 3),
    OP(A | B | C | D, PUSH, SPARSE, OP_LONG | GKV_DETACH),
    OP(A | B | C | D, BARRIER, 0),
    WAIT(1500),
    STALL(A, 0, 3),
    STALL(A, 1, 3),
    OP(A | C, PUSHPULL, SPARSE, OP_LONG),
    END(B, DIE),
};

const script rough_scripts[] = {
    SCRIPT(torn),       SCRIPT(pages), SCRIPT(losses),      SCRIPT(stalls),
    SCRIPT(mismatches), SCRIPT(saves), SCRIPT(late_relays), {0},
};

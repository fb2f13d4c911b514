/* Whoever is killed, and whenever, training ends with the very bits of an undisturbed run.
 *
 * The test restarts each process by itself, as systemd does, so the survivors have to notice and
 * exit unaided. CRASH_SEEDS=N tries N seeds, from CRASH_FIRST_SEED on. */
#include "base/hash.h"
#include "tests/system/workers.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(crashes, .timeout = 300);

enum { RANKS = 3, SERVERS = 2, STEPS = 12, CHECKPOINT_EVERY = 3, KILLS = 3, RUN_FAILED = 75 };

/* ---- The trainer ---- */

static const struct {
    const char *name, *options;
    size_t len;
} keys[] = {
    {"wide", "codec=int8 pull_codec=int8", 150001},
    {"sparse", "codec=topk ratio=0.1", 3000},
    {"plain", NULL, 7},
};

typedef struct board {
    _Atomic int moments;      /* that rank 0 has passed, in all its lives */
    _Atomic int acknowledged; /* the step of the newest checkpoint that a rank was told of, or -1 */
    _Atomic bool saving;      /* rank 0 is in gkv_checkpoint() */
    uint64_t weights[RANKS];  /* a hash of each rank's, at the end */
} board;

typedef struct trainer {
    gkv *kv;
    int rank;
    board *board;
    gkv_op ops[COUNT_OF(keys)];
    gkv_request *writing;
    int writing_step;
    struct {
        int step;
        unsigned short noise[3];
    } state;
} trainer;

static void note_moment(const trainer *t)
{
    t->board->moments += t->rank == 0;
}

/* A crash may cost the run, and no more. */
static void survive(const trainer *t, gkv_status status)
{
    CHECK_THAT(status == GKV_OK || status == GKV_E_LOST, "%s: %s", gkv_status_name(status),
               gkv_error());
    if (status != GKV_OK) {
        fprintf(stderr, "%s\n", gkv_error());
        _exit(RUN_FAILED);
    }
    note_moment(t);
}

static void checkpoint(trainer *t)
{
    if (t->writing) {
        survive(t, finish(t->writing));
        t->board->acknowledged = t->writing_step;
        t->writing = NULL;
    }
    bool wait = t->state.step / CHECKPOINT_EVERY % 2 == 0;
    if (t->rank == 0)
        t->board->saving = true;
    gkv_status status =
        gkv_checkpoint(t->kv, &t->state, sizeof t->state, t->rank, wait ? NULL : &t->writing);
    if (t->rank == 0)
        t->board->saving = false;
    survive(t, status);
    t->writing_step = t->state.step;
    if (wait)
        t->board->acknowledged = t->state.step;
}

static void start_or_resume(trainer *t)
{
    for (size_t k = 0; k < COUNT_OF(keys); k++) {
        gkv_tensor w = ramp(keys[k].len, 0.01f);
        survive(t, gkv_init(t->kv, keys[k].name, w, keys[k].options));
        t->ops[k] = (gkv_op){GKV_PUSHPULL, .key = keys[k].name, .in = ramp(w.len, 0), .out = w};
    }
    gkv_list *saved;
    survive(t, gkv_restore(t->kv, &saved));
    if (!saved) {
        CHECK(t->board->acknowledged < 0);
        checkpoint(t); /* or a crash would leave steps that cannot be taken back */
        return;
    }
    CHECK(gkv_list_tensor(saved, 0)->len == sizeof t->state);
    memcpy(&t->state, gkv_list_tensor(saved, 0)->data, sizeof t->state);
    gkv_list_free(saved);
    CHECK(t->state.step >= t->board->acknowledged);
    for (size_t k = 0; k < COUNT_OF(keys); k++)
        survive(t, gkv_pull(t->kv, keys[k].name, t->ops[k].out));
}

static void step(trainer *t)
{
    for (size_t k = 0; k < COUNT_OF(keys); k++) {
        float *gradient = t->ops[k].in.data, *w = t->ops[k].out.data;
        float noise = (float)erand48(t->state.noise);
        for (size_t i = 0; i < keys[k].len; i++)
            gradient[i] = w[i] - noise * (float)(i % 7);
        /* Between these steps, only the checkpoint knows the rate. */
        if (t->state.step % 4 == 1)
            survive(t,
                    gkv_configure(t->kv, keys[k].name, scratch_text("lr=%g", 0.1 / t->state.step)));
    }
    survive(t, gkv_execute(t->kv, t->ops, COUNT_OF(keys), NULL));
    t->state.step++;
}

static void train(int rank, void *shared)
{
    trainer t = {.rank = rank, .board = shared, .state.noise = {1, 2, (unsigned short)rank}};
    note_moment(&t);
    survive(&t, gkv_open(&t.kv, "deterministic=true optimizer=adam lr=0.01 keep_checkpoints=1 "
                                "timeout=10m"));
    start_or_resume(&t);
    while (t.state.step < STEPS) {
        step(&t);
        if (t.state.step % CHECKPOINT_EVERY == 0 && t.state.step < STEPS)
            checkpoint(&t);
    }
    gkv_request_free(t.writing);
    uint64_t hash = 0;
    for (size_t k = 0; k < COUNT_OF(keys); k++)
        hash = hash_bytes(t.ops[k].out.data, keys[k].len * sizeof(float), hash);
    t.board->weights[rank] = hash;
    survive(&t, gkv_barrier(t.kv)); /* so when one rank ends well, all have the result */
    gkv_close(t.kv);
}

/* ---- The cluster ---- */

typedef struct cluster {
    long seed;
    unsigned short random[3];
    int server_count, ports[SERVERS];
    process *members[RANKS + SERVERS];
    board *board;
    bool finished;
    const char *history;
} cluster;

static int below(cluster *c, int limit)
{
    return (int)(erand48(c->random) * limit);
}

/* A server may come back with another number of lanes. */
static void start_member(cluster *c, int index)
{
    int server = index - RANKS;
    c->members[index] =
        server < 0 ? rank_start(index, RANKS, train, c->board)
                   : process_start(ARGV(GRADKVD, "--threads", scratch_text("%d", 1 + below(c, 2)),
                                        "--listen", scratch_text("127.0.0.1:%d", c->ports[server]),
                                        "--data-dir", scratch_text("%s/%d", scratch_dir(), server),
                                        "--sum", "simd"));
}

static void restart_the_dead(cluster *c)
{
    for (int i = 0; i < RANKS + c->server_count; i++) {
        process *p = c->members[i];
        if (p->ended || process_running(p))
            continue;
        c->history = scratch_text("%s--- %s: %d\n%s", c->history, p->name, p->status, p->err);
        CHECK_THAT(p->status == 0 || p->status == RUN_FAILED || p->status == 128 + SIGKILL ||
                       p->status == 128 + SIGTERM,
                   "seed %ld\n%s", c->seed, c->history);
        c->finished |= i < RANKS && p->status == 0;
        if (i == 0)
            c->board->saving = false;
        if (i >= RANKS || p->status != 0)
            start_member(c, i);
    }
}

static void run_until(cluster *c, int moment)
{
    uint64_t deadline_us = clock_now_us() + PATIENCE_S * UINT64_C(1000000);
    for (restart_the_dead(c); !c->finished && c->board->moments < moment; restart_the_dead(c)) {
        for (int i = 0; clock_now_us() > deadline_us && i < RANKS + c->server_count; i++)
            fprintf(stderr, "--- %s\n%s", c->members[i]->name, process_err(c->members[i]));
        CHECK_THAT(clock_now_us() <= deadline_us, "seed %ld hangs\n%s", c->seed, c->history);
        usleep(200);
    }
}

static struct {
    int ranks, servers, in_checkpoints;
} struck;

static void strike(cluster *c, int signal)
{
    int first = signal == SIGKILL ? 0 : RANKS; /* a daemon saves on SIGTERM, and a rank just dies */
    int victim = first + below(c, RANKS + c->server_count - first);
    if (c->finished)
        return;
    ++*(victim < RANKS ? &struck.ranks : &struck.servers);
    struck.in_checkpoints += c->board->saving;
    process_signal(c->members[victim], signal);
}

/* Returns the hash of the final weights. */
static uint64_t train_through(int kills, int signal, int server_count, long seed)
{
    cluster c = {seed, .server_count = server_count, .history = ""};
    uint64_t mixed = hash_bytes(&seed, sizeof seed, 0);
    memcpy(c.random, &mixed, sizeof c.random);
    c.board = scratch_shared(sizeof *c.board);
    c.board->acknowledged = -1;
    setenv("GRADKV_JOB", scratch_text("%d-kills-seed-%ld", kills, seed), 1);
    use_servers(0);
    if (server_count > 0) {
        for (int i = 0; i < SERVERS; i++)
            c.ports[i] = socket_reserve_port();
        use_addresses(scratch_text("127.0.0.1:%d,127.0.0.1:%d", c.ports[0], c.ports[1]));
    } else {
        setenv("GRADKV_DATA_DIR", scratch_path("ranks"), 1);
    }
    for (int i = RANKS + server_count - 1; i >= 0; i--)
        start_member(&c, i);

    /* Later kills come sooner, so that many fall into the recovery from the one before. */
    for (int kill = 0; kill < kills; kill++) {
        run_until(&c, c.board->moments + below(&c, kill == 0 ? 32 : 16));
        usleep((useconds_t)below(&c, 4000));
        strike(&c, signal);
    }
    run_until(&c, INT32_MAX);
    for (int i = 0; i < RANKS + server_count; i++) {
        process_signal(c.members[i], SIGKILL);
        process_wait(c.members[i]);
    }
    for (int rank = 1; rank < RANKS; rank++)
        CHECK_THAT(c.board->weights[rank] == c.board->weights[0], "seed %ld\n%s", seed, c.history);
    return c.board->weights[0];
}

static long from_environment(const char *name, long fallback)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : fallback;
}

static void try_seeds(int signal, int server_count)
{
    uint64_t undisturbed = train_through(0, 0, server_count, 0);
    long first = from_environment("CRASH_FIRST_SEED", 1);
    long count = from_environment("CRASH_SEEDS", UNDER_ASAN ? 1 : 3);
    for (long seed = first; seed < first + count; seed++)
        cr_assert_eq(train_through(KILLS, signal, server_count, seed), undisturbed, "seed %ld",
                     seed);
    cr_log_info("struck %d ranks and %d servers, %d of them during a checkpoint", struck.ranks,
                struck.servers, struck.in_checkpoints);
    cr_assert(count < 3 || struck.ranks + struck.servers > 0);
}

Test(crashes, of_workers_and_servers_change_no_bit)
{
    try_seeds(SIGKILL, SERVERS);
}

Test(crashes, of_ranks_in_allreduce_mode_change_no_bit)
{
    try_seeds(SIGKILL, 0);
}

Test(crashes, orderly_restarts_of_daemons_change_no_bit)
{
    try_seeds(SIGTERM, SERVERS);
}

/* ---- One crash, step by step ---- */

static gkv_status count_round(gkv *kv, gkv_tensor w)
{
    ramp_fill(w, 1);
    return gkv_pushpull(kv, "w", w, w);
}

typedef struct doom {
    const char *server;
    int checkpoint_round;
} doom;

/* Rank 1 withholds its fifth push, so the server dies with that round open. */
static void count_until_the_server_dies(int rank, void *arg)
{
    const doom *d = arg;
    gkv *kv = must_open("optimizer=add reduce=mean timeout=10m");
    gkv_tensor w = ramp(SPANS_SERVERS, 0);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    for (int round = 1; round <= 4; round++) {
        CHECK_OK(count_round(kv, w));
        if (round == d->checkpoint_round)
            CHECK_OK(gkv_checkpoint(kv, NULL, 0, 0, NULL));
    }
    if (rank == 1)
        AWAIT(gkv_health(kv) != GKV_OK);
    CHECK_STATUS(count_round(kv, w), GKV_E_LOST);
    CHECK_CONTAINS(gkv_error(), d->server);
    gkv_close(kv);
}

static const char *restart_a_server_in_mid_round(int checkpoint_round)
{
    test_daemon servers[SERVERS];
    const char *const address = socket_reserve_address();
    const char *const *flags = ARGV("--listen", address, "--data-dir", scratch_path("1"));
    servers[0] = daemon_start(ARGV("--data-dir", scratch_path("0")));
    servers[1] = daemon_start(flags);
    use_addresses(scratch_text("%s,%s", servers[0].address, address));
    setenv("GRADKV_JOB", "count", 1);

    process **ranks =
        ranks_start(2, count_until_the_server_dies, &(doom){address, checkpoint_round});
    AWAIT(strstr(RUN(GRADKV, "status")->out, "'w' round 5"));
    process_kill(servers[1].process);
    ranks_join(ranks);
    daemon_start(flags);
    return address;
}

static void count_on_from_round_2(int rank UNUSED, void *arg UNUSED)
{
    gkv *kv = must_open("optimizer=add reduce=mean");
    gkv_tensor w = ramp(SPANS_SERVERS, 0);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    CHECK_RAMP(w, 2);
    CHECK_OK(count_round(kv, w));
    CHECK_RAMP(w, 3);
    CHECK_OK(gkv_close(kv));
}

Test(crashes, of_a_server_in_mid_round_take_every_shard_back_to_the_checkpoint)
{
    restart_a_server_in_mid_round(2);
    process **ranks = ranks_start(2, count_on_from_round_2, NULL);
    ranks_join(ranks);
    CHECK_CONTAINS(ranks[0]->err, "discards 2 rounds");
}

static void be_refused(int rank UNUSED, void *address)
{
    gkv *kv;
    CHECK_STATUS(gkv_open(&kv, NULL), GKV_E_DATA);
    CHECK_CONTAINS(gkv_error(), scratch_text("server %s has lost its part", (char *)address));
}

Test(crashes, of_a_server_with_no_checkpoint_are_an_error_and_never_zeros)
{
    const char *address = restart_a_server_in_mid_round(0);
    for (int attempt = 0; attempt < 2; attempt++)
        ranks_run(2, be_refused, (void *)address);
}

/* What the tests of the library share. */
#pragma once

#include "tests/support/support.h"

#define UNUSED __attribute__((unused))

/* Two tests with one body, which runs after use_servers(): once with 2, and once with none. */
#define TEST_BOTH_MODES(suite, name)                                                               \
    static void name(void);                                                                        \
    Test(suite, name##_on_servers)                                                                 \
    {                                                                                              \
        use_servers(2);                                                                            \
        name();                                                                                    \
    }                                                                                              \
    Test(suite, name##_in_allreduce_mode)                                                          \
    {                                                                                              \
        use_servers(0);                                                                            \
        name();                                                                                    \
    }                                                                                              \
    static void name(void)

/* The same, with a body that each of `size` ranks runs. It gets `kv`, open, and `rank`. */
#define TEST_RANKS(suite, name, size, options)                                                     \
    static void name##_body(gkv *kv, int rank);                                                    \
    static void name##_rank(int rank, void *arg UNUSED)                                            \
    {                                                                                              \
        gkv *kv = must_open(options);                                                              \
        name##_body(kv, rank);                                                                     \
        CHECK_OK(gkv_close(kv));                                                                   \
    }                                                                                              \
    TEST_BOTH_MODES(suite, name)                                                                   \
    {                                                                                              \
        ranks_run(size, name##_rank, NULL);                                                        \
    }                                                                                              \
    static void name##_body(gkv *kv, int rank UNUSED)

#define OP(...) (&(gkv_op){__VA_ARGS__})

#define SPANS_SERVERS 1000003 /* elements: several chunks on every lane, and a ragged end */

gkv *must_open(const char *options);
gkv_request *must_submit(gkv *kv, const gkv_op *op);
gkv_status finish(gkv_request *request); /* waits and frees */

/* An f32 tensor whose element i is `factor` * (i % 251 + 1), so that a misplaced piece shows. */
gkv_tensor ramp(size_t len, float factor);
void ramp_fill(gkv_tensor tensor, float factor);

#define CHECK_RAMP(tensor, factor) check_ramp(__FILE__, __LINE__, tensor, (float)(factor))
void check_ramp(const char *file, int line, gkv_tensor tensor, float factor);

/* That a message speaks of the rank, alone or in a list. */
#define CHECK_NAMES_RANK(message, rank) check_names_rank(__FILE__, __LINE__, message, rank)
void check_names_rank(const char *file, int line, const char *message, int rank);

/* A body for three ranks, which opens with those options and checks an allreduce. */
void sum_over_three_ranks(int rank, void *options);

/* Runs a small job of its own from this process, to show that the servers are well. */
void check_servers_work(void);

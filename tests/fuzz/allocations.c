/* Fails each allocation of a conversation in turn. The linker sends the allocators here. */
#include "tests/fuzz/rig/rig.h"
#include "tests/fuzz/rig/tour.h"
#include "tests/support/support.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static void use_scratch(void)
{
    setenv("TMPDIR", scratch_dir(), 1);
}

TestSuite(allocations, .init = use_scratch, .timeout = 120);

static _Atomic long countdown; /* to the allocation that fails; 0 when none is to */
static bool for_good;          /* and all after it */
static _Atomic bool struck;

static void arm(long nth, bool all_later)
{
    struck = false;
    for_good = all_later;
    countdown = nth;
}

static bool disarm(void)
{
    countdown = 0;
    return struck;
}

static bool fails(void)
{
    if (countdown == 0)
        return false;
    if (countdown > 1) {
        countdown--;
        return false;
    }
    countdown = for_good;
    struck = true;
    errno = ENOMEM;
    return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses) */
#define WRAP(type, name, parameters, arguments, failure)                                           \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        return fails() ? (failure) : __real_##name arguments;                                      \
    }

WRAP(void *, malloc, (size_t bytes), (bytes), NULL)
WRAP(void *, calloc, (size_t count, size_t bytes), (count, bytes), NULL)
WRAP(void *, realloc, (void *old, size_t bytes), (old, bytes), NULL)
WRAP(void *, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes), NULL)
WRAP(char *, strdup, (const char *text), (text), NULL)

/* A warm pool does not allocate, and would hide most of its callers from the countdown. */
WRAP(buffer *, pool_take, (pool * p, size_t bytes), (p, bytes), NULL)
WRAP(void *, pool_alloc, (pool * p, size_t bytes), (p, bytes), NULL)
WRAP(bool, slice_new, (pool * p, size_t len, slice *out), (p, len, out), (*out = (slice){0}, false))
WRAP(bool, slice_copy, (pool * p, const void *data, size_t len, slice *out), (p, data, len, out),
     (*out = (slice){0}, len == 0))
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */

static rig *play(const script *s)
{
    rig *r = rig_new();
    r->gives_up = true;
    rig_play(r, s->steps, s->count * sizeof(step));
    /* A run and its observer, the last client, rightly go on waiting when the other has failed. */
    const worker *observer = r->clients[CLIENTS - 1].worker;
    const step call_off[] = {
        {DO_END, observer && worker_failure(observer) ? A : 0, END_ABORT},
        {DO_END, D, END_CANCEL},
        {DO_WAIT, .value = 600},
    };
    r->gives_up = false;
    rig_play(r, call_off, sizeof call_off);
    return r;
}

/* Too little time has passed for any timeout to have ended these requests. */
static void check_outcomes(const rig *r, const rig *clean, const char *where)
{
    const fault *why = &r->first_failure;
    CHECK_THAT(why->status == GKV_OK || strstr(why->message, "memory"), "%s: %s", where,
               why->message);
    CHECK_THAT(why->status != GKV_OK || r->outcome_count == clean->outcome_count,
               "%s: a client was never seated", where);
    /* Those who go on without a rank rightly get other values. */
    bool thinned = why->status != GKV_OK && r->clients[0].join_flags & JOIN_CONTINUE;
    for (size_t i = 0; i < r->outcome_count; i++) {
        const outcome *o = &r->outcomes[i];
        CHECK_THAT(o->done, "%s: request %zu hangs", where, i);
        CHECK_THAT(thinned || o->status != GKV_OK || o->digest == clean->outcomes[i].digest,
                   "%s: request %zu got wrong values", where, i);
    }
}

static void fail_each_in_turn(const char *name)
{
    const script *s = calm_scripts;
    while (strcmp(s->name, name) != 0)
        s++;
    rig *clean = play(s);
    CHECK_THAT(clean->first_failure.status == GKV_OK, "%s", clean->first_failure.message);
    long nth = 1;
    for (bool more = true; more; nth++) {
        arm(nth, nth % 3 == 0);
        rig *r = play(s);
        more = disarm();
        char where[64];
        snprintf(where, sizeof where, "allocation %ld of %s", nth, name);
        check_outcomes(r, clean, where);
        rig_free(r);
    }
    CHECK(nth > 50);
    cr_log_info("%s: %ld allocations", name, nth - 2);
    rig_free(clean);
}

#define TEST_SCRIPT(name)                                                                          \
    Test(allocations, may_fail_in_##name)                                                          \
    {                                                                                              \
        fail_each_in_turn(#name);                                                                  \
    }

TEST_SCRIPT(rounds)
TEST_SCRIPT(codecs)
TEST_SCRIPT(large)
TEST_SCRIPT(collectives)
TEST_SCRIPT(ring)
TEST_SCRIPT(tables)
TEST_SCRIPT(checkpoints)
TEST_SCRIPT(regrouping)
TEST_SCRIPT(observer)
TEST_SCRIPT(relays)
TEST_SCRIPT(blocks)
TEST_SCRIPT(strands)
TEST_SCRIPT(overtaking)

Test(allocations, may_fail_in_the_library)
{
    long nth = 1;
    for (bool more = true; more; nth++) {
        char directory[DIRECTORY_BYTES];
        directory_make(directory);
        uint64_t began_us = clock_now_us();
        arm(nth, false);
        gkv *kv = NULL;
        gkv_status status = tour_open(&kv, directory);
        if (status == GKV_OK)
            status = tour_take(kv, true);
        CHECK_THAT(status == GKV_OK || strstr(gkv_error(), "memory"), "allocation %ld: %s", nth,
                   gkv_error());
        gkv_close(kv);
        more = disarm();
        CHECK(more || status == GKV_OK);
        CHECK_THAT(clock_now_us() - began_us < PATIENCE_S * UINT64_C(1000000),
                   "allocation %ld: it hung until stall_warning", nth);
        directory_remove(directory);
    }
    CHECK(nth > 50);
    cr_log_info("the library: %ld allocations", nth - 2);
}

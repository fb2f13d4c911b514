/* The library in somebody else's process: exits, forks, signals, logs and linking. */
#include "tests/system/workers.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

TestSuite(guest, .timeout = 120);

static void exit_mid_push(int rank UNUSED, void *released)
{
    static gkv *kv;
    static gkv_request *push;
    kv = must_open("timeout=10m");
    gkv_tensor w = ramp(8 * MIB, 1);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    puts("declared");
    AWAIT(*(volatile bool *)released);
    push = must_submit(kv, OP(GKV_PUSH, .key = "w", .in = w));
    gkv_wait(push, 0.001);
    exit(7);
}

static void check_exit_mid_push(bool server_frozen)
{
    process *daemon = use_servers(1)->process;
    int descriptors = process_descriptors(daemon->pid);
    bool *released = scratch_shared(sizeof *released);
    process *worker = rank_start(0, 1, exit_mid_push, released);
    process_await_line(worker, "declared");
    if (server_frozen)
        process_freeze(daemon);
    *released = true;
    AWAIT(!process_running(worker));
    process_expect(worker, 7);
    process_thaw(daemon);
    AWAIT(process_descriptors(daemon->pid) == descriptors);
}

Test(guest, a_process_may_exit_mid_push)
{
    check_exit_mid_push(false);
}

Test(guest, a_process_may_exit_mid_push_to_a_frozen_server)
{
    check_exit_mid_push(true);
}

TEST_RANKS(guest, a_fork_leaves_the_parent_alone, 2, NULL)
{
    gkv_tensor w = ramp(SPANS_SERVERS, 1);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    gkv_request *trade = must_submit(kv, OP(GKV_PUSHPULL, .key = "w", .in = w, .out = w));
    process *child = process_fork("the data loader");
    if (!child) {
        CHECK(gkv_pull(kv, "w", w) != GKV_OK);
        CHECK_CONTAINS(gkv_error(), "fork");
        CHECK(gkv_barrier(kv) != GKV_OK);
        gkv_close(kv);
        _exit(0);
    }
    process_expect(child, 0);
    CHECK_OK(finish(trade));
    CHECK_OK(gkv_pushpull(kv, "w", w, w));
    CHECK_RAMP(w, 4);
}

static void die_and_leave_a_child(int rank, void *arg)
{
    const int *lifeline = arg; /* a pipe that closes when the test ends */
    gkv *kv = must_open("timeout=2s");
    CHECK_OK(gkv_init(kv, "w", ramp(1, 1), NULL));
    if (rank == 0) {
        CHECK_STATUS(gkv_barrier(kv), GKV_E_LOST);
        CHECK_NAMES_RANK(gkv_error(), 1);
        gkv_close(kv);
    } else if (fork() == 0) {
        close(lifeline[1]);
        _exit(read(lifeline[0], &(char){0}, 1) != 0);
    } else {
        _exit(0);
    }
}

TEST_BOTH_MODES(guest, a_death_is_noticed_though_a_child_holds_the_sockets)
{
    int lifeline[2];
    CHECK(pipe(lifeline) == 0);
    ranks_run(2, die_and_leave_a_child, lifeline);
}

static atomic_int alarms;

static void count_alarm(int signal UNUSED)
{
    alarms++;
}

static void trade_amid_signals(int rank, void *arg UNUSED)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm}, NULL); /* no SA_RESTART */
    setitimer(ITIMER_REAL, &(struct itimerval){{.tv_usec = 500}, {.tv_usec = 500}}, NULL);
    gkv *kv = must_open(NULL);
    gkv_tensor w = ramp(SPANS_SERVERS, 1);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    for (int step = 0; step < 10; step++) {
        int before = alarms;
        if (step % 2 == rank)
            AWAIT(alarms > before + 10);
        CHECK_OK(gkv_pushpull(kv, "w", w, w));
    }
    CHECK_RAMP(w, 1024);
    CHECK_OK(gkv_close(kv));
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

TEST_BOTH_MODES(guest, harmless_signals_break_nothing)
{
    ranks_run(2, trade_amid_signals, NULL);
}

static bool is_set(void *flag)
{
    return *(bool *)flag;
}

static void get_interrupted(int rank, void *arg UNUSED)
{
    bool pressed = false;
    gkv *kv;
    CHECK_OK(
        gkv_open_with(&kv, NULL, &(gkv_hooks){sizeof(gkv_hooks), &pressed, .interrupted = is_set}));
    gkv_tensor w = ramp(10, 1);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    if (rank == 0) {
        pressed = true;
        gkv_request *push = must_submit(kv, OP(GKV_PUSH, .key = "w", .in = w));
        CHECK_STATUS(gkv_wait(push, GKV_FOREVER), GKV_E_INTERRUPTED);
        CHECK_OK(gkv_health(kv));
        CHECK_STATUS(gkv_pull(kv, "w", ramp(10, 0)), GKV_E_INTERRUPTED);
        CHECK(finish(push) != GKV_OK);
    }
    AWAIT(gkv_health(kv) != GKV_OK);
    gkv_close(kv);
}

TEST_BOTH_MODES(guest, the_interrupted_hook_ends_a_wait)
{
    ranks_run(2, get_interrupted, NULL);
}

static void count_line(void *lines, gkv_log_level level UNUSED, const char *line)
{
    CHECK(*line && !strchr(line, '\n'));
    ++*(atomic_int *)lines;
}

static void leave_no_trace(int rank UNUSED, void *arg UNUSED)
{
    struct sigaction before[SIGSYS + 1] = {0}, after;
    for (int signal = 1; signal <= SIGSYS; signal++)
        sigaction(signal, NULL, &before[signal]);
    int descriptors = process_descriptors(getpid());

    atomic_int lines = 0;
    gkv *kv;
    gkv_tensor w = ramp(SPANS_SERVERS, 1);
    CHECK_OK(gkv_open_with(&kv, "log=info", &(gkv_hooks){sizeof(gkv_hooks), &lines, count_line}));
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    CHECK_OK(finish(must_submit(kv, OP(GKV_PUSHPULL, .key = "w", .in = w, .out = w))));
    for (int signal = 1; signal <= SIGSYS; signal++)
        CHECK(sigaction(signal, NULL, &after) == 0 &&
              after.sa_handler == before[signal].sa_handler);
    CHECK_OK(gkv_close(kv));

    CHECK(lines > 0);
    CHECK(lseek(STDOUT_FILENO, 0, SEEK_END) == 0 && lseek(STDERR_FILENO, 0, SEEK_END) == 0);
    CHECK(process_descriptors(getpid()) == descriptors);
}

TEST_BOTH_MODES(guest, no_handler_descriptor_or_output_is_left)
{
    ranks_run(2, leave_no_trace, NULL);
}

/* Valid as C and as C++. It has names of its own that the library also uses inside. */
static const char program[] = "#include <gradkv.h>\n"
                              "#include <stdio.h>\n"
                              "int map_get, log_write;\n"
                              "int main(void) {\n"
                              "    float w = 5, g = 2;\n"
                              "    gkv *kv;\n"
                              "    if (gkv_open(&kv, \"optimizer=sgd lr=1\")) return 1;\n"
                              "    gkv_init(kv, \"w\", GKV_F32(&w, 1), NULL);\n"
                              "    gkv_pushpull(kv, \"w\", GKV_F32(&g, 1), GKV_F32(&w, 1));\n"
                              "    printf(\"%g %s\", w, gkv_version());\n"
                              "    return gkv_close(kv);\n"
                              "}\n";

static void build_and_run(const char *compiler, const char *libraries)
{
    const char *source = scratch_write("user.c", program), *user = scratch_path("user");
    setenv("PKG_CONFIG_PATH", BUILD_DIR "/lib/pkgconfig", 1);
    RUN_OK("sh", "-c",
           scratch_text(
               "%s -Wall -Wextra -pedantic -Werror %s -o %s %s $(pkg-config --cflags gradkv) %s",
               compiler, UNDER_ASAN ? "-fsanitize=address,undefined" : "", user, source,
               libraries));
    use_servers(1);
    cr_assert_str_eq(RUN_OK(user), "3 " GKV_VERSION);
}

Test(guest, cxx_links_the_shared_library_by_pkg_config)
{
    setenv("LD_LIBRARY_PATH", BUILD_DIR "/lib", 1);
    build_and_run("c++", "$(pkg-config --libs gradkv)");
}

Test(guest, c_links_the_static_library_by_pkg_config)
{
    build_and_run("cc -std=c99",
                  "$(pkg-config --static --libs gradkv | sed s/-lgradkv/-l:libgradkv.a/)");
}

Test(guest, only_public_names_are_exported_and_blas_is_not_linked)
{
    const char *shared = BUILD_DIR "/lib/libgradkv.so";
    char *names = scratch_text("%s", RUN_OK("nm", "-D", "--defined-only", "-j", shared));
    CHECK_CONTAINS(names, "gkv_open");
    for (char *name; (name = strsep(&names, "\n")) && *name;)
        CHECK_THAT(strncasecmp(name, "gkv_", 4) == 0 || strstr(name, "GRADKV_") == name, "%s",
                   name);
    CHECK(!strstr(RUN_OK("readelf", "--dynamic", shared), "blas"));
}

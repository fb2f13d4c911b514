/* The daemon as a process: flags, ports, signals, limits and the service manager. */
#include "tests/system/credentials.h"
#include "tests/system/workers.h"

#include <signal.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

TestSuite(gradkvd, .timeout = 90);

static gkv *open_job(test_daemon daemon, const char *job)
{
    return must_open(scratch_text("servers=%s job=%s", daemon.address, job));
}

static void train_a_step(test_daemon daemon)
{
    gkv *kv = open_job(daemon, "step if_exists=replace");
    float w = 1, g = 2;
    CHECK_OK(gkv_init(kv, "w", GKV_F32(&w, 1), "optimizer=sgd lr=0.25"));
    CHECK_OK(gkv_pushpull(kv, "w", GKV_F32(&g, 1), GKV_F32(&w, 1)));
    CHECK(w == 0.5F);
    CHECK_OK(gkv_close(kv));
}

Test(gradkvd, wrong_usage_exits_2_and_a_bad_file_1)
{
    process *p = RUN(GRADKVD, "--datadir", "x");
    cr_assert_eq(p->status, 2);
    CHECK_CONTAINS(p->err, "did you mean 'data-dir'");
    p = RUN(GRADKVD, "--check", "--config", scratch_write("d.conf", "\n\nport = 1\n"));
    cr_assert_eq(p->status, 1);
    CHECK_CONTAINS(p->err, "d.conf, line 3: unknown option 'port'");
    p = RUN(GRADKVD, "--check", "--keys", scratch_write("keys", "a b read *\n"));
    cr_assert_eq(p->status, 1);
    CHECK_CONTAINS(p->err, "keys, line 1");
    CHECK_CONTAINS(RUN_OK(GRADKVD, "--check"), "listen = 127.0.0.1:7411\n");
}

static const char *check_refusal(const char *config)
{
    process *p = RUN(GRADKVD, "--check", "--config", scratch_write("d.conf", config));
    cr_assert_eq(p->status, 1, "it passed: %s", config);
    return p->err;
}

Test(gradkvd, check_names_values_that_cannot_be_meant_and_a_daemon_warns)
{
    const char *const cases[][2] = {
        {"\nmax-memory = 64\n", "d.conf, line 2: max-memory = 64 is only 64 B: give a size with"},
        {"max-job-memory = 4096\n", "max-job-memory = 4096 is only 4 KiB"},
        {"keys = ~/keys\n", "line 1: keys = ~/keys: '~' is not expanded"},
        {"data-dir = $HOME/x\n", "'$' is not expanded"},
        {"data-dir = %S/x\n", "'%' is not expanded"},
        {"peers = \"ps1\", \"ps2\"\n", "no host's name has '\"': write a list as ps1,ps2"},
        {"peers = ps1; ps2\n", "no host's name has ';'"},
        {"advertise = 0.0.0.0:7411\n", "advertise = 0.0.0.0:7411 is no address to dial"},
        {"advertise = ps1:0\n", "advertise = ps1:0 is no address to dial"},
        {"data-dir = ~/x\n", "give the full path, or ./~/x"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        CHECK_CONTAINS(check_refusal(cases[i][0]), cases[i][1]);
    CHECK_CONTAINS(process_err(daemon_start(ARGV("--config", scratch_path("d.conf"))).process),
                   "'~' is not expanded");
    CHECK_CONTAINS(RUN(GRADKVD, "--check", "--data-dir=~/x")->err, "'~' is not expanded");

    const char *meant = "data-dir = ./~/x\nmax-memory = 64\nmax-job-memory = 0\n";
    (void)RUN_OK(GRADKVD, "--check", "--config", scratch_write("d.conf", meant), "--max-memory=1M");
}

Test(gradkvd, check_tries_the_data_directory_and_leaves_nothing)
{
    CHECK_CONTAINS(check_refusal("data-dir = /proc/a/b\n"),
                   "cannot make the data directory /proc/a/b in /proc: ");
    CHECK_CONTAINS(check_refusal("data-dir = d.conf\n"), "d.conf: Not a directory");
    CHECK_CONTAINS(check_refusal("data-dir = d.conf/a\n"), "d.conf/a: Not a directory");
    (void)RUN_OK("ln", "-s", "unmounted/disk", scratch_path("link"));
    CHECK_CONTAINS(check_refusal("data-dir = link\n"), "cannot make the data directory");

    (void)RUN_OK("mkdir", scratch_path("empty"));
    (void)RUN_OK(GRADKVD, "--check", "--data-dir", scratch_path("empty/a/b/"));
    cr_assert_str_empty(RUN_OK("ls", "-A", scratch_path("empty")));
    daemon_start(ARGV("--data-dir", scratch_path("empty")));
    (void)RUN_OK(GRADKVD, "--check", "--data-dir", scratch_path("empty"));
}

Test(gradkvd, check_names_an_expired_certificate_and_a_daemon_warns)
{
    tls_files ca = make_authority("ca");
    tls_files old = make_certificate(ca, "old", "IP:127.0.0.1", -1);
    make_certificate(ca, "new", "IP:127.0.0.1", 1);
    (void)RUN_OK("sh", "-c",
                 "cd $0 && cat new.crt old.crt >chain.crt && cat old.crt ca.crt >cas.crt",
                 scratch_dir());
    const char *const configs[] = {"tls-cert = old.crt\ntls-key = old.key\n",
                                   "tls-cert = chain.crt\ntls-key = new.key\n",
                                   "tls-cert = new.crt\ntls-key = new.key\ntls-ca = old.crt\n"};
    for (size_t i = 0; i < COUNT_OF(configs); i++) {
        CHECK_CONTAINS(check_refusal(configs[i]), "the certificate '/CN=old' in ");
        CHECK_CONTAINS(check_refusal(configs[i]), ".crt expired on 20");
    }
    const char *renewed = "tls-cert = new.crt\ntls-key = new.key\ntls-ca = cas.crt\n";
    (void)RUN_OK(GRADKVD, "--check", "--config", scratch_write("d.conf", renewed));
    test_daemon daemon = daemon_start(ARGV("--tls-cert", old.cert, "--tls-key", old.key));
    CHECK_CONTAINS(process_err(daemon.process), "old.crt expired on 20");
}

Test(gradkvd, serves_from_a_configuration_file_and_logs_its_choices)
{
    const char *config = scratch_write(
        "d.conf", "\xef\xbb\xbflisten = localhost:0\r\n\r\n threads = 3 \r\nsum = scalar\r\n");
    test_daemon daemon = daemon_start(ARGV("--config", config));
    CHECK_CONTAINS(process_err(daemon.process),
                   scratch_text("%s, no TLS, 3 lanes, scalar kernels", daemon.address));
    train_a_step(daemon);
    process_signal(daemon.process, SIGINT);
    process_expect(daemon.process, 0);
}

/* By what the operating system says of the CPU. */
static const char *best_kernels(void)
{
    const char *cpu = scratch_read("/proc/cpuinfo", NULL);
    return strstr(cpu, " asimd")      ? "neon kernels"
           : strstr(cpu, " avx512vl") ? "avx512 kernels"
           : strstr(cpu, " avx2")     ? "avx2 kernels"
                                      : "scalar kernels";
}

Test(gradkvd, sums_by_the_best_simd_kernels_as_allreduce_ranks_do)
{
    use_servers(0);
    setenv("GRADKV_LOG", "info", 1);
    process **ranks = ranks_start(3, sum_over_three_ranks, NULL);
    process_await_line(ranks[2], best_kernels());
    ranks_join(ranks);
    CHECK_CONTAINS(process_err(daemon_start(NULL).process), best_kernels());
}

Test(gradkvd, sums_by_blas)
{
    test_daemon daemon = daemon_start(ARGV("--sum", "blas", "--threads", "2"));
    CHECK_CONTAINS(process_err(daemon.process), "blas kernels");
    use_daemon(daemon);
    ranks_run(3, sum_over_three_ranks, NULL);
}

Test(gradkvd, restarts_on_its_port_and_a_second_one_does_not)
{
    const char *address = socket_reserve_address();
    test_daemon first = daemon_start(ARGV("--listen", address));
    gkv *kv = open_job(first, "held");

    process *second = RUN(GRADKVD, "--listen", address);
    cr_assert_eq(second->status, 1);
    cr_assert_str_empty(second->out);
    CHECK_CONTAINS(second->err, scratch_text("cannot listen on %s: Address already in", address));
    CHECK_OK(gkv_barrier(kv));

    process_kill(first.process);
    train_a_step(daemon_start(ARGV("--listen", address)));
    CHECK_STATUS(gkv_barrier(kv), GKV_E_LOST);
    gkv_close(kv);
}

Test(gradkvd, tells_its_workers_when_it_stops)
{
    test_daemon daemon = daemon_start(ARGV("--threads", "1"));
    gkv *kv = open_job(daemon, "live");
    socket_connect(daemon.port); /* a handshake under way must not leak */
    process_stop(daemon.process);
    AWAIT(gkv_health(kv) != GKV_OK);
    CHECK_CONTAINS(gkv_error(), "shutting down");
    gkv_close(kv);
}

Test(gradkvd, quota_holds_each_job_across_lanes_and_the_limit_all)
{
    test_daemon daemon =
        daemon_start(ARGV("--threads", "4", "--max-memory", "64M", "--max-job-memory", "48M"));
    gkv_tensor value = GKV_F32(scratch_alloc(MIB), MIB / 4);
    const char *const limits[] = {"--max-job-memory", "--max-memory"};
    for (int job = 0; job < 2; job++) {
        gkv *kv = open_job(daemon, scratch_text("job%d", job));
        int keys = 0;
        gkv_status status;
        while ((status = gkv_init(kv, GKV_INT_KEY(keys), value, NULL)) == GKV_OK)
            CHECK(++keys <= 48);
        CHECK(status == GKV_E_MEMORY && keys > 0);
        CHECK_CONTAINS(gkv_error(), limits[job]);
        gkv_close(kv);
    }
}

Test(gradkvd, outlives_running_out_of_descriptors)
{
    test_daemon daemon = daemon_start(ARGV("--threads", "1"));
    rlim_t few = (rlim_t)process_descriptors(daemon.process->pid) + 8;
    struct rlimit before;
    CHECK(prlimit(daemon.process->pid, RLIMIT_NOFILE, NULL, &before) == 0);
    CHECK(before.rlim_cur == before.rlim_max);
    CHECK(prlimit(daemon.process->pid, RLIMIT_NOFILE, &(struct rlimit){few, before.rlim_max},
                  NULL) == 0);
    for (int i = 0; i < 12; i++)
        socket_connect(daemon.port);
    process_await_line(daemon.process, "cannot accept a connection: Too many open files");
    train_a_step(daemon);
    CHECK(prlimit(daemon.process->pid, RLIMIT_NOFILE, &before, NULL) == 0);
}

static int listen_as_service_manager(const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    CHECK(strlen(name) < sizeof address.sun_path);
    strcpy(address.sun_path, name);
    if (*name == '@')
        address.sun_path[0] = '\0';
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    CHECK(bind(fd, (struct sockaddr *)&address,
               offsetof(struct sockaddr_un, sun_path) + strlen(name)) == 0);
    setenv("NOTIFY_SOCKET", name, 1);
    return fd;
}

static const char *next_notice(int fd, int flags)
{
    char *text = scratch_alloc(512);
    recv(fd, text, 511, flags);
    return text;
}

Test(gradkvd, notifies_of_readiness_reloading_and_stopping)
{
    int manager = listen_as_service_manager(scratch_path("notify"));
    test_daemon daemon = daemon_start(NULL);
    cr_assert_str_eq(next_notice(manager, 0),
                     scratch_text("READY=1\nSTATUS=listening on %s", daemon.address));
    process_signal(daemon.process, SIGHUP);
    cr_assert_str_eq(next_notice(manager, 0), "RELOADING=1");
    cr_assert_str_eq(next_notice(manager, 0), "READY=1");
    process_stop(daemon.process);
    cr_assert_str_eq(next_notice(manager, 0), "STOPPING=1");
}

Test(gradkvd, stuck_lane_starves_the_watchdog_and_fails_the_health_check)
{
    int manager = listen_as_service_manager(scratch_text("@%s", scratch_path("notify")));
    setenv("WATCHDOG_USEC", "400000", 1);
    test_daemon daemon = daemon_start(ARGV("--threads", "2", "--metrics", "0"));
    const char *url = scratch_text("%s/healthz", process_await_line(daemon.process, "metrics on "));
    CHECK_CONTAINS(next_notice(manager, 0), "READY=1");
    cr_assert_str_eq(next_notice(manager, 0), "WATCHDOG=1");

    /* A debugger can stop one thread alone. */
    const char *find = "grep -l lane-1 /proc/$0/task/*/comm | cut -d/ -f5";
    pid_t lane =
        (pid_t)strtol(RUN_OK("sh", "-c", find, scratch_text("%d", daemon.process->pid)), NULL, 10);
    if (ptrace(PTRACE_SEIZE, lane, NULL, NULL) != 0)
        cr_skip_test("ptrace is not allowed here");
    CHECK(ptrace(PTRACE_INTERRUPT, lane, NULL, NULL) == 0 && waitpid(lane, NULL, __WALL) == lane);
    process_await_line(daemon.process, "lane 1 is not responding");
    while (*next_notice(manager, MSG_DONTWAIT))
        continue;
    cr_assert_str_eq(CURL("-w", "%{http_code}", url), "lane 1 is not responding\n503");
    cr_assert_str_empty(next_notice(manager, MSG_DONTWAIT));

    CHECK(ptrace(PTRACE_DETACH, lane, NULL, NULL) == 0);
    cr_assert_str_eq(next_notice(manager, 0), "WATCHDOG=1");
    cr_assert_str_eq(CURL(url), "ok\n");
}

#include "server/config.h"
#include "server/machine.h"
#include "tests/support/support.h"

TestSuite(config, .timeout = 20);

/* The settings as printed, or the error. */
static const char *load(const char *text, const char *const *flags)
{
    const char *argv[16] = {"gradkvd", "--config", scratch_write("d.conf", text)};
    int argc = 3;
    for (; flags && *flags; flags++)
        argv[argc++] = *flags;

    settings s;
    fault err;
    char *result = scratch_alloc(8192);
    FILE *out = fmemopen(result, 8192, "w");
    if (config_from_flags(&s, argc, (char **)argv, &err) == GKV_OK &&
        config_from_file(&s, &err) == GKV_OK)
        config_print(&s, out);
    else
        fputs(err.message, out);
    fclose(out);
    config_fini(&s);
    return result;
}

Test(config, spellings_give_the_same_result)
{
    const char *clean = load("threads = 3\nmax-memory = 2G\nlisten = [::1]:9\n", NULL);
    CHECK_CONTAINS(clean, "listen = [::1]:9\nthreads = 3\nmax-memory = 2147483648\n");
    const char *const texts[] = {
        "\xef\xbb\xbf  threads=3\r\n\r\n  max_memory = 2 GiB \r\n\tlisten: [::1]:9",
        "# old line ends\rthreads =\xc2\xa0 3\rmax-memory = 2G\rlisten = [::1]:9\r",
        "; a\n[gradkvd]\nthreads = 3 # b\nmax-memory = '2G' ; c\n  # d\nlisten = \"[::1]:9\"\n",
        scratch_text("# %5000d\nthreads = 3\nmax-memory = 2G\nlisten = [::1]:9\n", 0),
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        cr_assert_str_eq(load(texts[i], NULL), clean);
}

Test(config, errors_name_the_line)
{
    const char *const cases[][2] = {
        {"\r\n# c\r\nthraeds = 2\r\n", "d.conf, line 3: unknown option 'thraeds': did you mean"},
        {"threads = 0\n", "line 1: threads=0: must be from 1 to 256"},
        {"log = warn\ninsecure\nbad = 1\n", "line 2: expected 'name = value'"},
        {"threads = 2\n\nthreads = 3\n", "line 3: threads is already set on line 1"},
        {"\nlisten = a:b\n", "line 2: address 'a:b'"},
        {"keys =\n", "line 1: keys needs a value"},
        {"config = other\n", "line 1: unknown option 'config'"},
        {scratch_text("keys = %05000d\n", 0), "line 1: longer than"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        CHECK_CONTAINS(load(cases[i][0], NULL), cases[i][1]);
}

Test(config, flags_override_the_file)
{
    const char *got = load("threads = 2\ninsecure = yes\nsum = blas\n",
                           ARGV("--threads", "5", "--insecure=false"));
    CHECK_CONTAINS(got, "threads = 5\n");
    CHECK_CONTAINS(got, "insecure = false\n");
    CHECK_CONTAINS(got, "sum = blas\n");
    CHECK_CONTAINS(load("", ARGV("--keys", "")), "--keys needs a value");
    CHECK_CONTAINS(load("", ARGV("--threads")), "--threads needs a value");
}

Test(config, paths_start_at_the_file_or_the_credentials)
{
    CHECK_CONTAINS(load("keys = %d/k\n", NULL), "needs CREDENTIALS_DIRECTORY");
    setenv("CREDENTIALS_DIRECTORY", "/run/c", 1);
    CHECK_CONTAINS(
        load("keys = %d/k\ntls-cert = a b#1.crt\ntls-key = /k\n", NULL),
        scratch_text("keys = /run/c/k\ntls-cert = %s/a b#1.crt\ntls-key = /k\n", scratch_dir()));
}

Test(config, every_line_of_the_shipped_file_is_valid)
{
    const char *all = RUN_OK("sed", "s/^#\\([a-z]\\)/\\1/", SOURCE_DIR "/deploy/gradkvd.conf");
    CHECK_CONTAINS(load(all, NULL), "max-job-memory = 17179869184\n");
}

Test(config, defaults_mind_cgroups_of_both_versions)
{
    (void)RUN_OK("mkdir", "-p", scratch_path("proc/self"), scratch_path("sys/fs/cgroup/pod/app"),
                 scratch_path("sys/fs/cgroup/memory"));
    scratch_write("sys/fs/cgroup/pod/memory.max", "50000000\n");
    scratch_write("sys/fs/cgroup/pod/app/memory.max", "max\n");
    scratch_write("sys/fs/cgroup/pod/app/cpu.max", "50000 100000\n");
    scratch_write("sys/fs/cgroup/memory/memory.limit_in_bytes", "70000000\n");

    scratch_write("proc/self/cgroup", "0::/pod/app\n");
    machine m = machine_measure(scratch_dir());
    cr_assert(m.memory_bytes == 50000000 && m.cores == 1);
    scratch_write("proc/self/cgroup", "4:memory:/as/the/host/sees/it\n");
    cr_assert_eq(machine_measure(scratch_dir()).memory_bytes, 70000000);
}

/* What `make install` leaves, used as an operator would use it, and what install-deps asks for. */
#include "tests/support/support.h"

TestSuite(install, .timeout = 180);

static const char *shell(const char *script)
{
    return RUN_OK("bash", "-euo", "pipefail", "-c", script);
}

static void install(void)
{
    setenv("PREFIX", scratch_path("usr"), 1);
    setenv("PATH", scratch_text("%s:%s", scratch_path("usr/bin"), getenv("PATH")), 1);
    unsetenv("MAKEFLAGS");
    /* -o: what is under test must not be built again, with other flags. */
    shell("b='" BUILD_DIR "'\n"
          "make -s -C '" SOURCE_DIR "' BUILD=$b -o $b/bin/gradkv -o $b/bin/gradkvd \\\n"
          "    -o $b/lib/libgradkv.so -o $b/lib/libgradkv.a install");
}

Test(install, units_verify_and_are_hardened)
{
    if (!program_is_installed("systemd-analyze"))
        cr_skip_test("systemd-analyze is missing: deploy/install-deps lint");
    install();
    shell("cd $PREFIX/lib/systemd/system\n"
          "grep -q \"^ExecStart=$PREFIX/bin/gradkvd --config $PREFIX/etc/gradkv/%i.conf\" *@*\n"
          "for unit in $PWD/gradkvd.service $PWD/gradkvd@a.service; do\n"
          "    systemd-analyze verify --recursive-errors=no --man=no $unit\n"
          "    systemd-analyze security --offline=true --threshold=20 $unit\n"
          "done\n"
          "gradkvd --check --config $PREFIX/etc/gradkv/gradkvd.conf --data-dir $PREFIX/data");
}

Test(install, manuals_and_completion_know_the_flags)
{
    install();
    CHECK_CONTAINS(shell("cat $PREFIX/share/man/man8/gradkvd.8"),
                   ".TP\n\\fB\\-\\-max\\-job\\-memory SIZE\\fR\n");
    CHECK_CONTAINS(shell("cat $PREFIX/share/man/man1/gradkv.1"), ".SS keygen\n");
    cr_assert_str_eq(shell("set +e; . $PREFIX/share/bash-completion/completions/gradkvd\n"
                           "offer() {\n"
                           "    COMP_WORDS=(\"$@\") COMP_CWORD=$(($# - 1))\n"
                           "    _$1 $1 \"${@: -1}\" \"${@: -2:1}\"; echo ${COMPREPLY[*]}\n"
                           "}\n"
                           "offer gradkvd --tls-c; offer gradkv keyg; offer gradkv ls --js\n"
                           "offer gradkv ls -o connect_; offer gradkv run --mode h\n"
                           "offer gradkvd --shared-memory o"),
                     "--tls-cert --tls-ca\nkeygen\n--json\nconnect_timeout=\nhybrid\noff\n");
}

Test(install, the_manual_has_its_pictures)
{
    install();
    shell("cd $PREFIX/share/doc/gradkv\n"
          "grep -ro --include='*.md' '!\\[[^]]*]([^)]*' . | while IFS= read -r line; do\n"
          "    ls \"$(dirname \"${line%%:*}\")/${line##*(}\"\n"
          "done");
}

Test(install, keeps_an_edited_configuration_and_uninstalls_the_rest)
{
    install();
    scratch_write("usr/etc/gradkv/gradkvd.conf", "threads = 7\n");
    install();
    cr_assert_str_eq(shell("make -s -C '" SOURCE_DIR "' uninstall\n"
                           "find $PREFIX ! -type d -exec cat {} +"),
                     "threads = 7\n");
}

/* On a Debian that has no package yet, and can get none. */
static process *install_deps_on_a_bare_machine(const char *group)
{
    setenv("DEPS_DIR", scratch_dir(), 1);
    shell("cd $DEPS_DIR\n"
          "ln -sf $(type -P true) dpkg-query; ln -sf $(type -P true) etcd\n"
          "ln -sf $(type -P false) apt-get; ln -sf $(type -P false) sudo");
    return RUN("env", scratch_text("PATH=%s:%s", scratch_dir(), getenv("PATH")),
               (SOURCE_DIR "/deploy/install-deps"), group);
}

Test(install, each_group_of_dependencies_asks_for_what_it_needs)
{
    CHECK_CONTAINS(install_deps_on_a_bare_machine("build")->err, " python3-dev"); /* pip install */
    for (const char *const *group = ARGV("test", "lint", "test-systemd"); *group; group++)
        CHECK_CONTAINS(install_deps_on_a_bare_machine(*group)->err, " python3-venv");
    process_expect(install_deps_on_a_bare_machine("etcd"), 0);
    CHECK_CONTAINS(process_expect(install_deps_on_a_bare_machine("--help"), 2)->err, "$DEPS_DIR");
}

#include "tests/support/daemon.h"

#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "tests/support/socket.h"

#include <stdlib.h>
#include <string.h>

test_daemon daemon_start(const char *const *flags)
{
    const char *argv[64] = {GRADKVD};
    size_t count = 1;
    bool has_address = false;
    for (; flags && *flags; flags++) {
        CHECK(count + 3 < COUNT_OF(argv));
        has_address |= strstr(*flags, "--listen") == *flags || strstr(*flags, "--config") == *flags;
        argv[count++] = *flags;
    }
    if (!has_address) {
        argv[count++] = "--listen";
        argv[count++] = "127.0.0.1:0";
    }

    test_daemon daemon = {.process = process_start(argv)};
    daemon.process->must_stop_cleanly = true;
    AWAIT(strstr(process_out(daemon.process), "listening on ") || !process_running(daemon.process));
    daemon.address = process_await_line(daemon.process, "listening on ");
    const char *colon = strrchr(daemon.address, ':');
    CHECK(colon);
    daemon.port = (int)strtol(colon + 1, NULL, 10);
    return daemon;
}

void use_addresses(const char *servers)
{
    unsetenv("GRADKV_ROOT");
    setenv("GRADKV_SERVERS", servers, 1);
}

void use_daemon(test_daemon daemon)
{
    use_addresses(daemon.address);
}

test_daemon *use_servers(int count)
{
    if (count == 0) {
        unsetenv("GRADKV_SERVERS");
        setenv("GRADKV_ROOT", socket_reserve_address(), 1);
        return NULL;
    }
    test_daemon *daemons = scratch_alloc((size_t)count * sizeof *daemons);
    const char *list = "";
    for (int i = 0; i < count; i++) {
        daemons[i] = daemon_start(ARGV("--threads", "2"));
        list = scratch_text("%s%s%s", list, i ? "," : "", daemons[i].address);
    }
    use_addresses(list);
    return daemons;
}

#include "server/server.h"

#include <stdlib.h>

enum { EXIT_USAGE = 2 };

static gkv_status act(settings *s, fault *err)
{
    if (s->help) {
        config_print_help(stdout);
    } else if (s->version) {
        puts("gradkvd " GKV_VERSION);
    } else {
        TRY(config_from_file(s, err));
        if (!s->check)
            return server_run(s, err);
        TRY(server_check(s, err));
        config_print(s, stdout);
    }
    return fflush(stdout) == 0 ? GKV_OK : fault_errno(err, "cannot write to standard output");
}

int main(int argc, char **argv)
{
    settings s;
    fault err;
    int exit_status = EXIT_SUCCESS;
    if (config_from_flags(&s, argc, argv, &err) != GKV_OK) {
        fprintf(stderr, "gradkvd: %s\nSee 'gradkvd --help'.\n", err.message);
        exit_status = EXIT_USAGE;
    } else if (act(&s, &err) != GKV_OK) {
        fprintf(stderr, "gradkvd: %s\n", err.message);
        exit_status = EXIT_FAILURE;
    }
    config_fini(&s);
    return exit_status;
}

#include "client/cli/arguments/help.h"
#include "client/cli/arguments/invocation.h"

#include <stdio.h>
#include <stdlib.h>

static gkv_status dispatch(invocation *call, int argc, char **argv, fault *err)
{
    wish wanted = WISH_HELP;
    if (argc > 1)
        TRY(invocation_parse(call, argc, argv, &wanted, err));
    else
        call->exit_status = EXIT_USAGE;

    if (wanted == WISH_RUN)
        TRY(call->command->run(call, err));
    else if (wanted == WISH_HELP)
        help_print(call->command);
    else
        printf("gradkv %s\n", gkv_version());

    if (fflush(stdout) != 0 || ferror(stdout))
        return fault_errno(err, "cannot write to standard output");
    return GKV_OK;
}

int main(int argc, char **argv)
{
    invocation call = {0};
    fault err;
    gkv_status status = dispatch(&call, argc, argv, &err);
    int exit_status = call.exit_status;
    if (status != GKV_OK) {
        const char *space = call.command ? " " : "", *name = call.command ? call.command->name : "";
        fflush(stdout);
        fprintf(stderr, "gradkv%s%s: %s\n", space, name, err.message);
        if (status == GKV_E_INVALID)
            fprintf(stderr, "See 'gradkv%s%s --help'.\n", space, name);
        exit_status = status == GKV_E_INVALID ? EXIT_USAGE : EXIT_FAILURE;
    }
    invocation_fini(&call);
    return exit_status;
}

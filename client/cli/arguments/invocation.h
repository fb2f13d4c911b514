/* Parsing the command line. */
#pragma once

#include "base/bytes.h"
#include "client/cli/command.h"

typedef enum wish { WISH_RUN, WISH_HELP, WISH_VERSION } wish;

/* `call->command` is set as soon as it is known, even after a failure. It stays NULL for the
 * program's own --help and --version. `call` borrows `argv`, and needs invocation_fini() either
 * way.
 */
gkv_status invocation_parse(invocation *call, int argc, char **argv, wish *wanted, fault *err);
void invocation_fini(invocation *call);

gkv_status command_find(const char *name, const command **found, fault *err);

/* Appends a space and name="value", quoted as gkv_open() expects. */
void put_assignment(writer *w, const char *name, const char *value);

typedef enum shared_flag {
    SHARED_SERVERS,
    SHARED_JOB,
    SHARED_OPTION,
    SHARED_JSON,
    SHARED_HELP,
    SHARED_VERSION,
    SHARED_COUNT,
} shared_flag;

extern const flag shared_flags[SHARED_COUNT];

/* A flag's name as it is typed: "--log-dir". */
typedef struct flag_name {
    char text[48];
} flag_name;

flag_name flag_spell(const flag *f);

/* The table of commands. */
#include "client/cli/command.h"

// clang-format off
#define COMMANDS(ROW) \
    ROW(run) \
    ROW(jobs) ROW(status) ROW(top) ROW(servers) \
    ROW(ls) ROW(stat) ROW(get) ROW(diff) \
    ROW(export) ROW(import) ROW(put) \
    ROW(publish) ROW(follow) ROW(unpublish) \
    ROW(checkpoints) ROW(dump) ROW(load) ROW(recover) \
    ROW(rm) ROW(drop) ROW(evict) ROW(abort) \
    ROW(keygen) \
    ROW(bench) \
    ROW(help)
// clang-format on

#define DECLARE(name) extern const command command_##name;
COMMANDS(DECLARE)

#define ADDRESS(name) &command_##name,
const command *const commands[] = {COMMANDS(ADDRESS) NULL};

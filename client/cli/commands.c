/* The table of commands. */
#include "client/cli/command.h"

// clang-format off
#define COMMANDS(ROW) \
    ROW(help)
// clang-format on

#define DECLARE(name) extern const command command_##name;
COMMANDS(DECLARE)

#define ADDRESS(name) &command_##name,
const command *const commands[] = {COMMANDS(ADDRESS) NULL};

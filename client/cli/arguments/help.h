/* Help texts, made from the tables of commands, flags and options. */
#pragma once

#include "client/cli/command.h"

/* Prints a command's help, or for NULL the list of commands. */
void help_print(const command *cmd);

#include "client/cli/arguments/help.h"

#include "base/text.h"
#include "client/cli/arguments/invocation.h"

#include <stdio.h>
#include <string.h>

enum { HELP_COLUMN = 27, LINE_COLUMNS = 80 };

/* Prints `term`, and beside it `text`, wrapped. */
static void print_entry(const char *term, const char *text, const char *fallback)
{
    char whole[1024] = "";
    text_append(whole, sizeof whole, "%s", text ? text : "");
    if (fallback && *fallback)
        text_append(whole, sizeof whole, " (default: %s)", fallback);

    int column = printf("  %-*s ", HELP_COLUMN - 4, term);
    char *rest = whole;
    for (const char *word; (word = strsep(&rest, " "));) {
        if (column + 1 + (int)strlen(word) > LINE_COLUMNS)
            column = printf("\n%*s", HELP_COLUMN - 1, "") - 1;
        column += printf(" %s", word);
    }
    putchar('\n');
}

static void print_flag(const flag *f)
{
    char term[96] = "    ";
    if (f->letter)
        snprintf(term, sizeof term, "-%c, ", f->letter);
    text_append(term, sizeof term, "%s%s%s", flag_spell(f).text, f->value ? " " : "",
                f->value ? f->value : "");
    print_entry(term, f->option.help, f->value ? f->option.fallback : NULL);
}

static void print_shared_flags(bool with_json)
{
    for (size_t i = 0; i < SHARED_COUNT; i++)
        if (i != SHARED_JSON || with_json)
            print_flag(&shared_flags[i]);
}

static void print_overview(void)
{
    puts("usage: gradkv COMMAND [FLAGS] ...\n\nCommands:");
    for (const command *const *cmd = commands; *cmd; cmd++) {
        char term[96];
        snprintf(term, sizeof term, "%s %s", (*cmd)->name,
                 (*cmd)->operands ? (*cmd)->operands : "");
        print_entry(term, (*cmd)->summary, NULL);
    }
    puts("\nFlags of every command:");
    print_shared_flags(true);
    puts("\n'gradkv COMMAND --help' tells more. The exit status is 0 for success, 1 for\n"
         "failure and 2 for wrong usage.");
}

void help_print(const command *cmd)
{
    if (!cmd) {
        print_overview();
        return;
    }
    printf("gradkv %s: %s\n\n", cmd->name, cmd->summary);
    printf("usage: gradkv %s [FLAGS]%s%s\n", cmd->name, cmd->operands ? " " : "",
           cmd->operands ? cmd->operands : "");
    if (cmd->help)
        printf("\n%s%s", cmd->help, cmd->help[strlen(cmd->help) - 1] == '\n' ? "" : "\n");
    puts("\nFlags:");
    for (size_t i = 0; i < cmd->flag_count; i++)
        print_flag(&cmd->flags[i]);
    print_shared_flags(cmd->prints_data);
}

static void print_options(const char *heading, bool of_key)
{
    printf("\n%s\n", heading);
    for (size_t i = 0; gkv_option(i); i++)
        if (gkv_option(i)->of_key == of_key)
            print_entry(gkv_option(i)->name, gkv_option(i)->help, gkv_option(i)->fallback);
}

static gkv_status run(invocation *call, fault *err)
{
    const char *topic = call->operands[0];
    if (topic && strcmp(topic, "options") == 0) {
        puts("Give an option as -o name=value, or as GRADKV_NAME in the environment.");
        print_options("Options of a connection:", false);
        print_options("Options of a key:", true);
        return GKV_OK;
    }
    const command *cmd = NULL;
    if (topic)
        TRY(command_find(topic, &cmd, err));
    help_print(cmd);
    return GKV_OK;
}

const command command_help = {
    .name = "help",
    .operands = "[COMMAND|options]",
    .summary = "describe a command, or the options of -o",
    .max_operands = 1,
    .run = run,
};

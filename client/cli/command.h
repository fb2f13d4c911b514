/* The frame of the `gradkv` program. A command is one file that defines a `const command`, and one
 * row in the table of commands.c. The frame parses its flags, prints its help and reports its
 * failure:
 *
 *     typedef struct settings {
 *         int64_t workers;
 *     } settings;
 *
 *     static const flag flags[] = {
 *         {'n', "N", {"workers", OPTION_INT, offsetof(settings, workers), "1", "how many", 1, 64}},
 *     };
 *
 *     const command command_example = {.name = "example", FLAGS(settings, flags), .run = run};
 *
 * Every command also takes --servers, --job, -o name=value, --help and --version. */
#pragma once

#include "base/option.h"

#include <jansson.h>

enum { EXIT_USAGE = 2 };

typedef struct flag {
    char letter;       /* 'n' for -n, or 0 */
    const char *value; /* what the help calls its value; NULL for a switch, an OPTION_BOOL */
    option option;     /* `name` is the long name, spelled with '_': log_dir is --log-dir */
} flag;

typedef struct command command;

/* One parsed command line. */
typedef struct invocation {
    const command *command;
    void *settings;   /* the command's own struct, filled from its flags and their defaults */
    option_set flags; /* the same with its table: option_given(&call->flags, "workers") */
    bool json;

    /* What --servers, --job and -o said, in order. A name is valid and appears once. */
    struct assignment {
        const char *name, *value;
    } * options;
    size_t option_count;

    char **operands; /* ends with NULL */
    size_t operand_count;

    /* For a command that returns GKV_OK and has itself said why the program must not exit 0. */
    int exit_status;

    struct possession *owned; /* see invocation_own() */
} invocation;

struct command {
    const char *name;
    const char *operands; /* for the usage line: "KEY [SLICE]" */
    const char *summary;  /* a short phrase, for the list of commands */
    const char *help;     /* paragraphs and examples, in lines of up to 80 columns; may be NULL */
    size_t min_operands, max_operands;
    bool prints_data;   /* takes --json */
    bool takes_program; /* flags end at the first operand, and not only at "--" */

    const flag *flags;
    size_t flag_count, settings_bytes;

    /* After a failure the frame prints the message and exits with EXIT_USAGE for GKV_E_INVALID, and
     * with EXIT_FAILURE for the rest. */
    gkv_status (*run)(invocation *call, fault *err);
};

#define FLAGS(type, table)                                                                         \
    .flags = (table), .flag_count = COUNT_OF(table), .settings_bytes = sizeof(type)

/* The row of a command that calls confirm(), and has `force` in its `settings`. */
// clang-format off
#define FORCE_FLAG(help) {'f', NULL, {"force", OPTION_BOOL, offsetof(settings, force), NULL, help}}
// clang-format on

extern const command *const commands[]; /* in the order of the help; ends with NULL */

/* The value that the command line gives to an option of the library, or NULL. */
const char *invocation_option(const invocation *call, const char *name);

/* Spells the command line's options for gkv_open(), quoted, after `defaults`, which they override.
 * The caller frees the text. NULL when out of memory. */
char *invocation_options_text(const invocation *call, const char *defaults);

/* Has the frame release `thing` when the command is over, newest first. Returns `thing`. */
void *invocation_own(invocation *call, void *thing, void (*release)(void *thing));
gkv_list *invocation_own_list(invocation *call, gkv_list *list);
json_t *invocation_own_json(invocation *call, json_t *value);

/* Passes on the result of a library call, with its message: TRY(library(gkv_barrier(kv), err)). */
static inline gkv_status library(gkv_status status, fault *err)
{
    return status == GKV_OK ? GKV_OK : fault_set(err, status, "%s", gkv_error());
}

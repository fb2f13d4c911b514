#include "client/cli/arguments/invocation.h"

#include "base/text.h"
#include "client/cli/support/must.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

const flag shared_flags[SHARED_COUNT] = {
    [SHARED_SERVERS] = {0, "LIST", {"servers", .help = "host:port,... (or GRADKV_SERVERS)"}},
    [SHARED_JOB] = {0, "JOB", {"job", .help = "the job (or GRADKV_JOB)"}},
    [SHARED_OPTION] = {'o', "NAME=VALUE", {"option", .help = "see 'gradkv help options'"}},
    [SHARED_JSON] = {0, NULL, {"json", .help = "print JSON"}},
    [SHARED_HELP] = {'h', NULL, {"help", .help = "print this help"}},
    [SHARED_VERSION] = {0, NULL, {"version", .help = "print the version"}},
};

flag_name flag_spell(const flag *f)
{
    flag_name out = {"--"};
    text_append(out.text, sizeof out.text, "%s", f->option.name);
    for (char *c = out.text; (c = strchr(c, '_'));)
        *c = '-';
    return out;
}

/* The command's flags, then the shared ones, then NULL. */
static const flag *flag_at(const command *cmd, size_t index)
{
    size_t own = cmd ? cmd->flag_count : 0;
    if (index < own)
        return &cmd->flags[index];
    return index - own < SHARED_COUNT ? &shared_flags[index - own] : NULL;
}

/* Finds the flag of "--name", "--name=value", "-n" or "-nvalue". */
static gkv_status find_flag(const command *cmd, const char *word, const flag **found,
                            const char **value, fault *err)
{
    bool is_long = word[1] == '-';
    size_t len = is_long ? strcspn(word, "=") : 2;
    *value = word[len] ? word + len + is_long : NULL;

    char typed[sizeof(flag_name)] = "";
    text_append(typed, sizeof typed, "%.*s", (int)strcspn(word, "="), word);
    flag_name nearest = flag_spell(&shared_flags[SHARED_HELP]);
    for (size_t i = 0; (*found = flag_at(cmd, i)); i++) {
        flag_name name = flag_spell(*found);
        bool same_letter = (*found)->letter == word[1] && ((*found)->value || !*value);
        if (is_long ? strcmp(name.text, typed) == 0 : same_letter)
            return GKV_OK;
        if (text_distance(typed, name.text) < text_distance(typed, nearest.text))
            nearest = name;
    }
    for (size_t i = 0; gkv_option(i); i++) {
        const char *name = gkv_option(i)->name;
        if (strcmp(flag_spell(&(flag){.option.name = name}).text, typed) == 0)
            return fault_set(err, GKV_E_INVALID, "unknown flag '%s': write -o %s=VALUE", typed,
                             name);
    }
    if (text_distance(typed, nearest.text) > strlen(typed + strspn(typed, "-")) / 2)
        return fault_set(err, GKV_E_INVALID, "unknown flag '%s'", typed);
    return fault_set(err, GKV_E_INVALID, "unknown flag '%s': did you mean '%s'?", typed,
                     nearest.text);
}

static void set_option(invocation *call, const char *name, const char *value)
{
    size_t i = 0;
    while (i < call->option_count && strcmp(call->options[i].name, name) != 0)
        i++;
    call->options[i] = (struct assignment){name, value};
    call->option_count += i == call->option_count;
}

static gkv_status parse_assignment(invocation *call, const char *text, fault *err)
{
    const char *equals = strchr(text, '=');
    if (!equals)
        return fault_set(err, GKV_E_INVALID, "-o %s has no value: write -o name=value", text);
    char name[64] = "";
    text_append(name, sizeof name, "%.*s", (int)(equals - text), text);
    for (char *c = name; (c = strchr(c, '-'));)
        *c = '_';

    const char *nearest = gkv_option(0)->name;
    for (size_t i = 0; gkv_option(i); i++)
        if (text_distance(name, gkv_option(i)->name) < text_distance(name, nearest))
            nearest = gkv_option(i)->name;
    if (strcmp(name, nearest) != 0)
        return option_refuse_name(name, nearest, err);
    set_option(call, nearest, equals + 1);
    return GKV_OK;
}

/* Takes the flag at `**at`, and moves on to its value if that is a word of its own. */
static gkv_status parse_flag(invocation *call, char ***at, wish *wanted, fault *err)
{
    const flag *f;
    const char *value;
    TRY(find_flag(call->command, **at, &f, &value, err));
    if (!f->value && value)
        return fault_set(err, GKV_E_INVALID, "%s takes no value", flag_spell(f).text);
    if (!value)
        value = f->value ? *++*at : "true";
    if (!value)
        return fault_set(err, GKV_E_INVALID, "%s needs a value: %s", flag_spell(f).text, f->value);

    if (f == &shared_flags[SHARED_SERVERS] || f == &shared_flags[SHARED_JOB])
        set_option(call, f->option.name, value);
    else if (f == &shared_flags[SHARED_OPTION])
        return parse_assignment(call, value, err);
    else if (f == &shared_flags[SHARED_JSON])
        call->json = true;
    else if (f == &shared_flags[SHARED_HELP])
        *wanted = WISH_HELP;
    else if (f == &shared_flags[SHARED_VERSION])
        *wanted = WISH_VERSION;
    else
        return option_assign(&call->flags, 1, f->option.name, value, err);
    return GKV_OK;
}

gkv_status command_find(const char *name, const command **found, fault *err)
{
    *found = commands[0];
    for (const command *const *cmd = commands + 1; *cmd; cmd++)
        if (text_distance(name, (*cmd)->name) < text_distance(name, (*found)->name))
            *found = *cmd;
    if (strcmp(name, (*found)->name) == 0)
        return GKV_OK;
    if (text_distance(name, (*found)->name) > strlen(name) / 2)
        return fault_set(err, GKV_E_INVALID, "unknown command '%s'", name);
    return fault_set(err, GKV_E_INVALID, "unknown command '%s': did you mean '%s'?", name,
                     (*found)->name);
}

static gkv_status choose_command(invocation *call, const char *name, fault *err)
{
    const command *cmd;
    TRY(command_find(name, &cmd, err));
    call->command = cmd;
    option *rows = calloc(cmd->flag_count + 1, sizeof *rows);
    call->settings = calloc(1, cmd->settings_bytes + 1);
    call->flags = (option_set){.rows = rows, .target = call->settings};
    if (!rows || !call->settings)
        return fault_no_memory(err);
    for (; call->flags.count < cmd->flag_count; call->flags.count++)
        rows[call->flags.count] = cmd->flags[call->flags.count].option;
    return option_set_defaults(&call->flags, err);
}

static gkv_status check_usage(const invocation *call, fault *err)
{
    const command *cmd = call->command;
    if (!cmd)
        return fault_set(err, GKV_E_INVALID, "no command given");
    if (call->json && !cmd->prints_data)
        return fault_set(err, GKV_E_INVALID, "%s prints no data, so it has no --json", cmd->name);
    if (call->operand_count < cmd->min_operands)
        return fault_set(err, GKV_E_INVALID, "expected %s", cmd->operands);
    if (call->operand_count > cmd->max_operands)
        return fault_set(err, GKV_E_INVALID, "unexpected '%s'%s", call->operands[cmd->max_operands],
                         cmd->operands && strstr(cmd->operands, "GLOB")
                             ? ": put a pattern in quotes, so that the shell leaves it alone"
                             : "");
    return GKV_OK;
}

/* Negative numbers are keys and slices. */
static bool is_flag(const char *word)
{
    return word[0] == '-' && word[1] && !isdigit((unsigned char)word[1]);
}

gkv_status invocation_parse(invocation *call, int argc, char **argv, wish *wanted, fault *err)
{
    *wanted = WISH_RUN;
    *call = (invocation){.operands = calloc((size_t)argc + 1, sizeof *call->operands),
                         .options = calloc((size_t)argc + 1, sizeof *call->options)};
    if (!call->operands || !call->options)
        return fault_no_memory(err);

    bool flags_ended = false;
    for (char **at = argv + (argc > 0); *at && *wanted == WISH_RUN; at++) {
        if (!flags_ended && strcmp(*at, "--") == 0) {
            flags_ended = true;
        } else if (!flags_ended && is_flag(*at)) {
            TRY(parse_flag(call, &at, wanted, err));
        } else if (!call->command) {
            TRY(choose_command(call, *at, err));
        } else {
            call->operands[call->operand_count++] = *at;
            flags_ended |= call->command->takes_program;
        }
    }
    return *wanted == WISH_RUN ? check_usage(call, err) : GKV_OK;
}

struct possession {
    struct possession *older;
    void *thing;
    void (*release)(void *thing);
};

void *invocation_own(invocation *call, void *thing, void (*release)(void *thing))
{
    struct possession *newest = must(malloc(sizeof *newest));
    *newest = (struct possession){call->owned, thing, release};
    call->owned = newest;
    return thing;
}

static void release_list(void *list)
{
    gkv_list_free(list);
}

gkv_list *invocation_own_list(invocation *call, gkv_list *list)
{
    return invocation_own(call, list, release_list);
}

static void release_json(void *value)
{
    json_decref(value);
}

json_t *invocation_own_json(invocation *call, json_t *value)
{
    return invocation_own(call, value, release_json);
}

void invocation_fini(invocation *call)
{
    for (struct possession *newest; (newest = call->owned); free(newest)) {
        call->owned = newest->older;
        newest->release(newest->thing);
    }
    option_set_fini(&call->flags);
    free((void *)call->flags.rows);
    free(call->settings);
    free(call->options);
    free(call->operands);
}

const char *invocation_option(const invocation *call, const char *name)
{
    for (size_t i = 0; i < call->option_count; i++)
        if (strcmp(call->options[i].name, name) == 0)
            return call->options[i].value;
    return NULL;
}

void put_assignment(writer *w, const char *name, const char *value)
{
    put_u8(w, ' ');
    put_bytes(w, name, strlen(name));
    put_bytes(w, "=\"", 2);
    for (; *value; value++) {
        if (*value == '"' || *value == '\\')
            put_u8(w, '\\');
        put_bytes(w, value, 1);
    }
    put_u8(w, '"');
}

char *invocation_options_text(const invocation *call, const char *defaults)
{
    writer w = {0};
    put_bytes(&w, defaults, defaults ? strlen(defaults) : 0);
    for (size_t i = 0; i < call->option_count; i++)
        put_assignment(&w, call->options[i].name, call->options[i].value);
    put_u8(&w, '\0');
    if (!w.failed)
        return (char *)w.data;
    writer_fini(&w);
    return NULL;
}

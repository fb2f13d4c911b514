#include "base/text.h"
#include "client/cli/command.h"

#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define SECRET_BYTES 32
#define MAX_NAME_BYTES 64

typedef struct settings {
    int role;
    char *jobs;
} settings;

static const char *role_name(int index)
{
    static const char *const names[] = {"read", "write", "admin"};
    return NAME_AT(names, index);
}

static const flag flags[] = {
    {'r',
     "ROLE",
     {"role", OPTION_CHOICE, offsetof(settings, role), "write",
      "read inspects; write also trains; admin also drops, evicts and aborts",
      .choice = role_name}},
    {0,
     "GLOB",
     {"jobs", OPTION_TEXT, offsetof(settings, jobs), "*",
      "the jobs that it may use, as does --job"}},
};

static gkv_status check_field(const char *what, const char *text, size_t max_bytes, fault *err)
{
    bool plain = *text && *text != '#' && strlen(text) <= max_bytes && text_is_utf8(text);
    for (const char *c = text; *c; c++)
        plain &= (unsigned char)*c > ' ' && *c != '\x7f';
    if (plain)
        return GKV_OK;
    return fault_set(err, GKV_E_INVALID,
                     "the %s '%s' must be one word of up to %zu bytes that does not start with '#'",
                     what, text, max_bytes);
}

/* The shell makes the file of "keygen > FILE" readable by all. */
static void keep_new_file_private(void)
{
    struct stat out;
    if (fstat(STDOUT_FILENO, &out) == 0 && S_ISREG(out.st_mode) && out.st_size == 0)
        fchmod(STDOUT_FILENO, out.st_mode & S_IRWXU);
}

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    const char *name = call->operands[0], *jobs = invocation_option(call, "job");
    if (!jobs || option_given(&call->flags, "jobs"))
        jobs = s->jobs ? s->jobs : "";

    struct {
        uint8_t secret[SECRET_BYTES];
        uint32_t tag;
    } random;
    if (getentropy(&random, sizeof random) != 0)
        return fault_errno(err, "cannot get random bytes");
    char fresh_name[16];
    snprintf(fresh_name, sizeof fresh_name, "key-%08x", random.tag);
    if (!name)
        name = fresh_name;
    TRY(check_field("name", name, MAX_NAME_BYTES, err));
    TRY(check_field("pattern", jobs, GKV_MAX_JOB_BYTES, err));

    keep_new_file_private();
    printf("%s ", name);
    for (size_t i = 0; i < SECRET_BYTES; i++)
        printf("%02x", random.secret[i]);
    printf(" %s %s\n", role_name(s->role), jobs);
    return GKV_OK;
}

const command command_keygen = {
    .name = "keygen",
    .operands = "[NAME]",
    .summary = "make a key for TLS",
    .help = "Prints 'NAME SECRET ROLE JOB-GLOB'. Add the line to the servers' --keys file, and\n"
            "give it to clients as their key_file. A new file that it is written to becomes\n"
            "readable by its owner alone.\n"
            "\n"
            "  gradkv keygen vision --jobs 'vision-*' > vision.key",
    .max_operands = 1,
    FLAGS(settings, flags),
    .run = run,
};

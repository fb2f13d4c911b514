#include "server/config.h"

#include "base/log.h"
#include "base/text.h"
#include "server/inifile.h"
#include "server/machine.h"
#include "server/sum.h"
#include "wire/hello.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FIELD(name, type) #name, type, offsetof(settings, name)

/* The help of a setting that takes a value starts with a word for that value. */
static const option rows[] = {
    {FIELD(listen, OPTION_TEXT), "127.0.0.1:7411",
     "HOST:PORT where clients connect; port 0 picks a free one"},
    {FIELD(threads, OPTION_INT), NULL,
     "N lanes, each a thread with its share of every job (default: half the cores, at most 4)", 1,
     MAX_LANES},
    {FIELD(data_dir, OPTION_TEXT), NULL,
     "DIR where checkpoints are kept, and where jobs are saved from a stop to the next start"},
    {FIELD(max_memory, OPTION_SIZE), NULL,
     "SIZE limit on all jobs' data, such as 64G (default: 3/4 of the machine's or cgroup's memory)",
     1, INFINITY},
    {FIELD(max_job_memory, OPTION_SIZE), NULL, "SIZE limit on each job's data (default: none)"},
    {FIELD(sum, OPTION_CHOICE), "auto", "HOW what adds gradients: auto, simd, blas or scalar",
     .choice = sum_method_name},
    {FIELD(metrics, OPTION_TEXT), NULL,
     "HOST:PORT serve /metrics and /healthz over HTTP; a port alone means 127.0.0.1"},
    {FIELD(public_metrics, OPTION_BOOL), "false",
     "allow --metrics beyond loopback, where anyone can read the names of jobs"},
    {FIELD(keys, OPTION_TEXT), NULL,
     "FILE require TLS and one of these keys (see gradkv keygen); it also gives certificates their "
     "roles"},
    {FIELD(tls_cert, OPTION_TEXT), NULL, "FILE the server's certificate chain, in PEM"},
    {FIELD(tls_key, OPTION_TEXT), NULL, "FILE its private key"},
    {FIELD(tls_ca, OPTION_TEXT), NULL, "FILE the authority that signs clients' certificates"},
    {FIELD(insecure, OPTION_BOOL), "false",
     "allow listening beyond loopback without authentication"},
    {FIELD(shared_memory, OPTION_CHOICE), "auto",
     "WHEN auto, or off for TCP even with clients on this host", .choice = auto_or_off_name},
    {FIELD(etcd, OPTION_TEXT), NULL,
     "URLS of an etcd, which keeps the maps of jobs with replicas or spare slots"},
    {FIELD(cluster, OPTION_TEXT), "default",
     "NAME that the daemons of one cluster share in that etcd"},
    {FIELD(etcd_ca, OPTION_TEXT), NULL, "FILE the authority that signed etcd's certificate"},
    {FIELD(etcd_cert, OPTION_TEXT), NULL, "FILE a certificate to show to etcd"},
    {FIELD(etcd_key, OPTION_TEXT), NULL, "FILE its private key"},
    {FIELD(advertise, OPTION_TEXT), NULL,
     "HOST:PORT by which the cluster's daemons and workers reach this one (default: where it "
     "listens, or this host's name)"},
    {FIELD(peers, OPTION_TEXT), NULL,
     "LIST of the daemons that it may dial, as they advertise themselves (default: on loopback, "
     "any there)"},
    {FIELD(peer_key, OPTION_TEXT), NULL,
     "FILE the key that it shows them, which must be an admin's"},
    {FIELD(peer_timeout, OPTION_TIME), "5s", "TIME of silence after which another daemon is dead",
     MIN_TIMEOUT_S, MAX_TIMEOUT_S},
    {FIELD(log, OPTION_CHOICE), "info", "LEVEL off, error, warn, info or debug",
     .choice = log_level_name},

    {FIELD(config, OPTION_TEXT), NULL,
     "FILE read settings, as lines such as 'max-memory = 64G'; flags override them"},
    {FIELD(check, OPTION_BOOL), NULL,
     "check the settings, keys, certificates and data directory, print the settings and exit"},
    {FIELD(help, OPTION_BOOL), NULL, "print this help"},
    {FIELD(version, OPTION_BOOL), NULL, "print the version"},
};

enum { FILE_ROWS = COUNT_OF(rows) - 4 }; /* the rest are of the command line only */

static option_set table_of(settings *s, size_t count)
{
    return (option_set){rows, count, s};
}

static short_text spelled(const char *name)
{
    short_text out;
    text_copy(out.text, sizeof out.text, name);
    for (char *c = out.text; (c = strchr(c, '_'));)
        *c = '-';
    return out;
}

static const option *find_row(const char *name, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(spelled(rows[i].name).text, spelled(name).text) == 0)
            return &rows[i];
    return NULL;
}

static gkv_status parse_metrics_address(address *out, const char *text, fault *err)
{
    const char *port = text + (*text == ':');
    if (port[strspn(port, "0123456789")] != '\0')
        return address_parse(out, text, err);
    char full[64] = "127.0.0.1:";
    text_append(full, sizeof full, "%s", port);
    return address_parse(out, full, err);
}

static gkv_status assign(settings *s, size_t count, const char *name, const char *value, fault *err)
{
    option_set table = table_of(s, count);
    TRY(option_assign(&table, 1, name, value, err));
    TRY(address_parse(&s->listen_address, s->listen ? s->listen : "", err));
    return s->metrics ? parse_metrics_address(&s->metrics_address, s->metrics, err) : GKV_OK;
}

static bool is_path(const option *row)
{
    return strncmp(row->help, "FILE ", 5) == 0 || strncmp(row->help, "DIR ", 4) == 0;
}

static bool cannot_be_dialled(const char *text)
{
    address a;
    return address_parse(&a, text, &(fault){0}) == GKV_OK &&
           (address_is_anywhere(&a) || a.port == 0);
}

/* `value` is as it was written, and has been assigned. True if it is the first mistake. */
static bool note_mistake(settings *s, const option *row, const char *value)
{
    if (s->mistake.status != GKV_OK)
        return false;
    uint64_t bytes = row->type == OPTION_SIZE ? *(uint64_t *)((char *)s + row->offset) : 0;
    const char *stray = row->offset == offsetof(settings, peers) ? strpbrk(value, ";\"'") : NULL;
    if (bytes > 0 && bytes < MIB)
        fault_format(&s->mistake, GKV_E_INVALID,
                     "%s = %s is only %s: give a size with its unit, such as 512M or 64G",
                     spelled(row->name).text, value, text_size(bytes).text);
    else if (is_path(row) && strchr("~$%", *value) && strncmp(value, "%d/", 3) != 0)
        fault_format(
            &s->mistake, GKV_E_INVALID,
            "%s = %s: '%c' is not expanded, so give the full path, or ./%s if that is its name",
            spelled(row->name).text, value, *value, value);
    else if (stray)
        fault_format(&s->mistake, GKV_E_INVALID,
                     "peers = %s: no host's name has '%c': write a list as ps1,ps2", value, *stray);
    else if (row->offset == offsetof(settings, advertise) && cannot_be_dialled(value))
        fault_format(&s->mistake, GKV_E_INVALID,
                     "advertise = %s is no address to dial: give this host's own, with its port",
                     value);
    return s->mistake.status != GKV_OK;
}

static gkv_status set_defaults(settings *s, fault *err)
{
    machine here = machine_measure("");
    *s = (settings){.threads = (int64_t)max_u64(1, min_u64(4, here.cores / 2)),
                    .max_memory = here.memory_bytes / 4 * 3};
    option_set table = table_of(s, COUNT_OF(rows));
    TRY(option_set_defaults(&table, err));
    return address_parse(&s->listen_address, s->listen, err);
}

static gkv_status refuse_flag(const char *name, fault *err)
{
    const option *nearest = rows;
    for (const option *row = rows; row < rows + COUNT_OF(rows); row++)
        if (text_distance(name, row->name) < text_distance(name, nearest->name))
            nearest = row;
    return option_refuse_name(name, spelled(nearest->name).text, err);
}

gkv_status config_from_flags(settings *s, int argc, char **argv, fault *err)
{
    TRY(set_defaults(s, err));
    for (int i = 1; i < argc; i++) {
        const char *word = strcmp(argv[i], "-h") == 0 ? "--help" : argv[i];
        if (strncmp(word, "--", 2) != 0)
            return fault_set(err, GKV_E_INVALID, "unexpected argument '%s'", word);
        char name[64];
        text_copy(name, min_u64(sizeof name, strcspn(word + 2, "=") + 1), word + 2);
        const option *row = find_row(name, COUNT_OF(rows));
        if (!row)
            return refuse_flag(name, err);
        const char *equals = strchr(word, '=');
        bool is_switch = row->type == OPTION_BOOL;
        const char *value = equals ? equals + 1 : is_switch ? "true" : argv[++i];

        /* An unset shell variable must not quietly turn `--keys "$KEYS"` off. */
        if (!value || !*value)
            return fault_set(err, GKV_E_INVALID, "--%s needs a value", name);
        TRY(assign(s, COUNT_OF(rows), name, value, err));
        note_mistake(s, row, value);
        s->flags_given |= (uint64_t)1 << (row - rows);
    }
    return GKV_OK;
}

/* %d/ is the service's credentials, as in systemd's units. Other relative paths start at the
 * configuration file. */
static gkv_status locate(const char *config, const char *path, char **out, fault *err)
{
    const char *slash = strrchr(config, '/'), *credentials = getenv("CREDENTIALS_DIRECTORY");
    int len;
    if (strncmp(path, "%d/", 3) != 0)
        len = asprintf(out, "%.*s%s", slash && *path != '/' ? (int)(slash + 1 - config) : 0, config,
                       path);
    else if (credentials)
        len = asprintf(out, "%s%s", credentials, path + 2);
    else
        return fault_set(err, GKV_E_INVALID, "%s needs CREDENTIALS_DIRECTORY, which systemd sets",
                         path);
    return len < 0 ? fault_no_memory(err) : GKV_OK;
}

typedef struct reading {
    settings *settings;
    settings overridden; /* takes the lines that a flag overrides, so that they are checked too */
    unsigned lines[FILE_ROWS];
} reading;

static gkv_status on_setting(void *arg, const char *name, const char *value, unsigned line,
                             fault *err)
{
    reading *r = arg;
    const option *row = find_row(name, FILE_ROWS);
    if (!row)
        return assign(&r->overridden, FILE_ROWS, name, value, err); /* fails, with a suggestion */
    size_t index = (size_t)(row - rows);
    if (r->lines[index])
        return fault_set(err, GKV_E_INVALID, "%s is already set on line %u", name, r->lines[index]);
    if (!*value)
        return fault_set(err, GKV_E_INVALID, "%s needs a value", name);
    r->lines[index] = line;

    settings *s = r->settings;
    if (s->flags_given >> index & 1)
        return assign(&r->overridden, FILE_ROWS, name, value, err);
    char *path = NULL;
    if (is_path(row))
        TRY(locate(s->config, value, &path, err));
    gkv_status status = assign(s, FILE_ROWS, name, path ? path : value, err);
    free(path);
    if (status == GKV_OK && note_mistake(s, row, value))
        fault_prefix(&s->mistake, "%s, line %u", s->config, line);
    return status;
}

gkv_status config_from_file(settings *s, fault *err)
{
    if (!s->config)
        return GKV_OK;
    reading r = {.settings = s};
    gkv_status status = set_defaults(&r.overridden, err);
    if (status == GKV_OK)
        status = inifile_read(s->config, on_setting, &r, err);
    config_fini(&r.overridden);
    return status;
}

void config_fini(settings *s)
{
    option_set table = table_of(s, COUNT_OF(rows));
    option_set_fini(&table);
}

static void print_wrapped(FILE *out, const char *text, int indent)
{
    for (int column = indent; *text;) {
        int len = (int)strcspn(text + 1, " ") + 1;
        if (column + len > 80) {
            column = fprintf(out, "\n%*s", indent, "") - 1;
            text++, len--;
        }
        column += fprintf(out, "%.*s", len, text);
        text += len;
    }
    fputc('\n', out);
}

void config_print_help(FILE *out)
{
    fputs("usage: gradkvd [FLAGS]\n\n"
          "The gradkv parameter server. It holds the tensors of any number of jobs, sums the\n"
          "gradients that their workers push, and serves the results. Once it is ready it\n"
          "prints 'listening on HOST:PORT'. SIGHUP makes it read its keys and certificates\n"
          "again, and SIGTERM or SIGINT stops it.\n\nFlags:\n",
          out);
    for (const option *row = rows; row < rows + COUNT_OF(rows); row++) {
        int word = row->type == OPTION_BOOL ? 0 : (int)strcspn(row->help, " ") + 1;
        char flag[64] = "", help[256] = "";
        text_append(flag, sizeof flag, "--%s %.*s", spelled(row->name).text, word, row->help);
        text_copy(help, sizeof help, row->help + word);
        if (word > 0 && row->fallback)
            text_append(help, sizeof help, " (default: %s)", row->fallback);
        print_wrapped(out, help, fprintf(out, "  %-23s", flag));
    }
}

void config_print(const settings *s, FILE *out)
{
    for (const option *row = rows; row < rows + FILE_ROWS; row++) {
        char value[4096];
        option_format(row, s, value, sizeof value);
        if (*value)
            fprintf(out, "%s = %s\n", spelled(row->name).text, value);
    }
}

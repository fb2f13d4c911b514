#include "client/lib/settings.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "client/lib/launcher.h"
#include "schema/slot_map.h"
#include "wire/generation.h"
#include "wire/hello.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VARIABLE_PREFIX "GRADKV_"

const char *mode_name(int id)
{
    static const char *const names[] = {"ps", "allreduce", "hybrid"};
    return NAME_AT(names, id);
}

static const char *algorithm_name(int id)
{
    static const char *const names[] = {"direct", "ring"};
    return NAME_AT(names, id);
}

static const char *if_exists_name(int id)
{
    static const char *const names[] = {"resume", "replace", "fail"};
    return NAME_AT(names, id);
}

static const char *role_name(int id)
{
    static const char *const names[] = {"worker", "observer"};
    return NAME_AT(names, id);
}

static const char *on_loss_name(int id)
{
    static const char *const names[] = {"fail", "continue"};
    return NAME_AT(names, id);
}

#define AT(field) offsetof(settings, field)
#define WAIT_RANGE 0.01, 1e8

static const option rows[] = {
    {"servers", OPTION_TEXT, AT(servers), NULL, "host:port,...; the port defaults to 7411"},
    {"mode", OPTION_CHOICE, AT(mode), NULL,
     "ps, allreduce or hybrid; by default ps if there are servers", .choice = mode_name},
    {"root", OPTION_TEXT, AT(root), NULL,
     "host[:port] where rank 0 listens in allreduce and hybrid mode"},
    {"algorithm", OPTION_CHOICE, AT(algorithm), "direct",
     "direct or ring, for the allreduce call in allreduce mode", .choice = algorithm_name},
    {"job", OPTION_TEXT, AT(job), NULL, "the job's name; without one it is temporary"},
    {"run_id", OPTION_TEXT, AT(run_id), NULL,
     "what the ranks of one launch share, and no others; by default from the launcher"},
    {"if_exists", OPTION_CHOICE, AT(if_exists), "resume",
     "resume, replace or fail, if the job already has keys", .choice = if_exists_name},
    {"replicas", OPTION_INT, AT(replicas), "1",
     "copies of each slot of a job, when it is made: 1 or 2", 1, 2},
    {"slots", OPTION_INT, AT(slots), "0",
     "of a job, when it is made; 0 is one for each server, or four with replicas=2", 0,
     MOST_MAP_SLOTS},
    {"rank", OPTION_TEXT, AT(rank_text), NULL, "from 0, or auto for the next free one"},
    {"size", OPTION_INT, AT(size), NULL, "the number of ranks", 1, GKV_MAX_RANKS},
    {"name", OPTION_TEXT, AT(name), NULL,
     "what errors call this worker; by default its host and pid"},
    {"role", OPTION_CHOICE, AT(role), "worker",
     "worker, or an observer, which does not join the run", .choice = role_name},
    {"deterministic", OPTION_BOOL, AT(deterministic), "false", "sum in rank order"},
    {"on_loss", OPTION_CHOICE, AT(on_loss), "fail",
     "fail the run when a rank is lost, or continue without it", .choice = on_loss_name},
    {"min_workers", OPTION_INT, AT(min_workers), "1",
     "under on_loss=continue, how many open and regroup wait for", 1, GKV_MAX_RANKS},
    {"timeout", OPTION_TIME, AT(timeout_us), "10s", "silence after which a peer is dead",
     MIN_TIMEOUT_S, MAX_TIMEOUT_S},
    {"connect_timeout", OPTION_TIME, AT(connect_timeout_us), NULL,
     "how long servers and ranks have to start: 5m, or 3s for an observer", WAIT_RANGE},
    {"reconnect", OPTION_BOOL, AT(reconnect), "true",
     "an observer that has lost a server connects again in its next call"},
    {"stall_warning", OPTION_TIME, AT(stall_warning_us), "60s",
     "when to log which key waits for which ranks", WAIT_RANGE},
    {"stall_timeout", OPTION_TIME, AT(stall_timeout_us), "30m",
     "when to end such a wait, and the run", WAIT_RANGE},
    {"keep_checkpoints", OPTION_INT, AT(keep_checkpoints), "3",
     "how many of the newest checkpoints stay", 1, MAX_GENERATIONS},
    {"data_dir", OPTION_TEXT, AT(data_dir), NULL, "where allreduce mode keeps checkpoints"},
    {"checkpoint", OPTION_TEXT, AT(checkpoint), NULL,
     "an id, or latest: an observer reads that in place of the job"},
    {"key_file", OPTION_TEXT, AT(key_file), NULL, "a pre-shared key from gradkv keygen"},
    {"tls_ca", OPTION_TEXT, AT(tls_ca), NULL, "the authority that signed the peers' certificates"},
    {"tls_cert", OPTION_TEXT, AT(tls_cert), NULL, "this worker's certificate"},
    {"tls_key", OPTION_TEXT, AT(tls_key), NULL, "that certificate's private key"},
    {"shared_memory", OPTION_CHOICE, AT(shared_memory), "auto",
     "auto, or off for TCP even within a host", .choice = auto_or_off_name},
    {"host_reduce", OPTION_CHOICE, AT(host_reduce), "auto",
     "auto, or off for every rank to send for itself", .choice = auto_or_off_name},
    {"insecure", OPTION_BOOL, AT(insecure), "false",
     "let a rank listen beyond loopback without TLS"},
    {"log", OPTION_CHOICE, AT(log), "warn", "off, error, warn, info or debug",
     .choice = log_level_name},
    {"trace", OPTION_TEXT, AT(trace), NULL, "a Chrome trace file; %r stands for the rank"},
};

static option_set own_options(settings *s)
{
    return (option_set){rows, COUNT_OF(rows), s};
}

static gkv_status replace_text(char **field, const char *text, fault *err)
{
    free(*field);
    *field = strdup(text);
    return *field ? GKV_OK : fault_no_memory(err);
}

#define SEPARATORS ", "

static gkv_status parse_next_address(address *out, const char *name, const char **text, fault *err)
{
    char one[sizeof(address_text)];
    *text += strspn(*text, SEPARATORS);
    size_t len = strcspn(*text, SEPARATORS);
    text_copy(one, min_u64(len + 1, sizeof one), *text);
    *text += len;
    return address_parse(out, one, err) == GKV_OK ? GKV_OK : fault_prefix(err, "%s", name);
}

static gkv_status parse_servers(settings *s, fault *err)
{
    size_t most = 1;
    for (const char *c = s->servers; *c; c++)
        most += strchr(SEPARATORS, *c) != NULL;
    s->addresses = calloc(most, sizeof *s->addresses);
    if (!s->addresses)
        return fault_no_memory(err);

    for (const char *text = s->servers; text[strspn(text, SEPARATORS)];)
        TRY(parse_next_address(&s->addresses[s->address_count++], "servers", &text, err));
    if (s->address_count > MAX_SERVERS)
        return fault_set(err, GKV_E_INVALID, "there can be at most %d servers", MAX_SERVERS);
    return s->address_count ? GKV_OK : fault_set(err, GKV_E_INVALID, "servers names no host");
}

static gkv_status settle_rank(settings *s, const option_set *set, const launcher *from, fault *err)
{
    bool alone = from->in_script && !s->rank_text;
    if (!option_given(set, "size"))
        s->size = from->size > 0 && !alone ? from->size : 1;
    int64_t rank = from->rank >= 0 ? from->rank : s->on_loss == ON_LOSS_CONTINUE ? -1 : 0;
    if (s->rank_text && strcmp(s->rank_text, "auto") == 0) {
        rank = -1;
    } else if (s->rank_text) {
        char *end;
        rank = strtoll(s->rank_text, &end, 10);
        if (*end || rank < 0)
            return fault_set(err, GKV_E_INVALID, "rank=%s: expected a number from 0, or auto",
                             s->rank_text);
    }
    if (s->size > GKV_MAX_RANKS)
        return fault_set(err, GKV_E_INVALID, "a run has at most %d ranks", GKV_MAX_RANKS);
    if (from->rank >= 0 && from->size < 0 && !alone && !option_given(set, "size"))
        return fault_set(err, GKV_E_INVALID,
                         "%s gives the rank but not the number of ranks: set GRADKV_SIZE",
                         from->name);
    if (rank >= s->size)
        return fault_set(err, GKV_E_INVALID,
                         "rank=%" PRId64 " is not below size=%" PRId64 ": give the number of ranks "
                         "as size or GRADKV_SIZE",
                         rank, s->size);
    s->rank = rank < 0 ? RANK_ANY : (uint32_t)rank;
    return GKV_OK;
}

static gkv_status name_temporary_job(settings *s, const launcher *from, fault *err)
{
    char name[GKV_MAX_JOB_BYTES + 1] = "unnamed";
    s->temporary = true;
    if (s->size == 1 && s->on_loss == ON_LOSS_FAIL)
        text_append(name, sizeof name, "-%d-%" PRIx64, (int)getpid(),
                    clock_now_us() ^ (uintptr_t)s << 16 >> 16);
    else if (*from->run_id)
        text_append(name, sizeof name, "-%s", from->run_id);
    else
        s->nameless = s->mode != MODE_ALLREDUCE || !s->root;
    return replace_text(&s->job, name, err);
}

static gkv_status refuse(const char *what, const char *why, fault *err)
{
    return fault_set(err, GKV_E_UNSUPPORTED, "%s: %s", what, why);
}

static gkv_status check_mode(const settings *s, fault *err)
{
    if (s->algorithm == ALGORITHM_RING && s->deterministic)
        return refuse("algorithm=ring cannot do deterministic=true",
                      "it does not sum in rank order", err);
    if (s->checkpoint && s->role == ROLE_WORKER)
        return refuse("checkpoint=ID needs role=observer", "a worker calls restore", err);
    if (s->mode == MODE_HYBRID && s->algorithm == ALGORITHM_RING)
        return refuse("mode=hybrid cannot do algorithm=ring", "a ring has no use for servers", err);
    if (s->mode == MODE_HYBRID && s->on_loss == ON_LOSS_CONTINUE)
        return refuse("mode=hybrid cannot do on_loss=continue",
                      "a lost rank takes its part of every collective with it", err);
    if (s->mode == MODE_PS && s->algorithm == ALGORITHM_RING && s->role == ROLE_WORKER)
        return refuse("mode=ps cannot do algorithm=ring", "a ring is among the ranks", err);
    if (s->mode != MODE_ALLREDUCE)
        return s->servers ? GKV_OK
                          : fault_set(err, GKV_E_INVALID, "mode=%s needs servers=host:port,...",
                                      mode_name(s->mode));
    if (s->role == ROLE_OBSERVER)
        return refuse("mode=allreduce cannot do role=observer", "give servers=host:port,...", err);
    if (s->on_loss == ON_LOSS_CONTINUE)
        return refuse("mode=allreduce cannot do on_loss=continue",
                      "a lost rank takes its part of every key with it", err);
    return GKV_OK;
}

static gkv_status settle_root(settings *s, const launcher *from, fault *err)
{
    if (s->size == 1) {
        s->rank = 0;
        return GKV_OK;
    }
    /* The ranks can also learn each other's addresses from the servers alone. */
    if (s->mode == MODE_HYBRID && (s->rank == RANK_ANY || (!s->root && !*from->root)))
        return GKV_OK;
    if (s->rank == RANK_ANY)
        return refuse("mode=allreduce cannot do rank=auto", "rank 0 has to know that it is", err);
    if (!s->root && !*from->root)
        return fault_set(err, GKV_E_INVALID,
                         "%" PRId64 " ranks need somewhere to meet: give servers=host:port,..., or "
                         "for allreduce mode root=host:port of rank 0",
                         s->size);
    const char *root = s->root ? s->root : from->root;
    s->root_by_run_id = !s->root;
    if (!root[strspn(root, SEPARATORS)])
        return fault_set(err, GKV_E_INVALID, "root names no host");
    return parse_next_address(&s->root_address, "root", &root, err);
}

static gkv_status settle(settings *s, const option_set *set, fault *err)
{
    if (!option_given(set, "mode"))
        s->mode = s->servers ? MODE_PS : MODE_ALLREDUCE;
    if (s->mode == MODE_HYBRID && s->role == ROLE_OBSERVER)
        s->mode = MODE_PS; /* the keys are on the servers */
    if (!option_given(set, "connect_timeout"))
        s->connect_timeout_us = s->role == ROLE_OBSERVER ? 3000000 : 300000000;
    TRY(check_mode(s, err));
    if (s->job)
        TRY(check_name("job", s->job, GKV_MAX_JOB_BYTES, err));
    if (s->mode != MODE_ALLREDUCE)
        TRY(parse_servers(s, err));
    if (s->role == ROLE_OBSERVER)
        return GKV_OK;

    launcher from;
    TRY(launcher_detect(&from, s->run_id, err));
    s->launcher = from.name;
    s->launch = from.launch;
    s->several_hosts = from.several_hosts && !s->root;
    TRY(settle_rank(s, set, &from, err));
    if (!s->job)
        TRY(name_temporary_job(s, &from, err));
    return s->mode == MODE_PS ? GKV_OK : settle_root(s, &from, err);
}

static gkv_status settle_map(settings *s, fault *err)
{
    enum { SLOTS_PER_SERVER = 4 };
    if (s->slots && s->slots < s->address_count)
        return fault_set(err, GKV_E_INVALID, "slots=%" PRId64 " is fewer than the %u servers",
                         s->slots, s->address_count);
    s->makes_map = (s->replicas > 1 || s->slots > s->address_count) && s->job;
    if (!s->slots)
        s->slots = (int64_t)min_u64(SLOTS_PER_SERVER * (uint64_t)s->address_count, MOST_MAP_SLOTS);
    if (s->makes_map && s->mode == MODE_ALLREDUCE)
        return refuse("mode=allreduce cannot do replicas or slots", "give servers=host:port,...",
                      err);
    if (s->makes_map && s->temporary)
        return refuse("replicas and slots need a job's name", "give job=NAME", err);
    return GKV_OK;
}

gkv_status settings_init(settings *s, const char *options, fault *err)
{
    *s = (settings){0};
    option_set sets[] = {own_options(s), spec_options(&s->key_defaults)};
    TRY(option_set_defaults(&sets[0], err));
    TRY(option_parse(sets, COUNT_OF(sets), options, err));
    int64_t replicas = s->replicas, slots = s->slots;
    for (size_t i = 0; i < COUNT_OF(sets); i++)
        TRY(option_read_environment(&sets[i], VARIABLE_PREFIX, err));
    /* A tool must not make a job only because the environment says how a trainer would. */
    if (s->role == ROLE_OBSERVER) {
        s->replicas = replicas;
        s->slots = slots;
    }
    s->key_defaults.given = sets[1].given;
    if (option_given(&sets[1], "shape"))
        return fault_set(err, GKV_E_INVALID, "shape is an option of one key: give it to init");
    TRY(settle(s, &sets[0], err));
    return settle_map(s, err);
}

gkv_status settings_for_observer(settings *s, const settings *of, const char *servers,
                                 const char *job, fault *err)
{
    *s = (settings){
        .servers = strdup(servers),
        .job = job ? strdup(job) : NULL,
        .role = ROLE_OBSERVER,
        .shared_memory = of->shared_memory,
        .timeout_us = of->timeout_us,
        .stall_warning_us = of->stall_warning_us,
        .stall_timeout_us = of->stall_timeout_us,
    };
    return s->servers && (s->job || !job) ? parse_servers(s, err) : fault_no_memory(err);
}

void settings_fini(settings *s)
{
    option_set set = own_options(s);
    option_set_fini(&set);
    free(s->addresses);
}

void settings_format(const settings *s, const char *name, char *out, size_t out_bytes)
{
    char value[TERM_TEXT_BYTES / 4] = "";
    for (const option *row = rows; row < rows + COUNT_OF(rows); row++)
        if (strcmp(row->name, name) == 0)
            option_format(row, s, value, sizeof value);
    char raw[TERM_TEXT_BYTES];
    snprintf(raw, sizeof raw, "%s=%s", name, value);
    text_escape(out, out_bytes, raw);
}

/* The public view of both tables. */
static gkv_option_info catalogue[128];

static void fill_catalogue(void)
{
    spec_draft draft = {0};
    option_set sets[] = {own_options(NULL), spec_options(&draft)};
    gkv_option_info *info = catalogue;
    for (size_t i = 0; i < COUNT_OF(sets); i++)
        for (const option *row = sets[i].rows; row < sets[i].rows + sets[i].count; row++)
            *info++ =
                (gkv_option_info){row->name, row->fallback ? row->fallback : "", row->help, i > 0};
}

const gkv_option_info *gkv_option(size_t index)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_catalogue);
    return index < COUNT_OF(catalogue) && catalogue[index].name ? &catalogue[index] : NULL;
}

/* `name` is a variable's, without the prefix. */
static void warn_of_typo(const logger *log, const char *name)
{
    char nearest[64] = "";
    size_t least = SIZE_MAX;
    for (size_t i = 0; gkv_option(i); i++) {
        char known[sizeof nearest];
        text_copy(known, sizeof known, gkv_option(i)->name);
        for (char *c = known; *c; c++)
            if (*c >= 'a' && *c <= 'z')
                *c = (char)(*c - 'a' + 'A');
        size_t distance = text_distance(name, known);
        if (distance < least) {
            least = distance;
            text_copy(nearest, sizeof nearest, known);
        }
    }
    if (least > 0 && least <= strlen(name) / 3)
        log_warn(log, "%s%s is no option, and is ignored: did you mean %s%s?", VARIABLE_PREFIX,
                 name, VARIABLE_PREFIX, nearest);
}

void settings_warn(const settings *s, const logger *log)
{
    for (char **pair = environ; pair && *pair; pair++) {
        char name[64];
        if (sscanf(*pair, VARIABLE_PREFIX "%63[A-Z0-9_]", name) == 1)
            warn_of_typo(log, name);
    }
    if (s->nameless && (s->rank == 0 || s->rank == RANK_ANY))
        log_warn(log,
                 "this run has neither a job nor a run id, so its ranks can be mixed up with those "
                 "of another such run: set GRADKV_JOB, or GRADKV_RUN_ID to a text of this launch's "
                 "own");
}

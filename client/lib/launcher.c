#include "launcher.h"

#include "base/text.h"
#include "net/address.h"
#include "net/sharing.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* Below torchrun's defaults, Kubernetes' node ports and Linux's ephemeral ports. */
#define FIRST_PORT 20000
#define PORT_COUNT 9000

#define MAX_ANCESTORS 16
#define MAX_TABLE_BYTES (4 * MIB)

/* What a launcher reveals beyond rank and size. Each member must come out the same in all ranks. */
typedef struct clues {
    int64_t size;
    bool one_host, several_hosts; /* neither, if it does not say */
    bool in_script;
    char host[256]; /* rank 0's */
    char id[512];
} clues;

/* "" when it is not set. */
static const char *variable(const char *name)
{
    const char *value = name ? getenv(name) : NULL;
    return value ? value : "";
}

static const char *either(const char *first, const char *second)
{
    return *first ? first : second;
}

static bool variable_is(const char *name, int64_t number)
{
    return *variable(name) && strtoll(variable(name), NULL, 10) == number;
}

static uint64_t hash_text(const char *text)
{
    return XXH64(text, strlen(text), 0);
}

/* Reads as much of a file as fits before a NUL, and returns the length: 0 if it cannot. */
static size_t read_start(const char *path, char *out, size_t out_bytes)
{
    FILE *file = fopen(path, "re");
    size_t len = file ? fread(out, 1, out_bytes - 1, file) : 0;
    if (file)
        fclose(file);
    out[len] = '\0';
    return len;
}

static void set_host(clues *c, const char *host, size_t len)
{
    snprintf(c->host, sizeof c->host, "%.*s", (int)len, host);
}

/* `name` is the variable that counts this host's ranks. */
static void count_hosts(clues *c, const char *name)
{
    c->one_host |= variable_is(name, c->size);
    c->several_hosts = *variable(name) && !c->one_host;
}

/* Whether a launcher's ranks can meet at that host only if they are all on this one. */
static bool is_only_here(const clues *c, const char *host)
{
    address a = {0};
    text_copy(a.host, sizeof a.host, host);
    return *host ? address_is_loopback(&a) : c->one_host;
}

/* For an id that launches on other hosts may have too, such as one made of a port on loopback. */
static void add_this_host(clues *c)
{
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    text_append(c->id, sizeof c->id, "@%016" PRIx64, hash_text(name) ^ sharing_machine());
}

static void inspect_torchrun(clues *c)
{
    count_hosts(c, "LOCAL_WORLD_SIZE");
    const char *run_id = variable("TORCHELASTIC_RUN_ID"), *host = variable("MASTER_ADDR");
    if (!*run_id && !*variable("MASTER_PORT"))
        return;
    /* The run id may be "none", and then only the store's address tells launches apart. Each host
     * counts restarts for itself, so several hosts may disagree on the count. */
    text_append(c->id, sizeof c->id, "%s-%s:%s-%s", run_id, host, variable("MASTER_PORT"),
                c->one_host ? variable("TORCHELASTIC_RESTART_COUNT") : "");
    /* Without an agent, the ranks of one host may be in containers that look like several. */
    if (is_only_here(c, host) || (c->one_host && *run_id))
        add_this_host(c);
}

static void inspect_mindspore(clues *c)
{
    text_copy(c->host, sizeof c->host, variable("MS_SCHED_HOST"));
    if (*variable("MS_SCHED_PORT"))
        text_append(c->id, sizeof c->id, "%s:%s", c->host, variable("MS_SCHED_PORT"));

    /* The table is all that such ranks share, and its path differs between hosts. */
    char *table = malloc(MAX_TABLE_BYTES);
    if (table && read_start(variable("RANK_TABLE_FILE"), table, MAX_TABLE_BYTES) > 0) {
        text_append(c->id, sizeof c->id, "%016" PRIx64, hash_text(table));
        const char *count = strstr(table, "\"server_count\"");
        if (count) {
            count += strlen("\"server_count\"");
            c->one_host |= strtol(count + strspn(count, " \t\r\n:\""), NULL, 10) == 1;
        }
    }
    free(table);
    count_hosts(c, "DEVICE_NUM");
    if (*c->id && is_only_here(c, c->host))
        add_this_host(c);
}

static void inspect_open_mpi(clues *c)
{
    count_hosts(c, "OMPI_COMM_WORLD_LOCAL_SIZE");
    /* Version 4 has only 16 varying bits in its job id, but also a random key, which stays secret.
     */
    const char *job = either(variable("PMIX_NAMESPACE"), variable("OMPI_MCA_ess_base_jobid"));
    if (*job)
        text_append(c->id, sizeof c->id, "%s-%08" PRIx32, job,
                    (uint32_t)hash_text(variable("OMPI_MCA_orte_precondition_transports")));

    /* This is where mpirun runs, which is where it puts rank 0 unless told otherwise. */
    const char *host = strstr(variable("OMPI_MCA_orte_hnp_uri"), "tcp://");
    if (host) {
        host += strlen("tcp://");
        set_host(c, host, strcspn(host, ",:;"));
    }
}

static void inspect_slurm(clues *c)
{
    /* The first name of a list such as "rack[1-2]n[03-08,11],gpu7" is "rack1n03". */
    const char *nodes = either(variable("SLURM_STEP_NODELIST"),
                               either(variable("SLURM_JOB_NODELIST"), variable("SLURM_NODELIST")));
    for (const char *at = nodes; *at && *at != ',';) {
        bool range = *at == '[';
        int len = (int)strcspn(at + range, range ? ",-]" : ",[");
        text_append(c->host, sizeof c->host, "%.*s", len, at + range);
        at = range ? strchrnul(at, ']') : at + len;
        at += *at == ']';
    }
    c->one_host = variable_is("SLURM_STEP_NUM_NODES", 1) || variable_is("SLURM_NNODES", 1) ||
                  variable_is("SLURM_JOB_NUM_NODES", 1) || (*nodes && !strpbrk(nodes, ",["));
    if (*variable("SLURM_JOB_ID"))
        text_append(c->id, sizeof c->id, "%s.%s.%s", variable("SLURM_JOB_ID"),
                    variable("SLURM_STEP_ID"), variable("SLURM_RESTART_COUNT"));
}

/* A batch script has the variables of a rank 0, but belongs to no step. */
static void inspect_srun(clues *c)
{
    inspect_slurm(c);
    c->in_script = *variable("SLURM_JOB_ID") && variable_is("SLURM_PROCID", 0) &&
                   !*variable("SLURM_STEP_NUM_TASKS") && !*variable("SLURM_STEP_NODELIST") &&
                   !*variable("SLURM_STEP_ID");
}

static long parent_of(long pid)
{
    char path[64], stat[512];
    snprintf(path, sizeof path, "/proc/%ld/stat", pid);
    read_start(path, stat, sizeof stat);
    const char *name_end = strrchr(stat, ')'); /* "PID (NAME) STATE PARENT ..." */
    return name_end && strlen(name_end) > 4 ? strtol(name_end + 4, NULL, 10) : 0;
}

/* MPICH exports no job id. But each rank descends from a proxy whose command line has the host and
 * port at which mpirun listens. */
static bool find_hydra(clues *c)
{
    long pid = getppid();
    for (int i = 0; i < MAX_ANCESTORS && pid > 1; i++, pid = parent_of(pid)) {
        char path[64], words[2048];
        snprintf(path, sizeof path, "/proc/%ld/cmdline", pid);
        const char *end = words + read_start(path, words, sizeof words);
        if (!strstr(words, "hydra_pmi_proxy"))
            continue;
        for (const char *word = words, *next; (next = word + strlen(word) + 1) < end; word = next) {
            if (strcmp(word, "--control-port") == 0) {
                text_copy(c->id, sizeof c->id, next);
                set_host(c, next, strcspn(next, ":"));
                return true;
            }
        }
    }
    return false;
}

static void inspect_mpich(clues *c)
{
    if (!find_hydra(c))
        inspect_slurm(c); /* srun --mpi=pmi2 sets the same variables */
    else if (is_only_here(c, c->host))
        add_this_host(c);
    count_hosts(c, "MPI_LOCALNRANKS");
}

/* A pod of an indexed Job is called JOB-INDEX. The others find it under the Job's subdomain, which
 * the kubelet writes into /etc/hosts as part of the pod's full name. */
static void inspect_kubernetes(clues *c)
{
    const char *pod = variable("HOSTNAME"), *dash = strrchr(pod, '-');
    if (!dash || strcmp(dash + 1, variable("JOB_COMPLETION_INDEX")) != 0)
        return;
    char hosts[8192], prefix[300];
    read_start("/etc/hosts", hosts, sizeof hosts);
    snprintf(prefix, sizeof prefix, "\t%s.", pod);
    const char *full_name = strstr(hosts, prefix);
    const char *domain = full_name ? full_name + strlen(prefix) : pod;
    int job_len = (int)(dash - pod);
    int domain_len = full_name ? (int)strcspn(domain, " \t\n") : job_len;
    text_append(c->host, sizeof c->host, "%.*s-0.%.*s", job_len, pod, domain_len, domain);
    text_copy(c->id, sizeof c->id, c->host);
}

typedef struct convention {
    const char *name;
    const char *rank, *size; /* the variables */
    void (*inspect)(clues *c);
} convention;

/* The most specific first. Slurm is last, since the others inherit its variables in a batch job. */
static const convention conventions[] = {
    {"torchrun", "RANK", "WORLD_SIZE", inspect_torchrun},
    {"mindspore", "RANK_ID", "RANK_SIZE", inspect_mindspore},
    {"openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", inspect_open_mpi},
    {"mpich", "PMI_RANK", "PMI_SIZE", inspect_mpich},
    {"kubernetes", "JOB_COMPLETION_INDEX", NULL, inspect_kubernetes},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", inspect_srun},
    {"srun", "SLURM_PROCID", "SLURM_NTASKS", inspect_srun},
};

/* A rank without its size may be a stray variable, so it counts only if nothing else does. */
static const convention *find_convention(void)
{
    const convention *partial = NULL;
    for (const convention *row = conventions; row < conventions + COUNT_OF(conventions); row++) {
        if (!*variable(row->rank))
            continue;
        if (!row->size || *variable(row->size))
            return row;
        if (!partial)
            partial = row;
    }
    return partial;
}

/* Leaves `out` alone if the variable is not set. */
static gkv_status read_number(const char *name, int min, int max, int64_t *out, fault *err)
{
    const char *text = variable(name);
    if (!*text)
        return GKV_OK;
    char *end;
    *out = strtoll(text, &end, 10);
    if (end == text || *end || *out < min || *out > max)
        return fault_set(err, GKV_E_INVALID, "%s=%s: expected a whole number from %d to %d", name,
                         text, min, max);
    return GKV_OK;
}

/* An id that is too long, or not plain text, becomes its hash: cutting it could make two alike. */
static void set_run_id(launcher *out, const char *prefix, const char *id)
{
    if (strlen(prefix) + strlen(id) < sizeof out->run_id && text_is_utf8(id))
        text_append(out->run_id, sizeof out->run_id, "%s%s", prefix, id);
    else
        text_append(out->run_id, sizeof out->run_id, "%s%016" PRIx64, prefix, hash_text(id));
}

static void set_root(launcher *out, const clues *c)
{
    /* Batch scripts for any launcher tend to export MASTER_ADDR, and their author knows best. */
    const char *host = either(variable("MASTER_ADDR"), c->host);
    if (c->one_host || c->size == 1 || strcmp(host, "localhost") == 0)
        host = "127.0.0.1";
    if (!*host)
        return;
    int port = FIRST_PORT + (int)(hash_text(out->run_id) % PORT_COUNT);
    port += variable_is("MASTER_PORT", port);
    bool bare_ipv6 = strchr(host, ':') && *host != '[';
    text_append(out->root, sizeof out->root, bare_ipv6 ? "[%.255s]:%d" : "%.255s:%d", host, port);
}

static launch find_launch(void)
{
    char id[1024] = "";
    const char *restarts = "";
    if (*variable("GRADKV_LAUNCH_ID")) {
        text_copy(id, sizeof id, variable("GRADKV_LAUNCH_ID"));
        restarts = variable("GRADKV_RESTART_COUNT");
    } else if (*variable("TORCHELASTIC_RESTART_COUNT")) {
        /* With no run id, only the agent's own folder tells launches apart. */
        const char *run_id = variable("TORCHELASTIC_RUN_ID"),
                   *file = variable("TORCHELASTIC_ERROR_FILE");
        const char *end =
            !*run_id || strcmp(run_id, "none") == 0 ? strstr(file, "/attempt_") : NULL;
        text_append(id, sizeof id, "torchrun %s %.*s", run_id, end ? (int)(end - file) : 0, file);
        restarts = variable("TORCHELASTIC_RESTART_COUNT");
    } else if (*variable("SLURM_JOB_ID")) {
        text_append(id, sizeof id, "slurm %s", variable("SLURM_JOB_ID"));
        restarts = variable("SLURM_RESTART_COUNT");
    }
    return *id ? (launch){hash_text(id) | 1, strtoll(restarts, NULL, 10)} : (launch){0};
}

gkv_status launcher_detect(launcher *out, const char *run_id, fault *err)
{
    *out = (launcher){.rank = -1, .size = -1, .launch = find_launch()};
    set_run_id(out, "", run_id ? run_id : "");
    const convention *found = find_convention();
    if (!found)
        return GKV_OK;

    /* `gradkv run` sets torchrun's variables too. */
    out->name = *variable("GRADKV_RESTART_COUNT") ? "gradkv run" : found->name;
    TRY(read_number(found->rank, 0, GKV_MAX_RANKS - 1, &out->rank, err));
    TRY(read_number(found->size, 1, GKV_MAX_RANKS, &out->size, err));
    if (out->size > 0 && out->rank >= out->size)
        return fault_set(err, GKV_E_INVALID, "%s=%" PRId64 " is not below %s=%" PRId64, found->rank,
                         out->rank, found->size, out->size);

    clues c = {.size = out->size};
    found->inspect(&c);
    out->several_hosts = c.several_hosts;
    out->in_script = c.in_script;
    if (c.in_script)
        out->name = "sbatch";
    if (!*out->run_id && *c.id) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "%s-", found->name);
        set_run_id(out, prefix, c.id);
    }
    set_root(out, &c);
    return GKV_OK;
}

#include "client/cli/run/plan.h"

#include "client/cli/arguments/options.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define SERVER_PORT 7411

/* Rendezvous ports lie below the ephemeral ones, which any connection could take meanwhile. */
#define FIRST_PORT 20000
#define PORT_COUNT 9000

#define usage(err, ...) fault_set(err, GKV_E_INVALID, __VA_ARGS__)

static gkv_status place_from_table(plan *p, fault *err)
{
    const run_settings *s = p->settings;
    TRY(rank_table_read(&p->table, s->rank_table, err));
    TRY(rank_table_find_host(&p->table, s->server_id, &p->host_index, err));
    p->size = p->table.size;
    for (int rank = 0; rank < p->size; rank++)
        if (p->table.ranks[rank].host_index == p->host_index)
            p->ranks[p->workers++] = rank;
    if (s->workers && s->workers != p->workers)
        return usage(err, "-n %" PRId64 ", but %s gives this host %d ranks", s->workers,
                     s->rank_table, p->workers);

    p->spread = p->table.hosts > 1;
    if (p->spread) {
        const char *address = p->table.ranks[0].address;
        snprintf(p->first_host, sizeof p->first_host, strchr(address, ':') ? "[%s]" : "%s",
                 address);
    }
    return GKV_OK;
}

static gkv_status place_workers(plan *p, fault *err)
{
    const run_settings *s = p->settings;
    static const char *const own[] = {"rank", "size"};
    for (size_t i = 0; i < COUNT_OF(own); i++)
        if (invocation_option(p->call, own[i]))
            return usage(err, "-o %s: ranks come from -n or --rank-table", own[i]);
    if (s->rank_table)
        return place_from_table(p, err);
    if (s->server_id)
        return usage(err, "--server-id names a server of --rank-table, which is not given");
    if (!s->workers)
        return usage(err, "say how many workers to start: -n WORKERS, or --rank-table FILE");
    for (p->size = (int)s->workers; p->workers < p->size; p->workers++)
        p->ranks[p->workers] = p->workers;
    return GKV_OK;
}

static gkv_status place_servers(plan *p, fault *err)
{
    const run_settings *s = p->settings;
    const char *mode = option_given(&p->call->flags, "mode") ? options_mode_name(s->mode)
                                                             : options_find(p->call, "mode");
    p->allreduce = mode && strcasecmp(mode, "allreduce") == 0;
    if (p->allreduce)
        return GKV_OK;
    p->hybrid = mode && strcasecmp(mode, "hybrid") == 0;
    if (mode && !p->hybrid && strcasecmp(mode, "ps") != 0)
        return usage(err, "mode=%s: the choices are ps, allreduce and hybrid", mode);

    const char *on_loss = options_find(p->call, "on_loss");
    p->elastic = on_loss && strcasecmp(on_loss, "continue") == 0;

    bool external = options_find(p->call, "servers");
    if (option_given(&p->call->flags, "local_servers"))
        p->servers = (int)s->local_servers;
    else
        p->servers = !external && (mode || !p->spread);
    if (p->servers && invocation_option(p->call, "servers"))
        return usage(err, "-s starts servers and --servers names running ones: give one of them");
    p->allreduce = !p->servers && !external;
    if (p->allreduce && mode)
        return usage(err, "mode=%s needs servers: give -s 1 or more, or --servers", mode);
    if (p->servers && !*p->first_host)
        return usage(err, "%s has no address for the host of rank 0, where -s starts the servers",
                     s->rank_table);
    p->hosts_servers = p->ranks[0] == 0;

    static const option row = {"insecure", OPTION_BOOL, offsetof(plan, insecure)};
    const char *insecure = options_find(p->call, "insecure");
    return insecure ? option_assign(&(option_set){&row, 1, p}, 1, row.name, insecure, err) : GKV_OK;
}

static void route_output(plan *p)
{
    const run_settings *s = p->settings;
    bool json = false;
    for (char **word = p->call->operands; *word; word++)
        json |= strcmp(*word, "--json") == 0;
    p->log_dir = s->log_dir || !s->rank_table ? s->log_dir : "gradkv-logs";
    p->show_err = !s->log_dir;
    p->show_out = !s->log_dir || json;
    p->prefix_err = s->prefix != PREFIX_NEVER;
    p->prefix_out = s->prefix == PREFIX_AUTO ? !json && p->size > 1 : s->prefix == PREFIX_ALWAYS;
}

gkv_status plan_make(plan *p, const invocation *call, fault *err)
{
    *p = (plan){.call = call, .settings = call->settings, .first_host = "127.0.0.1"};
    TRY(place_workers(p, err));
    TRY(place_servers(p, err));
    if (p->settings->data_dir && !p->allreduce && !p->servers)
        return usage(err, "--data-dir is for servers started here; running ones have their own");
    if (p->allreduce && !*p->first_host && !options_find(p->call, "root"))
        fprintf(stderr, "gradkv run: the rank table has no address for the host of rank 0, so "
                        "workers need -o root=HOST or --servers to find each other\n");
    route_output(p);
    return GKV_OK;
}

void plan_fini(plan *p)
{
    rank_table_fini(&p->table);
}

int plan_server_port(const plan *p, int index)
{
    return p->spread ? SERVER_PORT + index : 0;
}

static bool port_is_free(int port)
{
    struct sockaddr_in address = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool bound = bind(fd, (struct sockaddr *)&address, sizeof address) == 0;
    close(fd);
    return bound;
}

/* The first of two ports in a row: for our rendezvous, and for PyTorch's. */
static int choose_ports(const plan *p, uint64_t id)
{
    int port = FIRST_PORT + (int)(id % (PORT_COUNT / 2)) * 2;
    for (int tries = 0; !p->spread && tries < 100; tries++, port += 2)
        if (port_is_free(port) && port_is_free(port + 1))
            break;
    return port;
}

static void export_number(const char *name, int64_t value, bool overwrite)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, value);
    setenv(name, text, overwrite);
}

static void export_topology(const plan *p, const int *server_ports, uint64_t id)
{
    char text[PLAN_MAX_SERVERS * (sizeof p->first_host + 8)] = "";
    for (int i = 0; i < p->servers; i++)
        text_append(text, sizeof text, "%s%s:%d", i ? "," : "", p->first_host, server_ports[i]);
    if (p->servers)
        setenv("GRADKV_SERVERS", text, true);
    if (p->allreduce) {
        unsetenv("GRADKV_SERVERS");
        setenv("GRADKV_MODE", "allreduce", true);
    } else if (p->hybrid || getenv("GRADKV_MODE")) {
        setenv("GRADKV_MODE", p->hybrid ? "hybrid" : "ps", true);
    }
    if (!*p->first_host)
        return;

    /* After a restart, the last attempt's root is in the environment, where a user's would be. */
    static char exported_root[sizeof p->first_host + 8];
    const char *root = options_find(p->call, "root");
    int port = choose_ports(p, id);
    if (!root || strcmp(root, exported_root) == 0) {
        snprintf(exported_root, sizeof exported_root, "%s:%d", p->first_host, port);
        setenv("GRADKV_ROOT", exported_root, true);
    }
    setenv("MASTER_ADDR", p->spread ? p->table.ranks[0].address : p->first_host, true);
    export_number("MASTER_PORT", port + 1, true);
}

gkv_status plan_export_attempt(const plan *p, const int *server_ports, int attempt, fault *err)
{
    for (size_t i = 0; i < p->call->option_count; i++)
        setenv(options_variable(p->call->options[i].name).text, p->call->options[i].value, true);
    if (p->allreduce && p->settings->data_dir)
        setenv("GRADKV_DATA_DIR", p->settings->data_dir, true);

    uint64_t fresh;
    if (getentropy(&fresh, sizeof fresh) != 0)
        return fault_errno(err, "cannot make a run id");
    char run_id[32];
    snprintf(run_id, sizeof run_id, "%016" PRIx64, fresh);
    if (attempt == 0)
        setenv("GRADKV_LAUNCH_ID", run_id, true);
    uint64_t id = p->spread ? p->table.hash : fresh;
    snprintf(run_id, sizeof run_id, "run-%016" PRIx64, id);
    setenv("GRADKV_RUN_ID", run_id, !invocation_option(p->call, "run_id"));
    export_number("GRADKV_RESTART_COUNT", attempt, true);
    export_topology(p, server_ports, id);
    export_number("GRADKV_SIZE", p->size, true);
    export_number("WORLD_SIZE", p->size, true);
    export_number("LOCAL_WORLD_SIZE", p->workers, true);

    if (p->table.size > 0) {
        char *path = realpath(p->settings->rank_table, NULL);
        setenv("RANK_TABLE_FILE", path ? path : p->settings->rank_table, true);
        free(path);
        export_number("RANK_SIZE", p->size, true);
        export_number("DEVICE_NUM", p->workers, true);
        export_number("SERVER_ID", p->host_index, true);
    }

    /* Left alone, every worker's math library would start a thread for every core. */
    cpu_set_t cores;
    if (p->workers > 1 && sched_getaffinity(0, sizeof cores, &cores) == 0)
        export_number("OMP_NUM_THREADS", (int64_t)max_u64(1, CPU_COUNT(&cores) / p->workers),
                      false);
    setenv("PYTHONUNBUFFERED", "1", false);
    return GKV_OK;
}

void plan_export_worker(const plan *p, int index)
{
    int rank = p->ranks[index];
    export_number("GRADKV_RANK", rank, true);
    export_number("RANK", rank, true);
    export_number("LOCAL_RANK", index, true);
    if (p->table.size > 0) {
        export_number("RANK_ID", rank, true);
        export_number("DEVICE_ID", p->table.ranks[rank].device_id, true);
    }
}

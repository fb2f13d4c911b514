/* What `gradkv run` is to start on this host, and what it tells each worker. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/run/rank_table.h"

#define PLAN_MAX_SERVERS 64

typedef enum prefix_choice { PREFIX_AUTO, PREFIX_ALWAYS, PREFIX_NEVER } prefix_choice;

typedef struct run_settings {
    int64_t workers, local_servers, max_restarts;
    int mode, prefix;
    uint64_t grace_us;
    char *log_dir, *data_dir, *rank_table, *server_id, *server_flags;
} run_settings;

typedef struct plan {
    const invocation *call;
    const run_settings *settings;
    rank_table table; /* empty without --rank-table */
    int host_index;   /* in the table */

    int size;
    int ranks[GKV_MAX_RANKS]; /* of this host's workers */
    int workers;

    bool allreduce, hybrid;
    bool elastic;        /* on_loss=continue */
    int servers;         /* that are started for the run, here or on rank 0's host */
    bool hosts_servers;  /* here */
    bool insecure;       /* the workers are, so the servers may be */
    bool spread;         /* over several hosts, which must agree on ports without talking */
    char first_host[64]; /* rank 0's, an IPv6 address in brackets; "" if unknown */

    const char *log_dir; /* or NULL */
    bool show_out, show_err, prefix_out, prefix_err;
} plan;

/* Needs plan_fini() either way. */
gkv_status plan_make(plan *p, const invocation *call, fault *err);
void plan_fini(plan *p);

/* The port for a server to listen on first: 0 lets it choose. */
int plan_server_port(const plan *p, int index);

/* Puts into this process's environment, for workers to inherit, what all of one attempt share, and
 * then what is particular to the index-th. */
gkv_status plan_export_attempt(const plan *p, const int *server_ports, int attempt, fault *err);
void plan_export_worker(const plan *p, int index);

/* Real etcds on free loopback ports, with their data in the test's directory. */
#pragma once

#include "net/tls.h"
#include "tests/support/process.h"

typedef struct etcd_server {
    process *process; /* for process_freeze(), process_thaw() and process_kill() */
    const char *url;  /* for clients */
    int port;
    const char *const *argv;
} etcd_server;

/* Starts `count` members of one cluster, and waits until each serves. With `tls` they serve https,
 * and demand a certificate that its `ca` has signed. */
etcd_server *etcd_start(int count, const tls_files *tls);

const char *etcd_urls(const etcd_server *members, int count); /* with commas between */

/* Kills those that still run, starts them with their ports and data, and waits until each serves,
 * which takes a majority of the cluster. */
void etcd_restart(etcd_server *members, int count);

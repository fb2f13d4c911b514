/* Daemons, each with a host on a thread for each lane. They are called srv0:1, srv1:1 and so on. */
#pragma once

#include "tests/sim/os/kernel.h"

#define MAX_SIM_SERVERS 3
#define MAX_SIM_LANES 3

#define TIMEOUT_US SECOND_US /* of all their clients */

typedef struct cluster {
    uint32_t size;
    bool durable; /* there are data directories */
    dice *dice;
    uint32_t lanes[MAX_SIM_SERVERS]; /* one that is started again may have another number */
    uint64_t machines[MAX_SIM_SERVERS];
    bool has_register; /* they are a cluster, whose jobs may have maps */

    uint32_t wiped;       /* a bit for each that has lost its memory, until its owner clears it */
    bool disk_has_failed; /* until then, every save must succeed */
    struct server *servers[MAX_SIM_SERVERS];
} cluster;

void server_start(cluster *c, uint32_t index); /* unless it is running */
void servers_start(cluster *c);
void server_stop(cluster *c, uint32_t index); /* as by SIGTERM */
void server_kill(cluster *c, uint32_t index);
void server_await_end(const cluster *c, uint32_t index);

process *server_process(const cluster *c, uint32_t index);
const char *server_directory(const cluster *c, uint32_t index);
uint64_t servers_reserved_bytes(const cluster *c);

/* A neighbouring job takes all the memory that is free but for `spare_bytes`, and gives it back. */
void server_fill_memory(cluster *c, uint32_t index, uint64_t spare_bytes);
void servers_free_memory(cluster *c);

/* Whether every server is there, and each of their copies is a primary or a backup for good. */
bool cluster_is_calm(const cluster *c);

void cluster_finish(cluster *c);

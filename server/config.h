/* The daemon's settings: one table for the flags, the configuration file and the help. */
#pragma once

#include "base/option.h"
#include "net/address.h"

#include <stdio.h>

typedef struct settings {
    char *listen;
    int64_t threads;
    char *data_dir;
    uint64_t max_memory, max_job_memory; /* bytes */
    int sum;                             /* a sum_method */
    char *metrics;
    bool public_metrics;
    char *keys, *tls_cert, *tls_key, *tls_ca;
    bool insecure;
    int shared_memory; /* an auto_or_off */
    int log;
    char *etcd, *cluster, *etcd_ca, *etcd_cert, *etcd_key;
    char *advertise, *peers, *peer_key;
    uint64_t peer_timeout; /* microseconds */

    address listen_address, metrics_address; /* the two texts, parsed */

    /* The first value that is valid but can hardly be meant. --check refuses it, and a daemon only
     * warns, so that a configuration which has served goes on doing so. */
    fault mistake;

    /* Of the command line only. */
    char *config;
    bool check, help, version;
    uint64_t flags_given; /* as option_set.given */
} settings;

/* Sets the defaults, which fit this machine, then the flags. Call config_fini() in any case. */
gkv_status config_from_flags(settings *s, int argc, char **argv, fault *err);

/* Reads `config`, if there is one. What the flags gave stays. */
gkv_status config_from_file(settings *s, fault *err);

void config_fini(settings *s);

void config_print_help(FILE *out);
void config_print(const settings *s, FILE *out); /* as a configuration file */

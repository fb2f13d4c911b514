/* A connection's options, from the caller, the environment and the launcher. */
#pragma once

#include "base/log.h"
#include "client/lib/launcher.h"
#include "net/address.h"
#include "wire/messages.h"

typedef enum mode { MODE_PS, MODE_ALLREDUCE, MODE_HYBRID } mode;
typedef enum algorithm { ALGORITHM_DIRECT, ALGORITHM_RING } algorithm;
typedef enum role { ROLE_WORKER, ROLE_OBSERVER } role;

typedef struct settings {
    /* As given. */
    char *servers, *root, *job, *run_id, *rank_text, *name;
    int mode, algorithm, if_exists, role, on_loss, log;
    int64_t size, min_workers;
    bool deterministic, insecure, reconnect;
    int shared_memory, host_reduce; /* each an auto_or_off */
    uint64_t timeout_us, connect_timeout_us, stall_warning_us, stall_timeout_us;
    char *key_file, *tls_ca, *tls_cert, *tls_key;
    char *trace, *data_dir, *checkpoint;
    int64_t keep_checkpoints;
    int64_t replicas, slots;
    spec_draft key_defaults;

    /* Worked out from those. */
    uint32_t rank; /* or RANK_ANY */
    bool temporary;
    bool makes_map;     /* for a job that has none */
    address *addresses; /* of the servers */
    uint32_t address_count;
    address root_address; /* with no host if there is none */
    bool root_by_run_id;  /* its port is a hash of that */
    bool several_hosts;   /* so the launcher says, and no root is given that would know better */
    bool nameless;        /* nothing tells its ranks from those of another launch */
    const char *launcher;
    launch launch;
} settings;

gkv_status settings_init(settings *s, const char *options, fault *err);
/* Those of an observer that goes to these servers in the same way. `job` may be NULL. */
gkv_status settings_for_observer(settings *s, const settings *of, const char *servers,
                                 const char *job, fault *err);
void settings_fini(settings *s); /* also after a failure */

/* Names each GRADKV_ variable that is nearly an option's; others may be the user's own. Also warns
 * if these ranks could be mixed up with another launch's. */
void settings_warn(const settings *s, const logger *log);

/* Spells one option as "name=value". */
void settings_format(const settings *s, const char *name, char *out, size_t out_bytes);

const char *mode_name(int id);

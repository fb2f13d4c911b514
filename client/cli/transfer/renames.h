/* The names that a job's keys take in a file.
 *
 * gradkv.torch stores a tied weight once, though a state_dict has it under several names. It lists
 * the keys that are not simply named as their entries in keys of JSON text under RENAMES_PREFIX:
 *
 *     {"embed.weight": {"names": ["embed.weight", "head.weight"]},
 *      "turns": {"names": ["turns"], "complex": true}}
 *
 * A key with no names is left out. A complex one has pairs of numbers in its last dimension. */
#pragma once

#include "client/cli/jobs/contents.h"

#define RENAMES_PREFIX ".names/"

typedef struct named_key {
    const char *name;
    const gkv_key_info *key;
    bool is_complex;
} named_key;

typedef struct named_keys {
    named_key *at; /* sorted by name */
    size_t count;
} named_keys;

/* Those whose name in a file `glob` is or matches; NULL matches all. The invocation owns them. */
gkv_status renames_list(invocation *call, gkv *kv, const char *glob, named_keys *out, fault *err);

const named_key *named_keys_find(const named_keys *keys, const char *name); /* or NULL */

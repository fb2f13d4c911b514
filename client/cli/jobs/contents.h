/* The keys and publications of an observer's job. What these calls give out, the invocation owns.
 */
#pragma once

#include "client/cli/jobs/observer.h"

typedef struct key_list {
    const gkv_key_info **at; /* sorted by name */
    size_t count;
    uint64_t bytes;
} key_list;

/* Lists the keys that `glob` names or matches; NULL matches all. */
gkv_status observer_list_keys(invocation *call, gkv *kv, const char *glob, key_list *keys,
                              fault *err);

const gkv_key_info *key_list_find(const key_list *keys, const char *name); /* or NULL */

typedef struct publication_list {
    const gkv_publication_info **at; /* sorted by name */
    size_t count;
} publication_list;

/* Those of the observer's job that `glob` names or matches; NULL matches all. A job that does not
 * exist has none, and nor have servers that are too old. */
gkv_status observer_list_publications(invocation *call, gkv *kv, const char *glob,
                                      publication_list *out, fault *err);

const gkv_publication_info *publication_list_find(const publication_list *list,
                                                  const char *name); /* or NULL */

/* If there is no such key, the message suggests the nearest. */
gkv_status observer_describe_key(invocation *call, gkv *kv, const char *name, bool summarize,
                                 const gkv_key_info **key, fault *err);

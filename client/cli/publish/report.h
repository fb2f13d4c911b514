/* What `ls` and `status` show of publications. */
#pragma once

#include "client/cli/command.h"

#include <jansson.h>
#include <stdio.h>

typedef struct publication_list {
    const gkv_publication_info **at; /* sorted by name */
    size_t count;
} publication_list;

/* Those of the observer's job that `glob` names or matches; NULL matches all. A job that does not
 * exist has none, and nor have servers that are too old. The invocation owns them. */
gkv_status publications_list(invocation *call, gkv *kv, const char *glob, publication_list *out,
                             fault *err);

const gkv_publication_info *publication_list_find(const publication_list *list,
                                                  const char *name); /* or NULL */

json_t *publication_to_json(const gkv_publication_info *p);

/* A row for each, for `ls`. */
void publications_print_table(const publication_list *list, bool in_bytes);

/* Each with its followers, for `status`: up to `most_followers`, those furthest behind first. */
void publications_print_followers(const publication_list *list, size_t most_followers);

/* What `ls` and `status` show of publications. */
#pragma once

#include "client/cli/jobs/contents.h"

#include <jansson.h>
#include <stdio.h>

json_t *publication_to_json(const gkv_publication_info *p);

/* A row for each, for `ls`. */
void publications_print_table(const publication_list *list, bool in_bytes);

/* Each with its followers, for `status`: up to `most_followers`, those furthest behind first. */
void publications_print_followers(const publication_list *list, size_t most_followers);

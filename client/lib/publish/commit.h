/* The steps by which a version comes to count, before and after its pages are sent. */
#pragma once

#include "client/lib/publish/aside.h"

/* Opens the aside, and waits for servers that are not there for as long as `connect_timeout` says.
 * `*last_serial` gets the highest that they know. */
gkv_status reach_servers(aside *a, uint64_t *last_serial, fault *err);

/* Begins an edition on every shard, and gives it its serial, history and version. */
gkv_status draft_edition(const aside *a, uint64_t last_serial, edition_info *info, fault *err);

gkv_status commit_edition(const aside *a, const edition_info *info, fault *err);

/* A data directory as plain files, for copying it whole. */
#pragma once

#include "store/directory.h"

/* For store_run(). Names start at the root, and have a NUL after each. */
gkv_status files_list(const store *s, disk_request *e);
gkv_status file_read(const store *s, disk_request *e);
gkv_status file_write(const store *s, disk_request *e);

gkv_status remove_tree(const char *directory, fault *err);

/* One lane's snapshot as a file. Values are filed by name and element, so any number of lanes can
 * read it. docs/dev/formats.md has the format. */
#pragma once

#include "shard/disk.h"
#include "store/assembly.h"

gkv_status snapshot_file_write(const char *path, disk_request *e, fault *err);

/* Adds the assembly's share of the file. With no assembly, only checks all of the file. */
gkv_status snapshot_file_read(const char *path, disk_request *e, assembly *a, fault *err);

/* Tells whose file it is, and from which server. */
gkv_status snapshot_file_identify(const char *path, char name[GKV_MAX_JOB_BYTES + 1], seat *at,
                                  fault *err);

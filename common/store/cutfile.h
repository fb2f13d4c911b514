/* One lane's cut as a file. Values are filed by name and element, so any number of lanes can read
 * it. docs/checkpoints.md has the format. */
#pragma once

#include "shard/cut.h"

gkv_status cutfile_write(const char *path, const errand *e, fault *err);

/* Adds the errand's seat's share of the file to its cut. With no cut, only checks all of the file.
 */
gkv_status cutfile_read(const char *path, errand *e, fault *err);

bool cutfile_job_name(const char *path, char name[GKV_MAX_JOB_BYTES + 1]);

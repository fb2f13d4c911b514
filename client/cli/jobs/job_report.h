/* What `jobs`, `status` and `top` share. */
#pragma once

#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"

tone job_tone(const gkv_job_info *job);

/* With `detailed`, also its ranks and waits. */
json_t *job_to_json(const gkv_job_info *job, bool detailed);

/* Prints the waits, up to `most_waits`, and then the ranks. Beyond `most_ranks`, only some are
 * shown, and first those that are awaited or lost. */
void job_print_run(const gkv_job_info *job, FILE *out, size_t most_waits, size_t most_ranks);

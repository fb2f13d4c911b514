/* Counts what the seeds have covered, so that a long run can show that it tested something. */
#pragma once

#include <stdbool.h>

/* Before the first fork, since the children share the counts. */
bool census_open(void);

/* Both strings must be constants. A seed that notes the same again still counts as one. */
void census_note(const char *topic, const char *what);

void census_next_seed(void);
void census_print(void);

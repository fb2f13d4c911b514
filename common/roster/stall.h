/* Saying whom something waits for. */
#pragma once

#include "roster/run.h"

/* Something that waits for some ranks, for warnings and for `gradkv status`. */
typedef struct stall {
    const char *key;
    uint64_t round;
    uint64_t since_us;
    uint32_t missing_count;
    uint32_t missing[GKV_MAX_RANKS];
    char text[FAULT_MESSAGE_BYTES];
} stall;

void stall_init(stall *s, const char *key, uint64_t round, uint64_t since_us);

void stall_say(stall *s, const char *format, ...) PRINTF_LIKE(2, 3);

/* Sets the text to "SUBJECT: rank 3 (node7, pid 4121) has not DEED". `r` may be NULL. */
void stall_word(stall *s, const run *r, const char *subject, const char *deed);

/* False if nobody drains. */
bool run_explain_drain(const run *r, stall *out);

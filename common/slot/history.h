/* What a slot knows of its job's past. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct history {
    uint64_t birth; /* the same in all slots of a job; 0 if there is none */
    bool failed;    /* a run has changed it, and has not ended with every rank's close */
    bool touched;   /* it holds more than the values that its ranks declared */
} history;

/* What a slot knows of its job's past. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct history {
    uint64_t birth;  /* the same in all slots of a job; 0 if there is none */
    bool failed;     /* a run has changed it, and has not ended with every rank's close */
    bool touched;    /* it holds more than the values that its ranks declared */
    bool incomplete; /* an observer began to replace the job, and has not finished */

    /* Runs and observers' writes have growing ids. A slot joins one once the job has been found in
     * order, and witnesses it on hearing that every slot has joined. So a slot that has not joined
     * what another has witnessed is an old copy. */
    uint64_t joined, witnessed;
} history;

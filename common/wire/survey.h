/* What one daemon does for a job that has a map: its answer to ERRAND_SURVEY. The map says only
 * what should be, and cannot change while etcd is down. */
#pragma once

#include "base/bytes.h"
#include "schema/slot_map.h"

/* In order of progress. */
typedef enum slot_service {
    SERVICE_NONE, /* the daemon is not the slot's primary */
    SERVICE_ALONE,
    SERVICE_SEEDING, /* it is making a backup */
    SERVICE_BACKED,
    SLOT_SERVICE_COUNT,
} slot_service;

typedef struct job_survey {
    uint8_t slots[MOST_MAP_SLOTS];     /* each a slot_service */
    char trouble[FAULT_MESSAGE_BYTES]; /* why it cannot serve, copy or move one; or "" */
} job_survey;

void put_job_survey(writer *w, const job_survey *s);
gkv_status get_job_survey(reader *r, job_survey *s, fault *err);

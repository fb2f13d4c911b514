/* Making requests to the disk on a peer's behalf, and answering it when they are done. */
#pragma once

#include "shard/job.h"

/* NULL when out of memory. It is in the job's queue, and has no asker. */
disk_request *disk_request_new(job *j, disk_task kind, const seat *at, generation g);

/* The same for a publication. Those have a queue of their own, so no checkpoint waits for them. */
disk_request *publication_disk_request(const publication *p, disk_task kind);

/* The same for the sender of a frame, who is told the outcome. */
gkv_status disk_request_for(const message *m, disk_task kind, generation g, disk_request **out,
                            fault *err);

/* Takes it. `done` may be NULL. */
void disk_request_send(disk_request *e, void (*done)(disk_request *e));
void disk_request_free(disk_request *e); /* one that is not with the disk */

/* For how long the disk has done nothing that this peer may be waiting for, or UINT64_MAX. */
uint64_t disk_idle_us(const peer *p);

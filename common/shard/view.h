/* Reading a checkpoint from its files, in a fixed amount of memory.
 *
 * The observer has a job of its own, whose parts are filed. What it asks of their contents waits in
 * one queue, and the disk fetches a piece whenever the connection has taken the last. */
#pragma once

#include "shard/part.h"

/* Makes a request that would only check a checkpoint keep it open. Frees it on failure. */
gkv_status view_prepare_request(disk_request *e, fault *err);
void view_keep(disk_request *e); /* when that is done */
void view_close(job *j);

/* These take the place of the frames' handlers, for a part that is filed. */
gkv_status view_scan(message *m, part *p, fault *err);
gkv_status view_summarize(message *m, part *p, double min, double max, fault *err);

/* Has the disk fetch the next piece, if it is due. */
void view_serve(job *j);

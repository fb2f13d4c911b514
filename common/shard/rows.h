/* Operations on a table's rows. The frames of one are held until the last has come, and then take
 * effect at one instant. */
#pragma once

#include "shard/part.h"

gkv_status handle_rows(message *m, fault *err); /* a pull, set or delete */
gkv_status handle_scan(message *m, fault *err);

/* The table that a frame names, or NULL with the reason. */
part *rows_find_table(const message *m, fault *err);

/* From now on it notes which rows change, if there is room for that. */
void rows_keep_journal(part *p);

/* Evicts some of what is beyond max_rows, or expires with that round if it is not 0. GKV_E_PENDING
 * if there is more. */
gkv_status rows_evict(part *p, uint64_t round, fault *err);

/* After max_rows has changed. */
gkv_status rows_begin_eviction(part *p, fault *err);

/* Declares the table with another max_rows, and evicts what is beyond it. */
gkv_status rows_bound(part *p, int64_t max_rows, fault *err);

/* Telling a reader which of a table's rows have changed, from the table's journal.
 *
 * The shard keeps nothing for a reader. Each page says what the journal knows, and the reader
 * judges whether that is enough. */
#pragma once

#include "shard/part.h"

gkv_status handle_changes(message *m, fault *err);

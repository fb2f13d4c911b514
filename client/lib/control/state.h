/* The workers' own state, on its way into a checkpoint and out of it.
 *
 * It travels as keys under STATE_PREFIX: one per replica set, one per rank for its codecs'
 * residuals, and a table of the ranks' sets. So it is striped, checksummed and part of the same
 * snapshot as everything else, with no mechanism of its own. */
#pragma once

#include "client/lib/client.h"

/* The lowest rank that has a replica set, in a list from come_to_rest(). */
int lowest_present(const int32_t *sets);

/* Stores this rank's share. `sets` has each rank's replica set, or -1. */
gkv_status state_store(gkv *kv, gkv_tensor state, const int32_t *sets, fault *err);

/* From a checkpoint that has been installed: adds this rank's state to the list, and gives the
 * worker its residuals. */
gkv_status state_fetch(gkv *kv, gkv_list *l, fault *err);

/* Whether that checkpoint was taken before the launcher started these ranks again. */
gkv_status state_is_of_this_launch(gkv *kv, bool *is, fault *err);

/* Keeps a copy for newcomers, if there can be any. */
void state_remember(gkv *kv, gkv_tensor state);

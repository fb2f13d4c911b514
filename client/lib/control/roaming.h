/* Links to the slots of a job that has a map. When a slot's connection ends, a thread looks for the
 * server that has it now, and the link goes on there. */
#pragma once

#include "client/lib/client.h"

/* `answer` has the map. `own` gets the address by which it reaches the first slot. */
gkv_status connect_slots(gkv *kv, const welcome *answer, uint64_t deadline_us, address *own,
                         fault *err);

/* As all ranks count them, whenever they came. */
uint32_t roaming_first_servers(const gkv *kv);

address_text roaming_server(const gkv *kv, uint32_t slot); /* where it was last found */

/* Where that slot was last found, and the birth of the map. */
gkv_status roaming_first_slot(const gkv *kv, address *server, uint64_t *birth, fault *err);

/* These accept a connection that has no such links. The first is for a worker that has failed, with
 * the loop held. The second, without it, also waits for the threads. The third comes once the
 * connections have ended. */
void roaming_cut(gkv *kv);
void roaming_stop(gkv *kv);
void roaming_free(gkv *kv);

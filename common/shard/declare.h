/* How keys come and go.
 *
 * Every rank declares a key at its home. The home picks the creator, who creates the other parts,
 * fills them all and commits. Only then are the other ranks answered, so nobody sees half a key. */
#pragma once

#include "shard/part.h"

gkv_status handle_declare(message *m, fault *err);
gkv_status handle_create(message *m, fault *err);
gkv_status handle_commit(message *m, fault *err);
gkv_status handle_delete(message *m, fault *err);

/* Answers those who can be. Frees a part that is only a name, if nobody waits on it. */
void declarations_settle(part *p);

bool declarations_explain(const part *p, stall *out);

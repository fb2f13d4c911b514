/* Looking keys up, and making, setting, configuring and deleting them. */
#pragma once

#include "worker/send.h"

/* Whether the operation, and the pushes that count as it, suit its key as far as that is known. */
gkv_status op_check_fit(const op *o, fault *err);

/* Has the operation start again, once its key has been looked up. The second does so if a shard has
 * said that the key is not the one that was known, and says whether. */
void op_look_again(op *o);
bool op_starts_over(op *o);

gkv_status key_take_description(op *o, const frame *reply, reader *body, fault *err);

void lookup_start(op *o); /* makes the key known, or for a set creates it */
void init_start(op *o);
void delete_start(op *o);
void configure_start(op *o);
void set_start(op *o);

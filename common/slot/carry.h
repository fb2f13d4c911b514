/* Carrying what a slot stores to another process, exactly as it is. */
#pragma once

#include "slot/slot.h"
#include "wire/carrier.h"

/* The receiver's is empty. The sender gives up its journals. */
void carry_slot(carrier *c, slot *s);

/* Before whatever it pays for. The receiver takes the memory, even beyond the limit. */
void carry_account(carrier *c, account *a);

/* The pages of one that `changes` may be written although they are shared. The receiver's has its
 * length and dtype. */
void carry_array(carrier *c, array *a, bool changes);

void carry_part_info(carrier *c, part_info *info); /* but for its name */
void carry_seat(carrier *c, seat *at);

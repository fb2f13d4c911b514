/* Taking contributions in. */
#pragma once

#include "shard/round.h"

/* Unless it breaks the protocol, this fails the run when it fails. */
gkv_status handle_push(message *m, fault *err);

/* The part that a frame contributes to, or NULL with the reason. */
part *part_pushed(const message *m, fault *err);

/* The `take` of the kinds whose frames bring a run of elements. */
gkv_status take_values(open_round *r, contribution *s, message *m, fault *err);

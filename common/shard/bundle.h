/* What relays bring to rounds, and what passes through a rank's shard to its relay. */
#pragma once

#include "shard/round.h"

/* Has the round wait for the bundles that a rank's first frame names. */
gkv_status bundles_expect(open_round *r, const frame *f, fault *err);

/* Unless it breaks the protocol, this fails the run when it fails. */
gkv_status handle_bundle(message *m, fault *err);
gkv_status handle_for_relay(message *m, fault *err);

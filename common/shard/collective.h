/* Collectives: parts that last for one round, or for as long as their codec has a residual. */
#pragma once

#include "shard/job.h"

/* Unless it breaks the protocol, this fails the run when it fails. */
gkv_status handle_open(message *m, fault *err);

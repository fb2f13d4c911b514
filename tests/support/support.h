/* Everything that a test of real processes needs.
 *
 *     TestSuite(sum, .timeout = 60);
 *
 *     static void add_ones(int rank, void *arg) { ... CHECK_OK(gkv_open(&kv, NULL)); ... }
 *
 *     Test(sum, covers_every_rank)
 *     {
 *         use_servers(2);
 *         ranks_run(4, add_ones, NULL);
 *     }
 *
 * Each test is a process of its own, and what these helpers return lasts until it ends: nothing
 * needs freeing. At that point daemons are stopped and checked, and other children are killed. */
#pragma once

#include "tests/support/check.h"
#include "tests/support/daemon.h"
#include "tests/support/etcd_server.h"
#include "tests/support/process.h"
#include "tests/support/ranks.h"
#include "tests/support/scratch.h"
#include "tests/support/socket.h"

#include <criterion/criterion.h>

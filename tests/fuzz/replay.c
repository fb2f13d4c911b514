/* Runs each target on its seeds, and on the inputs in regressions/ that once broke it. */
#include "tests/fuzz/target.h"
#include "tests/support/support.h"

#include <stdlib.h>

TestSuite(replay, .timeout = 120);

static const fuzz_target *current;
static size_t inputs;

/* From a block of just its size, as libFuzzer does. */
static void run_one(const void *data, size_t len)
{
    uint8_t *copy = malloc(len ? len : 1);
    CHECK(copy);
    current->run((reader){.data = memcpy(copy, data, len), .len = len});
    free(copy);
    inputs++;
}

Test(replay, every_target_survives_its_seeds_and_regressions)
{
    setenv("TMPDIR", scratch_dir(), 1);
    for (size_t i = 0; (current = fuzz_targets[i]); i++) {
        inputs = 0;
        current->seed(run_one);
        CHECK_THAT(inputs > 0, "%s has no seeds", current->name);
        sow_files(run_one, scratch_text("tests/fuzz/regressions/%s/*", current->name));
    }
}

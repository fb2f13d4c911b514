#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>

TestSuite(examples, .timeout = 300);

#define TRAINER (BUILD_DIR "/bin/fashion-mnist")

/* Three workers cannot share a batch of 128 evenly, so this also needs weighted means. */
Test(examples, the_trainer_learns_the_same_weights_in_both_modes)
{
    const char *ps = RUN_OK(GRADKV, "run", "-n3", "-s2", "-odeterministic=true", TRAINER, "1");
    const char *allreduce =
        RUN_OK(GRADKV, "run", "-n3", "-s0", "-odeterministic=true", TRAINER, "1");
    CHECK_CONTAINS(ps, "done: mode=ps accuracy=");
    CHECK_CONTAINS(allreduce, "done: mode=allreduce");
    CHECK_CONTAINS(allreduce, strstr(ps, "weights="));
    cr_assert_gt(strtod(strstr(ps, "accuracy=") + strlen("accuracy="), NULL), 80, "%s", ps);
}

Test(examples, the_trainer_names_the_package_with_its_data)
{
    process *p = RUN(TRAINER, "1", scratch_dir());
    cr_assert_eq(p->status, 1);
    CHECK_CONTAINS(p->err, "install dataset-fashion-mnist");
}

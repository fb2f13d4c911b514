/* One unchanged program, with no options, under each launcher and in both modes. */
#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>

TestSuite(launchers, .timeout = 90);

#define ANSWER_OF_THREE "w = (1.00, 10.00)"

/* Two launches at once must not meet. */
static void launch_in_both_modes(const char *const *argv)
{
    if (!program_is_installed(argv[0]))
        cr_skip_test("%s is not installed", argv[0]);
    for (int servers = 0; servers < 2; servers++) {
        if (servers)
            use_servers(servers);
        process *launches[2];
        for (int i = 0; i < 2; i++) {
            /* Two of Open MPI's mpiruns would race to make one directory, and the loser fails. */
            setenv("OMPI_MCA_orte_tmpdir_base", scratch_path(i == 0 ? "first" : "second"), 1);
            launches[i] = process_start(argv);
        }
        for (int i = 0; i < 2; i++) {
            const char *out = process_expect(launches[i], 0)->out;
            for (int rank = 0; rank < 3; rank++) {
                CHECK_CONTAINS(out, ANSWER_OF_THREE);
                out = strstr(out, ANSWER_OF_THREE) + 1;
            }
        }
    }
}

Test(launchers, open_mpi)
{
    launch_in_both_modes(ARGV("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca",
                              "oob_tcp_if_include", "lo", "-n", "3", MINIMAL));
}

Test(launchers, mpich_through_a_wrapper_script)
{
    launch_in_both_modes(ARGV("mpirun.mpich", "-localhost", "127.0.0.1", "-n", "3", "sh", "-c",
                              "\"$0\"; exit", MINIMAL));
}

Test(launchers, the_others_by_their_variables)
{
    static const char *const launchers[] = {
        "RANK=$r WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=29500 TORCHELASTIC_RUN_ID=$$",
        "RANK_ID=$r RANK_SIZE=3 DEVICE_NUM=3 MS_SCHED_PORT=$$",
        "JOB_COMPLETION_INDEX=$r HOSTNAME=job$$-$r GRADKV_SIZE=3 MASTER_ADDR=localhost",
        "SLURM_PROCID=$r SLURM_NTASKS=3 SLURM_JOB_ID=$$ SLURM_STEP_NODELIST=node7",
    };
    for (size_t i = 0; i < COUNT_OF(launchers); i++) {
        unsetenv("GRADKV_SERVERS");
        const char *script =
            scratch_text("for r in 0 1 2; do %s \"$0\" & done; wait", launchers[i]);
        launch_in_both_modes(ARGV("sh", "-c", script, MINIMAL));
    }
}

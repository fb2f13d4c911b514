#include "client/lib/launcher.h"

#include "base/text.h"
#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

TestSuite(launcher, .timeout = 20);

static fault err;

/* Detects in an environment of nothing but the NAME=VALUE words of `variables`. The first of a name
 * counts. */
static gkv_status detect_in(const char *variables, launcher *out)
{
    char words[2048], *made[32] = {0}, **original = environ;
    text_copy(words, sizeof words, variables);
    char *rest = words;
    for (size_t i = 0; rest; i++)
        made[i] = strsep(&rest, " ");
    environ = made;
    gkv_status status = launcher_detect(out, getenv("GRADKV_RUN_ID"), &err);
    environ = original;
    return status;
}

static launcher detect(const char *variables)
{
    launcher found;
    cr_assert_eq(detect_in(variables, &found), GKV_OK, "%s: %s", variables, err.message);
    return found;
}

static long port_of(const launcher *found)
{
    return strtol(strrchr(found->root, ':') + 1, NULL, 10);
}

Test(launcher, an_empty_environment_says_nothing)
{
    launcher found = detect("RANK= WORLD_SIZE=");
    cr_assert_null(found.name);
    cr_assert(found.rank == -1 && found.size == -1);
    cr_assert(!*found.run_id && !*found.root);
}

Test(launcher, the_more_specific_launcher_wins)
{
    static const struct {
        const char *variables, *name;
        int rank, size;
    } rows[] = {
        {"SLURM_PROCID=1 SLURM_NTASKS=11", "srun", 1, 11},
        {"SLURM_STEP_NUM_TASKS=12", "srun", 1, 12},
        {"JOB_COMPLETION_INDEX=2", "kubernetes", 2, -1},
        {"PMI_RANK=3 PMI_SIZE=13", "mpich", 3, 13},
        {"OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=14", "openmpi", 4, 14},
        {"RANK_ID=5 RANK_SIZE=15", "mindspore", 5, 15},
        {"RANK=6 WORLD_SIZE=16", "torchrun", 6, 16},
    };
    char all[1024] = "";
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        text_append(all, sizeof all, "%s ", rows[i].variables);
        launcher found = detect(all);
        cr_assert_str_eq(found.name, rows[i].name);
        cr_assert(found.rank == rows[i].rank && found.size == rows[i].size, "%s", all);
    }
}

Test(launcher, a_rank_without_a_size_yields_to_a_whole_launcher)
{
    cr_assert_eq(detect("RANK=7 PMI_RANK=1 PMI_SIZE=2").rank, 1);
    cr_assert_eq(detect("RANK=7").rank, 7);
}

Test(launcher, nonsense_is_named)
{
    static const char *const rows[][2] = {
        {"RANK=one WORLD_SIZE=2", "RANK=one"},
        {"PMI_RANK=0 PMI_SIZE=0", "PMI_SIZE=0"},
        {"SLURM_PROCID=-1 SLURM_NTASKS=2", "SLURM_PROCID=-1"},
        {"RANK_ID=0 RANK_SIZE=99999999999999999999", "RANK_SIZE=9999"},
        {"RANK=2 WORLD_SIZE=2", "RANK=2 is not below WORLD_SIZE=2"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        launcher found;
        cr_assert_eq(detect_in(rows[i][0], &found), GKV_E_INVALID);
        CHECK_CONTAINS(err.message, rows[i][1]);
    }
}

#define TORCHRUN "RANK=1 WORLD_SIZE=4 "
#define OPEN_MPI                                                                                   \
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 "                                               \
    "OMPI_MCA_orte_hnp_uri=13.0;tcp://127.0.0.9,127.0.0.8:54241;tcp6://[::1]:55289 "
#define SRUN "SLURM_PROCID=1 SLURM_NTASKS=4 "

Test(launcher, root_is_loopback_on_one_host_and_otherwise_rank_0s)
{
    static const char *const rows[][2] = {
        {TORCHRUN "MASTER_ADDR=a.invalid LOCAL_WORLD_SIZE=4", "127.0.0.1"},
        {TORCHRUN "MASTER_ADDR=a.invalid LOCAL_WORLD_SIZE=2", "a.invalid"},
        {TORCHRUN "MASTER_ADDR=localhost", "127.0.0.1"},
        {TORCHRUN "MASTER_ADDR=::1", "[::1]"},
        {TORCHRUN, ""},
        {"RANK_ID=1 RANK_SIZE=4 DEVICE_NUM=4", "127.0.0.1"},
        {"RANK_ID=1 RANK_SIZE=4 DEVICE_NUM=2 MS_SCHED_HOST=b.invalid", "b.invalid"},
        {OPEN_MPI "OMPI_COMM_WORLD_LOCAL_SIZE=4", "127.0.0.1"},
        {OPEN_MPI "OMPI_COMM_WORLD_LOCAL_SIZE=2", "127.0.0.9"},
        {OPEN_MPI "MASTER_ADDR=a.invalid", "a.invalid"},
        {"PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=4", "127.0.0.1"},
        {"PMI_RANK=1 PMI_SIZE=4 SLURM_STEP_NODELIST=n[3-4]", "n3"},
        {"JOB_COMPLETION_INDEX=12 HOSTNAME=my-job-12", "my-job-0.my-job"},
        {"JOB_COMPLETION_INDEX=12 HOSTNAME=other", ""},
        {SRUN "SLURM_STEP_NODELIST=gpu-7 SLURM_JOB_NODELIST=gpu-[1-9]", "127.0.0.1"},
        {SRUN "SLURM_NNODES=1", "127.0.0.1"},
        {SRUN "SLURM_STEP_NODELIST=gpu-a,gpu-b", "gpu-a"},
        {SRUN "SLURM_JOB_NODELIST=rack[1-2]n[03,11-12]x,gpu7", "rack1n03x"},
        {SRUN "SLURM_JOB_NODELIST=n[7", "n7"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        launcher found = detect(rows[i][0]);
        if (*found.root)
            *strrchr(found.root, ':') = '\0';
        cr_expect_str_eq(found.root, rows[i][1], "%s gave '%s'", rows[i][0], found.root);
    }
}

Test(launcher, a_rank_table_of_one_server_means_one_host)
{
    const char *path = scratch_write("table.json", "{\"server_count\": \"1\"}");
    launcher found = detect(scratch_text("RANK_ID=1 RANK_SIZE=2 RANK_TABLE_FILE=%s", path));
    cr_assert(strstr(found.root, "127.0.0.1:") && *found.run_id);
}

Test(launcher, ranks_of_one_launch_agree_and_launches_differ)
{
    /* The rank's variable, what a launch's ranks share, and what sets another launch apart. */
    static const char *const rows[][3] = {
        {"RANK", "WORLD_SIZE=2 MASTER_ADDR=a TORCHELASTIC_RUN_ID=none MASTER_PORT=29500",
         "MASTER_PORT=29501"},
        {"RANK", "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT=1 TORCHELASTIC_RESTART_COUNT=0",
         "TORCHELASTIC_RESTART_COUNT=1"},
        {"RANK_ID", "RANK_SIZE=2 MS_SCHED_HOST=a MS_SCHED_PORT=8118", "MS_SCHED_HOST=b"},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE=2 MASTER_ADDR=a PMIX_NAMESPACE=13",
         "PMIX_NAMESPACE=14"},
        {"SLURM_PROCID", "SLURM_NTASKS=2 SLURM_NNODES=1 SLURM_JOB_ID=7 SLURM_STEP_ID=0",
         "SLURM_STEP_ID=1"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        launcher found[3];
        for (int k = 0; k < 3; k++) {
            found[k] = detect(scratch_text("%s=%d %s %s", rows[i][0], k % 2,
                                           k == 2 ? rows[i][2] : "", rows[i][1]));
            cr_assert(port_of(&found[k]) > 1024 && port_of(&found[k]) < 32768);
        }
        cr_assert_str_eq(found[0].run_id, found[1].run_id);
        cr_assert_str_eq(found[0].root, found[1].root);
        cr_assert_str_neq(found[0].run_id, found[2].run_id);
        cr_assert_str_neq(found[0].root, found[2].root);
    }
}

Test(launcher, the_port_is_never_torchruns_own)
{
    launcher found = detect(TORCHRUN "MASTER_ADDR=a GRADKV_RUN_ID=x");
    long taken = port_of(&found);
    found = detect(scratch_text(TORCHRUN "MASTER_ADDR=a GRADKV_RUN_ID=x MASTER_PORT=%ld", taken));
    cr_assert_neq(port_of(&found), taken);
}

Test(launcher, our_own_run_id_beats_any_launchers)
{
    launcher alone = detect("GRADKV_RUN_ID=mine");
    launcher nested = detect(SRUN "SLURM_JOB_ID=7 GRADKV_RUN_ID=mine");
    cr_assert_str_eq(alone.run_id, "mine");
    cr_assert_str_eq(nested.run_id, "mine");
    cr_assert_str_eq(detect(TORCHRUN "GRADKV_RESTART_COUNT=0").name, "gradkv run");
}

Test(launcher, long_ids_that_differ_at_the_end_stay_apart)
{
    launcher found[2];
    for (int i = 0; i < 2; i++)
        found[i] = detect(scratch_text("GRADKV_RUN_ID=%0300d", i));
    cr_assert_str_neq(found[0].run_id, found[1].run_id);
}

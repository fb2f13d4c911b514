/* mpi TRIAL...: MPI_Allreduce as a peer. Start it with mpirun. */
#include "tests/bench/trial.h"

#include <mpi.h>

static void step(const trial *t, void *arg)
{
    (void)arg;
    for (size_t i = 0, at = 0; i < t->count; at += t->len_elems[i++])
        MPI_Allreduce(MPI_IN_PLACE, t->values + at, (int)t->len_elems[i], MPI_FLOAT, MPI_SUM,
                      MPI_COMM_WORLD);
}

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int i = 1; i < argc; i++)
        trial_run(argv[i], rank, size, step, NULL);
    MPI_Finalize();
    return 0;
}

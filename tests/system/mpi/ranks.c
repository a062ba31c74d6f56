/* Sums the ranks. With an argument, the last rank misbehaves as that says. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, size, sum, neighbours;
    MPI_Comm node;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Barrier(MPI_COMM_WORLD);
    const char *deed = argc > 1 ? argv[1] : "";
    int is_last = rank == size - 1, is_late = !strcmp(deed, "abort-late");
    if (*deed && is_last && !is_late) {
        if (!strcmp(deed, "abort"))
            MPI_Abort(MPI_COMM_WORLD, 7);
        if (!strcmp(deed, "err"))
            MPI_Send(&rank, 1, MPI_INT, size, 0, MPI_COMM_WORLD);
        if (!strcmp(deed, "crash"))
            raise(SIGKILL);
        exit(0);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    char line[256];
    snprintf(line, sizeof line, "%d of %d, %d on %s: sum %d\n", rank, size, neighbours,
             getenv("SKERRY_NODE"), sum);
    fputs(line, stdout); /* in one write, as MPICH turns buffering off */
    if (is_late) {
        MPI_Barrier(MPI_COMM_WORLD);
        if (is_last)
            MPI_Abort(MPI_COMM_WORLD, 7);
    }
    return MPI_Finalize();
}

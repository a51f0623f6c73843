// Open MPI's all to all. Prints a line of JSON for each turn.
//
// Usage: all_to_all BYTES TURNS SECONDS CORE...

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

enum { PERIOD = 251, BLANK = 255 };

struct exchange {
    int rank, ranks;
    size_t size;
    unsigned char *from, *into;
    // Each buffer's first byte is the number of its round.
    unsigned char round;
};

struct cost {
    double seconds, cpu_seconds;
};

static void require(int condition, const char *complaint) {
    if (!condition) {
        fprintf(stderr, "error: %s\n", complaint);
        exit(EXIT_FAILURE);
    }
}

static double read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static unsigned char pattern(const struct exchange *e, int sender, int receiver, size_t offset) {
    return (sender * e->ranks + receiver + offset) % PERIOD;
}

static void fill(struct exchange *e) {
    memset(e->into, BLANK, e->ranks * e->size);
    for (int peer = 0; peer < e->ranks; peer++)
        for (size_t i = 0; i < e->size; i++)
            e->from[peer * e->size + i] = pattern(e, e->rank, peer, i);
}

static void check(const struct exchange *e) {
    for (int peer = 0; peer < e->ranks; peer++)
        for (size_t i = 1; i < e->size; i++)
            require(e->into[peer * e->size + i] == pattern(e, peer, e->rank, i),
                    "the bytes received differ from the bytes sent");
}

// Every rank gets the same answer: the slowest one's time, and the CPU time of all.
static struct cost run(struct exchange *e, long rounds) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = read_clock(CLOCK_MONOTONIC), cpu_start = read_clock(CLOCK_PROCESS_CPUTIME_ID);
    for (long i = 0; i < rounds; i++) {
        e->round++;
        for (int peer = 0; peer < e->ranks; peer++) e->from[peer * e->size] = e->round;
        MPI_Alltoall(e->from, e->size, MPI_BYTE, e->into, e->size, MPI_BYTE, MPI_COMM_WORLD);
        for (int peer = 0; peer < e->ranks; peer++)
            require(e->into[peer * e->size] == e->round, "a buffer is from another round");
    }
    struct cost cost = {read_clock(CLOCK_MONOTONIC) - start,
                        read_clock(CLOCK_PROCESS_CPUTIME_ID) - cpu_start};
    MPI_Allreduce(MPI_IN_PLACE, &cost.seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &cost.cpu_seconds, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return cost;
}

// Warms up for a quarter of the time, and measures for the rest.
static void take_turn(struct exchange *e, double seconds) {
    fill(e);
    double each = run(e, 1).seconds;
    for (double spent = 0; spent < seconds / 4;) {
        long rounds = 1 + seconds / 16 / each;
        double elapsed = run(e, rounds).seconds;
        each = elapsed / rounds;
        spent += elapsed;
    }
    long rounds = 1 + seconds * 3 / 4 / each;
    struct cost cost = run(e, rounds);
    check(e);
    if (e->rank == 0)
        printf("{\"figures\": {\"Time\": %e, \"CpuTime\": %e}}\n",
               cost.seconds / rounds, cost.cpu_seconds / rounds);
}

int main(int argc, char **argv) {
    require(argc > 4, "usage: all_to_all BYTES TURNS SECONDS CORE...");
    // A rank polls without pause, so it must not outlive an mpirun that is killed.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int i = 4; i < argc; i++) CPU_SET(atoi(argv[i]), &cores);

    struct exchange e = {.size = strtoul(argv[1], NULL, 10)};
    MPI_Init(NULL, NULL);
    require(sched_setaffinity(0, sizeof cores, &cores) == 0, "cannot use those cores");
    MPI_Comm_rank(MPI_COMM_WORLD, &e.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &e.ranks);
    e.from = malloc(e.ranks * e.size);
    e.into = malloc(e.ranks * e.size);
    require(e.from && e.into, "out of memory");
    for (int turns = atoi(argv[2]); turns > 0; turns--) take_turn(&e, atof(argv[3]));
    return MPI_Finalize();
}

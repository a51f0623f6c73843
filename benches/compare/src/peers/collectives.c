// Open MPI's collectives. Prints a line of JSON for each turn.
//
// Usage: collectives all-to-all|barrier|broadcast BYTES TURNS SECONDS CORE...

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

enum { PERIOD = 251, BLANK = 255, BLOCK = 256 * PERIOD };

enum operation { ALL_TO_ALL, BARRIER, BROADCAST };

struct exchange {
    enum operation operation;
    int rank, ranks;
    size_t size;
    // For a broadcast, `into` is the one buffer, and `from` is a block of what it should hold.
    unsigned char *from, *into;
    // In an all to all, each buffer's first byte is the number of its round.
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
    if (e->operation == BROADCAST) {
        for (size_t i = 0; i < BLOCK; i++) e->from[i] = i % PERIOD;
        for (size_t i = 0; i < e->size; i++) e->into[i] = e->rank == 0 ? i % PERIOD : BLANK;
        return;
    }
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

static void all_to_all(struct exchange *e) {
    e->round++;
    for (int peer = 0; peer < e->ranks; peer++) e->from[peer * e->size] = e->round;
    MPI_Alltoall(e->from, e->size, MPI_BYTE, e->into, e->size, MPI_BYTE, MPI_COMM_WORLD);
    for (int peer = 0; peer < e->ranks; peer++)
        require(e->into[peer * e->size] == e->round, "a buffer is from another round");
}

static void broadcast(struct exchange *e) {
    MPI_Bcast(e->into, e->size, MPI_BYTE, 0, MPI_COMM_WORLD);
    for (size_t at = 0; at < e->size; at += BLOCK)
        require(memcmp(e->into + at, e->from, e->size - at < BLOCK ? e->size - at : BLOCK) == 0,
                "the bytes received differ from the bytes sent");
    MPI_Barrier(MPI_COMM_WORLD);
}

// Every rank gets the same answer: the slowest one's time, and the CPU time of all.
static struct cost run(struct exchange *e, long rounds) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = read_clock(CLOCK_MONOTONIC), cpu_start = read_clock(CLOCK_PROCESS_CPUTIME_ID);
    for (long i = 0; i < rounds; i++) {
        if (e->operation == ALL_TO_ALL) all_to_all(e);
        if (e->operation == BARRIER) MPI_Barrier(MPI_COMM_WORLD);
        if (e->operation == BROADCAST) broadcast(e);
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
    if (e->operation == ALL_TO_ALL) check(e);
    if (e->rank == 0)
        printf("{\"figures\": {\"Time\": %e, \"CpuTime\": %e}}\n",
               cost.seconds / rounds, cost.cpu_seconds / rounds);
}

int main(int argc, char **argv) {
    require(argc > 5, "usage: collectives OPERATION BYTES TURNS SECONDS CORE...");
    // A rank polls without pause, so it must not outlive an mpirun that is killed.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int i = 5; i < argc; i++) CPU_SET(atoi(argv[i]), &cores);

    struct exchange e = {.size = strtoul(argv[2], NULL, 10)};
    if (strcmp(argv[1], "barrier") == 0) e.operation = BARRIER;
    if (strcmp(argv[1], "broadcast") == 0) e.operation = BROADCAST;
    MPI_Init(NULL, NULL);
    require(sched_setaffinity(0, sizeof cores, &cores) == 0, "cannot use those cores");
    MPI_Comm_rank(MPI_COMM_WORLD, &e.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &e.ranks);
    e.from = malloc(e.operation == BROADCAST ? BLOCK : e.ranks * e.size);
    e.into = malloc(e.operation == BROADCAST ? e.size : e.ranks * e.size);
    require(e.size == 0 || (e.from && e.into), "out of memory");
    for (int turns = atoi(argv[3]); turns > 0; turns--) take_turn(&e, atof(argv[4]));
    return MPI_Finalize();
}

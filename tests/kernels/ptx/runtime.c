/* Schedules the threads of a translated kernel, and watches their accesses to global memory. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

enum { NOBODY = -1, SEVERAL = -2, WATCHED = 1 << 20 };

/* Who has touched a byte: the program, how many barriers that had passed, and the warp. */
typedef struct {
    int program, barriers, warp;
} Toucher;

/* A byte is forgotten when another takes its place in this table, which can only hide a race. */
static struct {
    u64 address;
    int launch;
    Toucher writer, reader;
} bytes[WATCHED];

u8 shared[1 << 16];
u64 parameters[4], offered[THREADS], met[THREADS];
int program, faulty_line;
static int launch, barriers;
static s64 shift;
static const char *fault;

static void report(const char *what, int line) {
    if (!fault) fault = what, faulty_line = line;
}

static int is_unordered(Toucher earlier, int warp) {
    if (earlier.program == NOBODY) return 0;
    return earlier.program != program || (earlier.barriers == barriers && earlier.warp != warp);
}

void *global(u64 address, int size, int thread, Access access, int line) {
    const int warp = thread / WARP;
    if (address % size) report("a misaligned access", line);
    /* Atomics need no order. A plain read beside one is of the bits that it leaves alone. */
    for (u64 at = address; at < address + size && access != ATOMIC; at++) {
        __typeof__(*bytes) *byte = bytes + (at + at / WATCHED * 0x9E377) % WATCHED;
        if (byte->address != at || byte->launch != launch)
            *byte = (__typeof__(*bytes)){at, launch, {NOBODY}, {NOBODY}};
        Toucher now = {program, barriers, warp}, *reader = &byte->reader;
        if (is_unordered(byte->writer, warp) || (access == WRITE && is_unordered(*reader, warp)))
            report("a race", line);
        if (access == WRITE) byte->writer = now;
        else if (!is_unordered(*reader, warp)) *reader = now;
        else if (reader->program == program) reader->warp = SEVERAL;
        else reader->program = SEVERAL;
    }
    return (void *)(address + shift);
}

typedef Stop Step(u64 *registers, int *place, int thread);

/* Runs a warp up to its next barrier, or to its end. */
static Stop run_warp(Step *step, u64 *registers, int count, int *places, int first, int reversed) {
    Stop stop;
    do {
        for (int i = 0; i < WARP; i++) {
            int thread = first + (reversed ? WARP - 1 - i : i);
            Stop own = step(registers + thread * count, places + thread, thread);
            if (i && own != stop) return report("a warp that parts ways at a barrier", 0), ENDED;
            stop = own;
        }
        memcpy(met + first, offered + first, WARP * sizeof *met);
    } while (stop == MEETS_WARP);
    return stop;
}

const char *run(Step *step, int count, int programs, u64 *given, s64 given_shift, int reversed) {
    u64 *registers = malloc(THREADS * count * sizeof *registers);
    memcpy(parameters, given, sizeof parameters);
    launch++, shift = given_shift, fault = NULL;
    for (int number = 0; number < programs && !fault; number++) {
        int places[THREADS] = {0};
        program = reversed ? programs - 1 - number : number;
        memset(shared, 0xA5, sizeof shared);
        memset(registers, 0xA5, THREADS * count * sizeof *registers);
        for (int waiting = 1; waiting && !fault; barriers++) {
            waiting = 0;
            for (int i = 0; i < THREADS; i += WARP) {
                int first = reversed ? THREADS - WARP - i : i;
                waiting += run_warp(step, registers, count, places, first, reversed) == AT_BARRIER;
            }
            if (waiting % (THREADS / WARP)) report("a barrier that some warps do not reach", 0);
        }
    }
    free(registers);
    return fault;
}

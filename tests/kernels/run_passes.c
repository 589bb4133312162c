/* Runs each pass once, so that a build for another processor can be held to the reference.

   Reads the numbers below and then a block of memory, in which the addresses are offsets. Writes
   the results and then that memory. */
#include <stdio.h>
#include <stdlib.h>

#include "passes.h"

int main(void) {
    struct {
        int64_t memory_size, size, unit, run_size;
        int64_t source, source_pitch, narrow, format, snapshot, base, limit, out;
        int64_t applied, live, pitch, patch, patch_size;
    } in;
    if (fread(&in, sizeof in, 1, stdin) != 1) return 1;
    uint8_t *memory = malloc(in.memory_size);
    if (fread(memory, in.memory_size, 1, stdin) != 1) return 1;

    make_keys();
    const Loops *loops = find_loops(0);
    Tile source = {memory + in.source, in.size, in.unit, in.run_size, in.source_pitch};
    Tile applied = {memory + in.applied, in.size, in.unit, in.run_size, in.pitch};
    Tile live = {memory + in.live, in.size, in.unit, in.run_size, in.pitch};
    Patch patch = {memory + in.patch, in.patch_size};
    Publication job = {source, in.narrow, in.format, memory + in.snapshot, memory + in.base,
                       patch,  in.limit,  {0}};
    Output output = {.address = memory + in.out};

    Published published = publish_tile(loops, &job, malloc(scratch_size(in.size)), &output);
    int64_t results[6] = {published.digest, published.patch_size, published.not_finite};
    results[3] = apply_patch(applied, patch);
    results[4] = digest_tile(loops, applied);
    results[5] = install_tile(loops, live, patch, job.snapshot, published.digest);
    fwrite(results, sizeof results, 1, stdout);
    fwrite(memory, in.memory_size, 1, stdout);
    return 0;
}

/* Runs a pass through a map, or publishes block FP8, with a thread for each tile.

   Reads three sizes, a table with a row for each tile, and a block of memory, in which the table's
   addresses are offsets. Writes each tile's results and then that memory. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mapped.h"

typedef struct {
    pthread_t thread;
    int64_t row[16];
    uint64_t results[3];
    size_t result_count;
} Job;

static const char *pass;
static const Loops *loops;
static uint8_t *memory;

static void *at(int64_t offset) { return offset ? memory + offset : NULL; }

static void *run_mapped(void *argument) {
    Job *job = argument;
    const int64_t *n = job->row;
    MappedTile tile = {at(n[0]), n[1],     n[2],     n[3],  n[4],      n[5], n[6],
                       n[7],     at(n[8]), at(n[9]), n[10], at(n[11]), n[12]};
    job->result_count = 1;
    if (!strcmp(pass, "digest")) {
        job->results[0] = digest_mapped(loops, &tile, malloc(tile.size));
    } else if (!strcmp(pass, "write")) {
        job->results[0] = write_mapped(loops, &tile, at(n[13]));
    } else {
        Changes changes = apply_mapped(&tile, (Patch){at(n[13]), n[14]});
        job->results[0] = changes.tile;
        job->results[job->result_count++] = changes.live;
    }
    return NULL;
}

static void *run_publish(void *argument) {
    Job *job = argument;
    const int64_t *n = job->row;
    Tile source = {at(n[0]), n[1], n[2], n[3], n[4]};
    Blocks blocks = {at(n[9]), n[10], n[11], n[12], n[13], n[14], n[15]};
    Publication publication = {source, n[5], n[6], at(n[7]), at(n[7]), {0}, n[8], blocks};
    Output output = {.address = malloc(publication.limit)};
    Published done = publish_tile(loops, &publication, malloc(scratch_size(source.size)), &output);
    job->results[0] = done.digest;
    job->results[1] = done.patch_size;
    job->results[2] = done.not_finite;
    job->result_count = 3;
    return NULL;
}

int main(int count, char **arguments) {
    struct {
        int64_t memory_size, tiles, width;
    } in;
    if (count != 2 || fread(&in, sizeof in, 1, stdin) != 1) return 1;
    Job *jobs = calloc(in.tiles, sizeof *jobs), *end = jobs + in.tiles;
    for (Job *job = jobs; job < end; job++)
        if (fread(job->row, 8 * in.width, 1, stdin) != 1) return 1;
    memory = malloc(in.memory_size);
    if (fread(memory, in.memory_size, 1, stdin) != 1) return 1;

    make_keys();
    pass = arguments[1];
    loops = find_loops(0);
    void *(*run)(void *) = strcmp(pass, "publish") ? run_mapped : run_publish;
    for (Job *job = jobs; job < end; job++)
        if (pthread_create(&job->thread, NULL, run, job)) return 1;
    for (Job *job = jobs; job < end; job++) {
        pthread_join(job->thread, NULL);
        fwrite(job->results, 8, job->result_count, stdout);
    }
    fwrite(memory, in.memory_size, 1, stdout);
    return 0;
}

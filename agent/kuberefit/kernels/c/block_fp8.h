/* Reading a tile as block FP8. ../block_fp8.py defines the results. */
#pragma once

#include "loops.h"

#pragma GCC visibility push(hidden)

/* For a loop that needs no prefetches, this points them all at a line that is in the cache. */
INLINE Ahead nothing_ahead(const uint8_t *cached) {
    const uintptr_t address = (uintptr_t)cached;
    return (Ahead){{address, address, address, address}};
}

/* Writes the codes of `size` elements of the job's source, from `offset` on. It first finds any
   scale that these need and that is still 0. */
void quantize_span(const Loops *loops, const Publication *job, uint32_t offset, uint32_t size,
                   uint8_t *to);

#pragma GCC visibility pop

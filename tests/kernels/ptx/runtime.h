/* What a translated kernel calls. Its `step` runs one thread until that has to meet others. */
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;

enum { THREADS = 256, WARP = 32 };
typedef enum { ENDED, AT_BARRIER, MEETS_WARP } Stop;
typedef enum { READ, WRITE, ATOMIC } Access;

extern u8 shared[];
extern u64 parameters[];
extern int program;
/* A thread leaves a number in `offered` and stops with MEETS_WARP. It then finds its warp's in
   `met`. */
extern u64 offered[THREADS], met[THREADS];

/* Checks an access to global memory, and returns where those bytes are. */
void *global(u64 address, int size, int thread, Access access, int line);

static u32 permuted(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        u8 selector = selectors >> 4 * i & 15, byte = ((u64)high << 32 | low) >> 8 * (selector & 7);
        result |= (u32)(selector & 8 ? (u8)((s8)byte >> 7) : byte) << 8 * i;
    }
    return result;
}

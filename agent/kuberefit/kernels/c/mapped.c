/* Patches, whole tiles and digests through a map.

   Two tiles may each have one nibble of a byte, and be on different threads. Such a byte is only
   ever changed by an atomic exclusive or, which leaves the other nibble alone. */
#include "mapped.h"

#include "patches.h"

enum {
    SECTION = 2 << 20,
    SECTION_ROWS = SECTION / ROW,
    SECTION_KEYS = MAX_TILE_BYTES / ROW - SECTION_ROWS,
    PENDING = 32, /* Entries of a patch whose memory has been asked for. */
    BAND = 32,    /* Rows that move together, since small pieces of theirs tend to share lines. */
    COLUMNS_AHEAD = 16,
};

INLINE uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

INLINE int64_t place_of_row(const MappedTile *tile, uint64_t row) {
    int64_t plane = row / tile->height;
    return tile->start + plane * tile->pitch + tile->rows[row % tile->height];
}

INLINE int64_t place_in_row(const MappedTile *tile, uint64_t nibble) {
    return tile->columns[nibble >> tile->shift] + (nibble & ((1ull << tile->shift) - 1));
}

INLINE uint8_t get_nibble(const uint8_t *live, uint64_t place) {
    return __atomic_load_n(live + place / 2, __ATOMIC_RELAXED) >> place % 2 * 4 & 15;
}

INLINE void flip_nibble(uint8_t *live, uint64_t place, uint8_t bits, bool shared) {
    bits <<= place % 2 * 4;
    if (!shared) live[place / 2] ^= bits;
    else if (bits) __atomic_fetch_xor(live + place / 2, bits, __ATOMIC_RELAXED);
}

/* Recodes the bytes of a unit into those of the live tensor, or back. */
INLINE uint64_t recode(const MappedTile *tile, uint64_t value, uint32_t unit, bool to_live) {
    if (!tile->values) return value;
    const uint8_t *table = tile->values + (to_live ? 0 : 256);
    uint64_t recoded = 0;
    for (uint32_t bit = 0; bit < 8 * unit; bit += 8)
        recoded |= (uint64_t)table[value >> bit & 255] << bit;
    return recoded;
}

/* Patches */

/* What a difference at that place, within one word, adds to the live tensor's digest. */
INLINE uint64_t live_change(uint64_t place, uint64_t difference) {
    uint32_t word = place / 8 % (SECTION / 4), section = place / 2 / SECTION;
    return keys.rows[SECTION_ROWS + section % SECTION_KEYS] * keys.rows[word / COLUMNS] *
           keys.columns[word % COLUMNS] * (difference << place % 8 * 4);
}

/* An entry of a patch that has been checked. It is not read from the patch again. */
typedef struct {
    uint64_t value;
    int64_t row, place;      /* The places of its row and of its first nibble. */
    uint32_t offset, nibble; /* In the tile, and in the row. */
} Entry;

/* A patch has a few entries in each row, so it costs less to find the row of each by multiplying
   than to branch where the row changes. This is exact while number * divisor is under 2^63. */
INLINE uint64_t reciprocal(uint64_t divisor) { return (1ull << 63) / divisor + 1; }

INLINE uint64_t divide(uint64_t number, uint64_t reciprocal) {
    return (unsigned __int128)(2 * number) * reciprocal >> 64;
}

/* Writes a unit in parts of `bits` bits, each of which lies within one piece and one word. */
INLINE void write_entry(const MappedTile *tile, Entry entry, Changes *changes, uint32_t unit,
                        uint32_t bits) {
    const uint64_t mask = (1ull << bits) - 1;
    uint64_t places[16], old = 0, new = recode(tile, entry.value, unit, true);
    for (uint32_t part = 0; part < 8 * unit / bits; part++) {
        uint64_t nibble = entry.nibble + part * bits / 4;
        int64_t column = bits == 4 ? tile->columns[nibble] : place_in_row(tile, nibble);
        uint64_t place = places[part] = part ? entry.row + column : entry.place;
        uint64_t held =
            bits == 4 ? get_nibble(tile->live, place) : load(tile->live + place / 2, bits / 8);
        old |= held << part * bits;
    }
    changes->tile += digest_change(entry.offset, recode(tile, old, unit, false), entry.value, unit);
    for (uint64_t left = old ^ new; left;) {
        uint32_t part = bits == 8 * unit ? 0 : __builtin_ctzll(left) / bits;
        uint64_t was = old >> part * bits & mask, is = new >> part * bits & mask;
        if (bits == 4) flip_nibble(tile->live, places[part], was ^ is, tile->shares_bytes);
        else store(tile->live + places[part] / 2, is, bits / 8);
        changes->live += live_change(places[part], is - was);
        left &= ~(mask << part * bits);
    }
}

INLINE Changes apply_as(const MappedTile *to_read, Patch patch, uint32_t unit, uint32_t bits) {
    const MappedTile tile = *to_read;
    Patcher patcher = open_patch((Tile){.unit = unit}, patch.address, patch.address + patch.size);
    Changes changes = {0};
    Entry pending[PENDING];
    size_t taken = 0;
    const uint64_t per_row = reciprocal(tile.row_size), per_plane = reciprocal(tile.height);
    while (begin_chunk(&patcher)) {
        uint64_t floor = 0;
        for (size_t i = 0; i < patcher.left; i++, taken++) {
            uint64_t position = entry_position(&patcher, i);
            if (position < floor || position >= tile.size / unit) goto fault;
            floor = position + 1;
            uint64_t at = tile.skip + position * unit, down = divide(at, per_row);
            int64_t plane = divide(down, per_plane);
            int64_t row = tile.start + plane * tile.pitch + tile.rows[down - plane * tile.height];
            uint32_t nibble = 2 * (at - down * tile.row_size);
            int64_t place = row + place_in_row(&tile, nibble);
            prefetch((uintptr_t)tile.live + (uint64_t)place / 2);
            if (bits < 8 * unit) {
                uint64_t last = row + place_in_row(&tile, nibble + 2 * unit - 1);
                prefetch((uintptr_t)tile.live + last / 2);
            }
            Entry *slot = pending + taken % PENDING;
            if (taken >= PENDING) write_entry(&tile, *slot, &changes, unit, bits);
            *slot = (Entry){load(patcher.values + unit * i, unit), row, place, position * unit,
                            nibble};
        }
    }
fault:
    for (size_t i = taken - least(taken, PENDING); i < taken; i++)
        write_entry(&tile, pending[i % PENDING], &changes, unit, bits);
    return changes;
}

Changes apply_mapped(const MappedTile *tile, Patch patch) {
    if (patch.size <= 0) return (Changes){0};
    uint32_t unit = tile->unit, bits = least(4 << least(tile->shift, 3), 8 * unit);
    if (unit == 1) return bits == 4 ? apply_as(tile, patch, 1, 4) : apply_as(tile, patch, 1, 8);
    if (unit == 2 && bits == 16) return apply_as(tile, patch, 2, 16);
    if (unit == 4 && bits == 32) return apply_as(tile, patch, 4, 32);
    if (unit == 4 && bits == 4) return apply_as(tile, patch, 4, 4);
    return apply_as(tile, patch, unit, bits);
}

/* Whole tiles. With `write` they move from `dense` to the live tensor, and otherwise back. */

INLINE void move_bytes(const MappedTile *tile, uint8_t *dense, uint64_t place, size_t size,
                       bool write) {
    uint8_t *live = tile->live + place / 2;
    uint8_t *to = write ? live : dense, *from = write ? dense : live;
    if (!tile->values) memcpy(to, from, size);
    else for (size_t i = 0; i < size; i++) to[i] = recode(tile, from[i], 1, write);
}

INLINE void move_nibbles(const MappedTile *tile, uint8_t *dense, uint64_t low, uint64_t high,
                         bool write) {
    uint8_t held = get_nibble(tile->live, low) | get_nibble(tile->live, high) << 4;
    if (write) {
        uint8_t bits = held ^ recode(tile, *dense, 1, true);
        flip_nibble(tile->live, low, bits & 15, tile->shares_bytes);
        flip_nibble(tile->live, high, bits >> 4, tile->shares_bytes);
    } else {
        *dense = recode(tile, held, 1, false);
    }
}

/* Moves the bytes of one row from `at` up to `end`. */
INLINE void move_row(const MappedTile *tile, uint8_t *dense, uint64_t row, uint64_t at,
                     uint64_t end, bool write) {
    const uint64_t piece = (1ull << tile->shift) / 2;
    const int64_t start = place_of_row(tile, row);
    for (uint64_t size = 1; at < end; at += size, dense += size) {
        uint64_t place = start + place_in_row(tile, 2 * at);
        if (piece) size = least(piece - (at & (piece - 1)), end - at);
        if (piece) move_bytes(tile, dense, place, size, write);
        else move_nibbles(tile, dense, place, start + tile->columns[2 * at + 1], write);
    }
}

/* Moves whole rows, a column at a time. A `piece` of 0 bytes is a nibble. */
INLINE void move_band(const MappedTile *tile, uint8_t *dense, const int64_t *rows, size_t count,
                      size_t piece, bool write) {
    const size_t step = piece ? piece : 1, entries = piece ? 1 : 2, steps = tile->row_size / step;
    for (size_t column = 0; column < steps; column++, dense += step) {
        int64_t low = tile->columns[entries * column];
        int64_t high = piece ? 0 : tile->columns[2 * column + 1];
        if (column + COLUMNS_AHEAD < steps) {
            int64_t ahead = tile->columns[entries * (column + COLUMNS_AHEAD)];
            prefetch((uintptr_t)tile->live + (uint64_t)(rows[0] + ahead) / 2);
            prefetch((uintptr_t)tile->live + (uint64_t)(rows[count - 1] + ahead) / 2);
        }
        for (size_t i = 0; i < count; i++) {
            uint8_t *own = dense + i * tile->row_size;
            if (piece) move_bytes(tile, own, rows[i] + low, piece, write);
            else move_nibbles(tile, own, rows[i] + low, rows[i] + high, write);
        }
    }
}

INLINE void move_tile(const MappedTile *to_read, uint8_t *dense, bool write) {
    const MappedTile tile = *to_read;
    for (uint64_t done = 0, size; done < tile.size; done += size) {
        uint64_t row = (tile.skip + done) / tile.row_size, at = (tile.skip + done) % tile.row_size;
        size_t count = at || tile.shift > 5 ? 0 : least((tile.size - done) / tile.row_size, BAND);
        if (!count) {
            size = least(tile.row_size - at, tile.size - done);
            move_row(&tile, dense + done, row, at, at + size, write);
            continue;
        }
        int64_t rows[BAND];
        for (size_t i = 0; i < count; i++) rows[i] = place_of_row(&tile, row + i);
        switch (tile.shift) {
        case 0: move_band(&tile, dense + done, rows, count, 0, write); break;
        case 1: move_band(&tile, dense + done, rows, count, 1, write); break;
        case 2: move_band(&tile, dense + done, rows, count, 2, write); break;
        case 3: move_band(&tile, dense + done, rows, count, 4, write); break;
        case 4: move_band(&tile, dense + done, rows, count, 8, write); break;
        default: move_band(&tile, dense + done, rows, count, 16, write);
        }
        size = count * tile.row_size;
    }
}

static uint64_t digest_dense(const Loops *loops, const MappedTile *tile, uint8_t *dense) {
    return digest_tile(loops, (Tile){dense, tile->size, tile->unit, tile->size, tile->size});
}

uint64_t digest_mapped(const Loops *loops, const MappedTile *tile, uint8_t *scratch) {
    move_tile(tile, scratch, false);
    return digest_dense(loops, tile, scratch);
}

uint64_t write_mapped(const Loops *loops, const MappedTile *tile, const uint8_t *staged) {
    move_tile(tile, (uint8_t *)staged, true);
    return digest_dense(loops, tile, (uint8_t *)staged);
}

// AMX's eight tile registers. With AMX_STAND_INS, software does what Intel's manual says of each instruction, so that
// the products can be tested on a CPU without them.
#pragma once
#define HAS_TILES

constexpr int TILE_SIDE = 16;  // a full tile has this many rows of 64 bytes

struct alignas(64) TileShapes {
  uint8_t palette = 1, first_row = 0, unused[14] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};

#ifndef AMX_STAND_INS
// Assembly, because GCC's intrinsics do not tell the optimizer which memory they read.
INLINE void shape_tiles(const TileShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }

template <int TILE>
INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(TILE));
}

template <int TILE>
INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(TILE) : "memory");
}

template <int TILE>
INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(TILE) : "memory");
}

template <int SUMS, int INPUTS, int WEIGHTS>
INLINE void add_bf16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(INPUTS), "i"(WEIGHTS));
}

// Signed inputs and unsigned weights.
template <int SUMS, int INPUTS, int WEIGHTS>
INLINE void add_byte_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(INPUTS), "i"(WEIGHTS));
}
#else
thread_local struct {
  TileShapes shapes;
  alignas(64) uint8_t rows[8][TILE_SIDE][64];
} tiles;

template <int TILE>
void clear_tile() {
  if (tiles.shapes.rows[TILE] == 0) __builtin_trap();
  __builtin_memset(tiles.rows[TILE], 0, sizeof tiles.rows[TILE]);
}

void shape_tiles(const TileShapes& shapes) {
  for (int tile = 0; tile < 16; ++tile)
    if (shapes.rows[tile] > TILE_SIDE * (tile < 8) || shapes.bytes[tile] > 64 || !shapes.rows[tile] != !shapes.bytes[tile]) __builtin_trap();
  tiles = {shapes, {}};
}

template <int TILE>
void load_tile(const void* from, int64_t stride) {
  clear_tile<TILE>();
  for (int row = 0; row < tiles.shapes.rows[TILE]; ++row)
    __builtin_memcpy(tiles.rows[TILE][row], static_cast<const uint8_t*>(from) + row * stride, tiles.shapes.bytes[TILE]);
}

template <int TILE>
void store_tile(void* to, int64_t stride) {
  for (int row = 0; row < tiles.shapes.rows[TILE]; ++row)
    __builtin_memcpy(static_cast<uint8_t*>(to) + row * stride, tiles.rows[TILE][row], tiles.shapes.bytes[TILE]);
}

// The hardware faults unless the three tiles differ and their shapes agree.
template <class Sums, int SUMS, int INPUTS, int WEIGHTS, class Add>
void add_tiles(const Add& add) {
  static_assert(SUMS != INPUTS && SUMS != WEIGHTS && INPUTS != WEIGHTS);
  const TileShapes& own = tiles.shapes;
  if (own.rows[SUMS] != own.rows[INPUTS] || own.bytes[SUMS] != own.bytes[WEIGHTS] || own.bytes[INPUTS] != 4 * own.rows[WEIGHTS]) __builtin_trap();
  for (int row = 0; row < own.rows[SUMS]; ++row)
    for (int step = 0; step < own.rows[WEIGHTS]; ++step) {
      const Words inputs = Words{} + load<uint32_t>(tiles.rows[INPUTS][row] + 4 * step);
      store(tiles.rows[SUMS][row], add(load<Sums>(tiles.rows[SUMS][row]), inputs, load<Words>(tiles.rows[WEIGHTS][step])));
    }
}

template <int SUMS, int INPUTS, int WEIGHTS>
void add_bf16_tiles() {
  add_tiles<Floats, SUMS, INPUTS, WEIGHTS>(dot);
}

template <int SUMS, int INPUTS, int WEIGHTS>
void add_byte_tiles() {
  add_tiles<Ints, SUMS, INPUTS, WEIGHTS>([](Ints sums, Words inputs, Words weights) { return add_products<Range::SMALL>(sums, weights, inputs); });
}
#endif

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
INLINE void shape_tiles_for(int64_t input_bytes) {
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.bytes[tile] = static_cast<uint16_t>(tile == 4 || tile == 5 ? input_bytes : 64);
    shapes.rows[tile] = static_cast<uint8_t>(tile >= 6 ? input_bytes / 4 : TILE_SIDE);
  }
  shape_tiles(shapes);
}

// Software that does what Intel's manual says of each instruction, so that any CPU can test the products.
#pragma once

// VNNI's product, which AMX's set uses for short tiles: unsigned weights and signed inputs.
constexpr Range range_for(Range) { return Range::SMALL; }

template <Range>
INLINE Ints add_products(Ints sum, Words weights, Words inputs) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) sum += (Ints)(weights >> shift & 255) * ((Ints)(inputs << (24 - shift)) >> 24);
  return sum;
}

thread_local struct {
  TileShapes shapes;
  alignas(64) uint8_t rows[8][TILE_SIDE][64];
} registers;

template <int TILE>
void clear_tile() {
  if (registers.shapes.rows[TILE] == 0) __builtin_trap();
  __builtin_memset(registers.rows[TILE], 0, sizeof registers.rows[TILE]);
}

void shape_tiles(const TileShapes& shapes) {
  for (int tile = 0; tile < 16; ++tile)
    if (shapes.rows[tile] > TILE_SIDE * (tile < 8) || shapes.bytes[tile] > 64 || !shapes.rows[tile] != !shapes.bytes[tile]) __builtin_trap();
  registers = {shapes, {}};
}

template <int TILE>
void load_tile(const void* from, int64_t stride) {
  clear_tile<TILE>();
  for (int row = 0; row < registers.shapes.rows[TILE]; ++row)
    __builtin_memcpy(registers.rows[TILE][row], static_cast<const uint8_t*>(from) + row * stride, registers.shapes.bytes[TILE]);
}

template <int TILE>
void store_tile(void* to, int64_t stride) {
  for (int row = 0; row < registers.shapes.rows[TILE]; ++row)
    __builtin_memcpy(static_cast<uint8_t*>(to) + row * stride, registers.rows[TILE][row], registers.shapes.bytes[TILE]);
}

// The hardware faults unless the three tiles differ and their shapes agree.
template <class Sums, int SUMS, int INPUTS, int WEIGHTS, class Add>
void add_tiles(const Add& add) {
  static_assert(SUMS != INPUTS && SUMS != WEIGHTS && INPUTS != WEIGHTS);
  const TileShapes& own = registers.shapes;
  if (own.rows[SUMS] != own.rows[INPUTS] || own.bytes[SUMS] != own.bytes[WEIGHTS] || own.bytes[INPUTS] != 4 * own.rows[WEIGHTS]) __builtin_trap();
  for (int row = 0; row < own.rows[SUMS]; ++row)
    for (int step = 0; step < own.rows[WEIGHTS]; ++step) {
      const Words inputs = Words{} + load<uint32_t>(registers.rows[INPUTS][row] + 4 * step);
      for (int at = 0; at < own.bytes[SUMS]; at += sizeof(Sums))
        store(registers.rows[SUMS][row] + at, add(load<Sums>(registers.rows[SUMS][row] + at), inputs, load<Words>(registers.rows[WEIGHTS][step] + at)));
    }
}

template <int SUMS, int INPUTS, int WEIGHTS>
void add_bf16_tiles() {
  add_tiles<Floats, SUMS, INPUTS, WEIGHTS>([](Floats sums, Words inputs, Words weights) {
    return sums + (Floats)(inputs << 16) * (Floats)(weights << 16) + (Floats)(inputs & 0xffff0000) * (Floats)(weights & 0xffff0000);
  });
}

template <int SUMS, int INPUTS, int WEIGHTS>
void add_byte_tiles() {
  add_tiles<Ints, SUMS, INPUTS, WEIGHTS>([](Ints sums, Words inputs, Words weights) { return add_products<Range::SMALL>(sums, weights, inputs); });
}

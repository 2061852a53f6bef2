// Rows of blocks, as any file has them, into the panels that ops/blocks.h reads. No weight changes its value.
#include <algorithm>
#include <cstring>

#include "abi.h"
#include "pool.h"

namespace {

constexpr int PANEL = FL_PANEL_STRIPS * FL_STRIP, PITCH = PANEL * 4;

using Stretch = uint64_t __attribute__((vector_size(16)));  // sixteen codes, a byte each
using StretchBytes = uint8_t __attribute__((vector_size(16)));

constexpr uint64_t in_each_byte(int64_t bits) { return 0x0101010101010101ull * ((1u << bits) - 1); }

// Moves values that lie STEP bits apart into a byte each.
template <int STEP>
Stretch spread(const uint8_t* from) {
  uint32_t halves[2] = {};
  std::memcpy(&halves[0], from, STEP);
  std::memcpy(&halves[1], from + STEP, STEP);
  Stretch values = {halves[0], halves[1]};
  values = (values | values << (32 - 4 * STEP)) & 0x0000000100000001ull * ((1u << 4 * STEP) - 1);
  values = (values | values << (16 - 2 * STEP)) & 0x0001000100010001ull * ((1u << 2 * STEP) - 1);
  return values | values << (8 - STEP);
}

inline Stretch read_stretch(const uint8_t* block, int32_t start, int64_t step, uint64_t mask) {
  const uint8_t* from = block + (start >> 3);
  if (step != 8) return (step == 4 ? spread<4>(from) : step == 2 ? spread<2>(from) : spread<1>(from)) & mask;
  Stretch bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return bytes >> (start & 7) & mask;
}

// Writes the lowest BITS bits of 32 codes as BITS words, a row apart.
template <int BITS>
void write_plane(uint8_t* to, Stretch first, Stretch second) {
  first &= in_each_byte(BITS), second &= in_each_byte(BITS);
  Stretch packed[2] = {BITS == 8 ? first : first | second << 4, second};
  if (BITS < 4) packed[0][0] |= packed[0][1] << 2;
  if (BITS < 2) packed[0][0] |= packed[0][0] >> 32 << 1;
  for (int word = 0; word < BITS; ++word) {
    const uint32_t value = static_cast<uint32_t>(packed[word / 4][word / 2 % 2] >> word % 2 * 32);
    std::memcpy(to + word * PITCH, &value, 4);
  }
}

struct Strip {
  const uint8_t* source;
  int64_t stride, rows, columns;
  int64_t panels[FL_STRIP], places[FL_STRIP];  // of each row
};

template <int LOW, int HIGH>
void pack_codes(const FlMatrix& matrix, const Strip& strip) {
  const FlPart part = matrix.blocks->source;
  const uint64_t masks[2] = {in_each_byte(part.low.bits), in_each_byte(part.high.bits)};
  const int64_t rows = strip.rows, stride = strip.stride;
  uint8_t* targets[FL_STRIP];
  for (int64_t row = 0; row < rows; ++row)
    targets[row] = matrix.codes + strip.panels[row] * matrix.depth / 32 * (LOW + HIGH) * PITCH + strip.places[row] * 4;
  for (int64_t at = 0; at < matrix.depth / 32; ++at) {
    const int64_t within = 2 * at % part.count;
    const uint8_t* block = strip.source + 2 * at / part.count * part.size;
    const int32_t lows[2] = {part.low.starts[within], part.low.starts[within + 1]};
    const int32_t highs[2] = {HIGH ? part.high.starts[within] : 0, HIGH ? part.high.starts[within + 1] : 0};
    for (int64_t row = 0; row < rows; ++row, block += stride) {
      Stretch codes[2];
      for (int half = 0; half < 2; ++half) {
        codes[half] = read_stretch(block, lows[half], part.low.step, masks[0]);
        if (HIGH) codes[half] |= read_stretch(block, highs[half], part.high.step, masks[1]) << LOW;
        codes[half] = (Stretch)((StretchBytes)codes[half] + static_cast<uint8_t>(part.add));
      }
      uint8_t* to = targets[row] + at * (LOW + HIGH) * PITCH;
      write_plane<LOW>(to, codes[0], codes[1]);
      if constexpr (HIGH > 0) write_plane<HIGH>(to + LOW * PITCH, codes[0] >> LOW, codes[1] >> LOW);
    }
  }
}

template <int SIZE>
void pack_grid(const FlGrid& grid, const Strip& strip) {
  const FlPart part = grid.source;
  const int64_t rows = strip.rows, stride = strip.stride;
  uint8_t* targets[FL_STRIP];
  for (int64_t row = 0; row < rows; ++row) targets[row] = grid.data + (strip.panels[row] * grid.count * PANEL + strip.places[row]) * SIZE;
  for (int64_t at = 0; at * grid.group < strip.columns; ++at) {
    const uint8_t* block = strip.source + part.start + at / part.count * part.size;
    const int32_t low = part.low.starts[at % part.count], high = part.high.bits ? part.high.starts[at % part.count] : 0;
    for (int64_t row = 0; row < rows; ++row, block += stride) {
      const auto bits = [&](int32_t start, int64_t count) { return block[start >> 3] >> (start & 7) & ((1 << count) - 1); };
      uint8_t* to = targets[row] + at * PANEL * SIZE;
      if (SIZE > 1)
        std::memcpy(to, block + low / 8, SIZE);
      else
        *to = static_cast<uint8_t>((bits(low, part.low.bits) | bits(high, part.high.bits) << part.low.bits) + part.add);
    }
  }
}

}  // namespace

void fl_pack_blocks(void* pool, const FlMatrix* matrix, const uint8_t* source, int64_t source_stride, int64_t rows,
                    int64_t columns, int64_t first, int64_t spacing) {
  const FlBlocks& blocks = *matrix->blocks;
  parallel_for(*static_cast<Pool*>(pool), (rows + FL_STRIP - 1) / FL_STRIP, [&](int64_t task, int) {
    Strip strip{source + task * FL_STRIP * source_stride, source_stride, std::min<int64_t>(FL_STRIP, rows - task * FL_STRIP), columns, {}, {}};
    for (int64_t row = 0, output = first + task * FL_STRIP * spacing; row < strip.rows; ++row, ++output)
      strip.panels[row] = output / PANEL, strip.places[row] = output % PANEL;
    switch (blocks.bits) {
      case 2: pack_codes<2, 0>(*matrix, strip); break;
      case 3: pack_codes<2, 1>(*matrix, strip); break;
      case 4: pack_codes<4, 0>(*matrix, strip); break;
      case 5: pack_codes<4, 1>(*matrix, strip); break;
      case 6: pack_codes<4, 2>(*matrix, strip); break;
      default: pack_codes<8, 0>(*matrix, strip);
    }
    for (const FlGrid* grid : {&blocks.scales.inner, &blocks.scales.outer, &blocks.mins.inner, &blocks.mins.outer})
      if (grid->data) (grid->size == 1 ? pack_grid<1> : grid->size == 2 ? pack_grid<2> : pack_grid<4>)(*grid, strip);
  });
}

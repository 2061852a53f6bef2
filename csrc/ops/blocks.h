// Reads block-quantized weights: codes as bytes, and grids as floats.
// A code is cut into a low and a high plane of bits. For 32 inputs, a plane of N bits takes N rows of 64 words, a word
// an output. Step s is inputs 4s to 4s + 3, one in each byte of row s % N, from bit s / N * N.
#pragma once

constexpr int CHUNK = 256;  // inputs that are decoded at a time
constexpr int LEAST_RUN = 8;

template <int LOW, int HIGH, bool TABLE = false>
struct Planes {
  static constexpr int BITS = LOW + HIGH;
  static constexpr bool HAS_TABLE = TABLE;
  static constexpr Range RANGE = range_for(TABLE || BITS == 8 ? Range::WIDE : BITS > 4 ? Range::SMALL : Range::NIBBLES);

  // The steps in an order that is done with one row of words before it starts the next.
  static constexpr int step_in_turn(int turn) { return turn / (8 / LOW) + turn % (8 / LOW) * LOW; }

  // Four inputs of each of a vector's outputs.
  static INLINE Words step(const uint8_t* rows, int number, Words table) {
    Words codes = plane<LOW, 0>(rows, number);
    if constexpr (HIGH > 0) codes |= plane<HIGH, LOW>(rows + LOW * PITCH, number);
    if constexpr (TABLE) codes = look_up(table, codes);
    return RANGE == Range::WIDE ? codes ^ 0x80808080 : codes;
  }

 private:
  template <int WIDTH, int PLACE>
  static INLINE Words plane(const uint8_t* rows, int number) {
    const Words words = load<Words>(rows + number % WIDTH * PITCH);
    const int shift = number / WIDTH * WIDTH - PLACE;
    return (shift < 0 ? words << -shift : words >> shift) & 0x01010101u * (((1u << WIDTH) - 1) << PLACE);
  }
};

template <class Body>
INLINE void with_planes(const FlBlocks& blocks, const Body& body) {
  if (blocks.table) return blocks.bits == 3 ? body(Planes<2, 1, true>{}) : body(Planes<4, 0, true>{});
  switch (blocks.bits) {
    case 2: return body(Planes<2, 0>{});
    case 3: return body(Planes<2, 1>{});
    case 4: return body(Planes<4, 0>{});
    case 5: return body(Planes<4, 1>{});
    case 6: return body(Planes<4, 2>{});
    default: return body(Planes<8, 0>{});
  }
}

INLINE Range range_of(const FlBlocks& blocks) {
  Range range{};
  with_planes(blocks, [&](auto planes) INLINE_LAMBDA { range = planes.RANGE; });
  return range;
}

// What a decoded byte exceeds its weight's integer by.
INLINE int32_t bias_of(const FlBlocks& blocks) { return static_cast<int32_t>(blocks.bias) - 128 * (range_of(blocks) == Range::WIDE); }
INLINE Words table_of(const FlBlocks& blocks) { return blocks.table ? load_table(blocks.table) : Words{}; }

INLINE const uint8_t* codes_at(const FlMatrix& matrix, int64_t panel, int64_t at) {
  return matrix.codes + (panel * matrix.depth + at) / 32 * matrix.blocks->bits * PITCH;
}

// A row of 64 words for each step, for many rows of inputs to share.
void decode_codes(const FlBlocks& blocks, const uint8_t* codes, int64_t depth, uint8_t* to, Ahead& stream) {
  const Words table = table_of(blocks);
  Ahead ahead = stream;
  with_planes(blocks, [&](auto planes) INLINE_LAMBDA {
    for (int64_t at = 0; at < depth; at += 32, codes += planes.BITS * PITCH, to += 8 * PITCH)
      for (int strip = 0; strip < PITCH; strip += LINE) {
        ahead.advance<4>();
        UNROLL for (int part = 0; part < LINE; part += sizeof(Words)) {
          Words steps[8];
          UNROLL for (int step = 0; step < 8; ++step) steps[step] = planes.step(codes + strip + part, step, table);
          UNROLL for (int step = 0; step < 8; ++step) store(to + step * PITCH + strip + part, steps[step]);
        }
      }
  });
  stream = ahead;
}

template <int NUMBER>
INLINE Floats grid_values(const uint8_t* row, int column) {
  if constexpr (NUMBER == FL_GRID_FLOAT32) return load<Floats>(row + 4 * column);
  if constexpr (NUMBER == FL_GRID_FLOAT16) return fp16_to_floats(load<Halves>(row + 2 * column));
  const Ints bytes = widen_bytes(row + column);
  if constexpr (NUMBER == FL_GRID_HALF_E8M0) return (Floats)((bytes & 255) << 23) * 0.5f;
  if constexpr (NUMBER == FL_GRID_HALF_E4M3) return fp16_to_floats(__builtin_convertvector((Words)bytes << 7 & 0xbf80, Halves)) * 128;
  return __builtin_convertvector(NUMBER == FL_GRID_INT8 ? bytes : NUMBER == FL_GRID_LOW_NIBBLE ? bytes & 15 : bytes >> 4 & 15, Floats);
}

// Walks down one panel of a grid.
class GridReader {
 public:
  INLINE GridReader(const FlGrid& grid, int64_t panel) : pitch_(grid.size * PANEL), group_(grid.group), end_(grid.group) {
    row_ = grid.data + panel * grid.count * pitch_;
  }

  template <int NUMBER>
  INLINE const uint8_t* row_at(int64_t input) {
    constexpr int LINES = NUMBER == FL_GRID_FLOAT32 ? 4 : NUMBER == FL_GRID_FLOAT16 ? 2 : 1;
    if (input >= end_) row_ += pitch_, end_ += group_;
    UNROLL for (int line = 0; line < LINES; ++line) prefetch(address_of(row_) + 64 * LINE + line * LINE);
    return row_;
  }

 private:
  const uint8_t* row_;
  int64_t pitch_, group_, end_;
};

using RunValues = float[CHUNK / LEAST_RUN][PANEL];

// Gives a panel's scales or mins, one row for each run of inputs, chunk after chunk.
class FactorReader {
 public:
  INLINE FactorReader(const FlFactor& factor, int64_t panel)
      : factor_(factor), number_(factor.inner.number), inner_(factor.inner, panel), outer_(factor.outer, panel) {}

  // One run's values, straight into registers. Only GGUF's two kinds of number are read without a call: each kind that
  // is inlined adds to the time that the library takes to compile.
  INLINE void read_run(int64_t at, int64_t run, Floats (&to)[PANEL / LANES]) {
    const auto read_inline = [&](auto number) INLINE_LAMBDA {
      if (at >= outer_end_) read_outer(at);
      const uint8_t* row = inner_.row_at<number.value>(at);
      UNROLL for (int column = 0; column < PANEL; column += LANES)
        to[column / LANES] = grid_values<number.value>(row, column) * load<Floats>(outer_values_ + column);
    };
    if (number_ == FL_GRID_INT8) return read_inline(Constant<FL_GRID_INT8>{});
    if (number_ == FL_GRID_FLOAT16) return read_inline(Constant<FL_GRID_FLOAT16>{});
    read_some(at, run, 0, to);
  }

  // The same by a call, for the vectors from `column` on.
  template <int VECTORS>
  INLINE void read_some(int64_t at, int64_t run, int64_t column, Floats (&to)[VECTORS]) {
    alignas(64) float values[PANEL];
    read(at, run, run, values);
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) to[vector] = load<Floats>(values + column + vector * LANES);
  }

  __attribute__((noinline)) void read(int64_t at, int64_t depth, int64_t run, float* to) {
    if (factor_.inner.data)
      with_constant<FL_GRID_FLOAT32 + 1>(factor_.inner.number + 1, [&](auto number) INLINE_LAMBDA { read_as<number.value - 1>(at, at + depth, run, to); });
  }

 private:
  template <int NUMBER>
  INLINE void read_as(int64_t at, int64_t end, int64_t run, float* to) {
    GridReader inner = inner_;
    for (; at < end; at += run, to += PANEL) {
      if (at >= outer_end_) read_outer(at);
      const uint8_t* row = inner.row_at<NUMBER>(at);
      UNROLL for (int column = 0; column < PANEL; column += LANES)
        store(to + column, grid_values<NUMBER>(row, column) * load<Floats>(outer_values_ + column));
    }
    inner_ = inner;
  }

  INLINE void read_outer(int64_t at) {
    const FlGrid& grid = factor_.outer;
    const uint8_t* row = grid.data ? outer_.row_at<FL_GRID_FLOAT16>(at) : nullptr;
    UNROLL for (int column = 0; column < PANEL; column += LANES)
      store(outer_values_ + column, !row ? splat(1) : grid.size == 2 ? grid_values<FL_GRID_FLOAT16>(row, column) : grid_values<FL_GRID_FLOAT32>(row, column));
    outer_end_ = row ? outer_end_ + grid.group : INT64_MAX;
  }

  alignas(64) float outer_values_[PANEL] = {};
  const FlFactor& factor_;
  const int64_t number_;
  GridReader inner_, outer_;
  int64_t outer_end_ = 0;
};

struct DecodedChunk {
  alignas(64) uint8_t codes[CHUNK * PANEL];
  alignas(64) RunValues scales, mins;
};

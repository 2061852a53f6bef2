// The register tile under every matrix product: a few rows of inputs against a few strips of weights.
// Inputs are broadcast and each sum runs down the depth in order, so no result depends on the tile's shape.
#pragma once

constexpr int PANEL_STRIPS = FL_PANEL_STRIPS;
constexpr int PANEL = PANEL_STRIPS * FL_STRIP;
constexpr int LINE = FL_LINE;
constexpr int PITCH = PANEL_STRIPS * LINE;
constexpr int TILE_ROWS = ACCUMULATORS / PARTS < 6 ? ACCUMULATORS / PARTS : 6;

constexpr int strips_at_once(int rows) {
  const int fit = (ACCUMULATORS - (rows == 3)) / (rows * PARTS);  // three rows of inputs take one register more
  return fit >= PANEL_STRIPS ? PANEL_STRIPS : fit >= 2 ? 2 : 1;
}

struct Bf16Weights {
  static constexpr int DEPTH = 2, BITS = 16;
  static constexpr float GAIN = 1;

  static INLINE Operand operand(const uint8_t* pairs, int step) { return bf16_operand(pairs, step); }
};

// One vector's part of a unit: DEPTH inputs of a strip. FP8 shares work between its steps; the rest give one at a time.
template <class Format>
INLINE void decode_unit(const uint8_t* codes, Operand* steps) {
  UNROLL for (int step = 0; step < Format::DEPTH / STEP_DEPTH; ++step) steps[step] = Format::operand(codes, step);
}

template <>
INLINE void decode_unit<Fp8>(const uint8_t* codes, Operand* steps) {
  Fp8::decode(codes, steps);
}

template <class Format>
constexpr int64_t strip_bytes(int64_t depth) {
  return depth * (FL_STRIP * Format::BITS / 8);
}

// Prefetch addresses may lie outside any object, so they are formed as integers.
INLINE uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address)); }

// Hides a value's history, or the compiler keeps a separate counter for each address derived from it, and spills them.
template <class Value>
INLINE void conceal(Value& value) {
  asm("" : "+r"(value));
}

// Prefetches one stream, `pace` bytes for every line that a tile reads, so that memory works while the tile does.
struct Ahead {
  uintptr_t address;
  int64_t pace;

  template <int LINES>
  INLINE void advance() {
    UNROLL for (int line = 0; line < LINES; ++line) prefetch(address + line * LINE);
    address += LINES * pace;
    conceal(address);
  }
};

template <int ROWS, int STRIPS>
struct Tile {
  static constexpr int VECTORS = STRIPS * PARTS;
  Floats sums[ROWS][VECTORS];

  template <class Visit>
  INLINE void each(const Visit& visit) {
    UNROLL for (int row = 0; row < ROWS; ++row)
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) visit(sums[row][vector], row, vector * LANES);
  }

  INLINE void clear() {
    each([](Floats& sum, int, int) INLINE_LAMBDA { sum = Floats{}; });
  }

  INLINE void read(const float* from, int64_t stride) {
    each([&](Floats& sum, int row, int column) INLINE_LAMBDA { sum = load<Floats>(from + row * stride + column); });
  }

  INLINE void write(float* to, int64_t stride) {
    each([&](Floats& sum, int row, int column) INLINE_LAMBDA { store(to + row * stride + column, sum); });
  }

  // Adds inputs[ROWS][depth] times the strips, whose lines are PITCH bytes apart. `depth` is a multiple of 8.
  template <class Format, int PITCH>
  INLINE void multiply(const Input* inputs, int64_t stride, const uint8_t* const* strips, int64_t depth, Ahead& ahead) {
    constexpr int LINE_DEPTH = LINE / strip_bytes<Format>(1);
    const Input* const end = inputs + depth;
    for (int64_t offset = 0; inputs < end; inputs += LINE_DEPTH, offset += PITCH) {
      conceal(inputs);
      conceal(offset);
      ahead.advance<STRIPS>();
      UNROLL for (int unit = 0; unit < LINE_DEPTH; unit += Format::DEPTH)
        add_unit(Format{}, inputs + unit, stride, strips, offset + strip_bytes<Format>(unit));
    }
  }

 private:
  template <class Format>
  INLINE void add_unit(Format, const Input* inputs, int64_t stride, const uint8_t* const* strips, int64_t offset) {
    UNROLL for (int step = 0; step < Format::DEPTH / STEP_DEPTH; ++step) {
      const auto weights = [&](int vector) INLINE_LAMBDA {
        const int64_t part = vector % PARTS * strip_bytes<Format>(Format::DEPTH) / PARTS;
        return Format::operand(strips[vector / PARTS] + offset + part, step);
      };
      // The shorter side waits in registers while the longer one passes through.
      Operand held[ROWS < VECTORS ? ROWS : VECTORS];
      if constexpr (ROWS < VECTORS) {
        UNROLL for (int row = 0; row < ROWS; ++row) held[row] = broadcast(inputs + row * stride + step * STEP_DEPTH);
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
          const Operand passing = weights(vector);
          UNROLL for (int row = 0; row < ROWS; ++row) sums[row][vector] = dot(sums[row][vector], held[row], passing);
        }
      } else {
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) held[vector] = weights(vector);
        UNROLL for (int row = 0; row < ROWS; ++row) {
          const Operand passing = broadcast(inputs + row * stride + step * STEP_DEPTH);
          UNROLL for (int vector = 0; vector < VECTORS; ++vector)
            sums[row][vector] = dot(sums[row][vector], passing, held[vector]);
        }
      }
      // Or the compiler keeps this step's lines for the next, in registers that it does not have.
      if constexpr (STEP_DEPTH == 1) conceal(offset);
    }
  }

  INLINE void add_unit(Fp8, const Input* inputs, int64_t stride, const uint8_t* const* strips, int64_t offset) {
    using Format = Fp8;
    constexpr int STEPS = Format::DEPTH / STEP_DEPTH;
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      Operand weights[STEPS];
      Format::decode(strips[vector / PARTS] + offset + vector % PARTS * strip_bytes<Format>(Format::DEPTH) / PARTS,
                     weights);
      UNROLL for (int step = 0; step < STEPS; ++step)
        UNROLL for (int row = 0; row < ROWS; ++row)
          sums[row][vector] = dot(sums[row][vector], broadcast(inputs + row * stride + step * STEP_DEPTH), weights[step]);
    }
  }
};

// Covers `strips` strips with tiles of `rows` rows: body(rows, strips in the tile, first strip), sizes as constants.
template <int MAX_ROWS, class Body>
INLINE void for_each_tile(int64_t rows, int64_t strips, const Body& body) {
  with_constant<MAX_ROWS>(rows, [&](auto height) INLINE_LAMBDA {
    constexpr int WIDEST = strips_at_once(decltype(height)::value);
    for (int64_t first = 0; first < strips; first += WIDEST)
      with_constant<WIDEST>(strips - first, [&](auto width) INLINE_LAMBDA { body(height, width, first); });
  });
}

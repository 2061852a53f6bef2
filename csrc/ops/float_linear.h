// A product with BF16 or FP8 weights.
// A task is a block of rows against a panel of up to four strips, taken one chunk of the depth at a time.
#pragma once

constexpr int DIRECT_ROWS = TILE_ROWS < 4 ? TILE_ROWS : 4;  // up to here, FP8 weights decode inside the tile
constexpr int MAX_CHUNK = 1024;
constexpr int FEW_ROWS = 48;  // up to here memory is the limit, and short chunks keep it flowing
constexpr int SHORT_CHUNK = 256;
// Inputs that need widening are staged chunk by chunk, at a stride that the compiler knows: with sixteen registers
// it has none to spare for addresses.
constexpr bool WIDENS_INPUTS = sizeof(Input) != sizeof(Bf16);
constexpr int STAGED_STRIDE = MAX_CHUNK + 16;

struct LinearScratch {
  alignas(64) float sums[MAX_BLOCK_ROWS][PANEL];
  alignas(64) uint8_t widened[panel_bytes<Bf16Weights>(MAX_CHUNK)];
  alignas(64) const void* staged_block;  // the inputs that follow this struct, where they need widening

  void forget_inputs() { staged_block = nullptr; }
};

// One tile's pass over one chunk.
struct Pass {
  const Input* inputs;
  int64_t input_stride;
  const uint8_t* weights;
  int64_t depth;
  const float* scales;  // of the chunk's first group, or null if one scale serves the whole depth
  int64_t group;
  bool is_first;
  float* sums;
  Ahead ahead;
};

template <class Format, int ROWS, int STRIPS>
__attribute__((noinline)) void run_pass(Pass& pass, int64_t first_strip) {
  float* sums = pass.sums + first_strip * FL_STRIP;
  Ahead ahead = pass.ahead;
  Tile<ROWS, STRIPS> tile;
  const auto multiply = [&](int64_t at, int64_t depth) INLINE_LAMBDA {
    const uint8_t* strips[STRIPS];
    UNROLL for (int strip = 0; strip < STRIPS; ++strip)
      strips[strip] = pass.weights + panel_bytes<Format>(at) + (first_strip + strip) * LINE;
    const int64_t stride = WIDENS_INPUTS ? STAGED_STRIDE : pass.input_stride;
    tile.template multiply<Format, PITCH>(pass.inputs + at, stride, strips, depth, ahead);
  };
  if (!pass.scales) {
    pass.is_first ? tile.clear() : tile.read(sums, PANEL);
    multiply(0, pass.depth);
    tile.write(sums, PANEL);
  } else {
    if (pass.is_first) {
      tile.clear();
      tile.write(sums, PANEL);
    }
    const float* scales = pass.scales + first_strip * FL_STRIP;
    for (int64_t at = 0; at < pass.depth; at += pass.group, scales += PANEL) {
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) prefetch(address_of(scales) + 4 * PITCH + strip * LINE);
      tile.clear();
      multiply(at, smaller(pass.group, pass.depth - at));
      Floats factors[STRIPS * PARTS];
      UNROLL for (int vector = 0; vector < STRIPS * PARTS; ++vector) factors[vector] = load<Floats>(scales + vector * LANES);
      asm volatile("" : "+r"(sums) : : "memory");  // the totals stay in memory: the tile needs every register
      tile.each([&](Floats& sum, int row, int column) INLINE_LAMBDA {
        float* total = sums + row * PANEL + column;
        store(total, multiply_add(sum, factors[column / LANES], load<Floats>(total)));
      });
    }
  }
  pass.ahead = ahead;
}

template <class Format, int MAX_ROWS>
void run_tiles(Pass& pass, int64_t rows, int64_t strips) {
  for_each_tile<MAX_ROWS>(rows, strips, [&](auto height, auto width, int64_t first) INLINE_LAMBDA {
    run_pass<Format, decltype(height)::value, decltype(width)::value>(pass, first);
  });
}

// Decodes a chunk to BF16, for many rows to share.
template <class Format>
void widen_chunk(uint8_t* to, const uint8_t* from, int64_t depth, int64_t strips) {
  constexpr int LINE_DEPTH = LINE / strip_bytes<Format>(1), UNIT_BYTES = strip_bytes<Format>(Format::DEPTH);
  for (int64_t at = 0; at < depth; at += LINE_DEPTH, from += PITCH)
    for (int64_t strip = 0; strip < strips; ++strip)
      UNROLL for (int unit = 0; unit < LINE_DEPTH; unit += Format::DEPTH)
        UNROLL for (int part = 0; part < PARTS; ++part) {
          Operand steps[Format::DEPTH / STEP_DEPTH];
          decode_unit<Format>(from + strip * LINE + strip_bytes<Format>(unit) + part * UNIT_BYTES / PARTS, steps);
          UNROLL for (int pair = 0; pair < Format::DEPTH; pair += 2)
            store_bf16_pairs(to + panel_bytes<Bf16Weights>(at + unit + pair) + strip * LINE + part * LANES * 4,
                             steps + pair / STEP_DEPTH);
        }
}

template <class Format>
class FloatProduct {
 public:
  using Scratch = LinearScratch;
  static constexpr bool KEEPS_INPUTS = WIDENS_INPUTS;

  FloatProduct(const FlLinear& op, int64_t rows, int threads, const StagedInputs&) : FloatProduct(op, rows, threads) {}

  FloatProduct(const FlLinear& op, int64_t rows, int threads)
      : op_(op), matrix_(op.projection.matrix), tasks_(op.projection, rows, threads, TILE_ROWS, sizeof(Input)) {
    groups_ = divide_up(matrix_.depth, matrix_.group);
    const bool one_tile = rows <= (IS_QUANTIZED ? DIRECT_ROWS : TILE_ROWS) && strips_at_once(rows) == PANEL_STRIPS;
    const int64_t wanted = one_tile || rows > FEW_ROWS ? MAX_CHUNK : SHORT_CHUNK;
    const int64_t unit = groups_ > 1 ? matrix_.group : 8;
    chunk_ = round_up(divide_up(matrix_.depth, divide_up(matrix_.depth, wanted)), unit);
    if (chunk_ > MAX_CHUNK) chunk_ -= unit;
    lead_ = one_tile ? weights_lead(Format::BITS) : panel_bytes<Format>(chunk_);
  }

  int64_t tasks() const { return tasks_.count(); }

  size_t scratch_bytes() const {
    return sizeof(LinearScratch) + WIDENS_INPUTS * divide_up(matrix_.depth, chunk_) * tasks_.block_rows * STAGED_STRIDE * 4;
  }

  void run(int64_t task, LinearScratch& scratch) const {
    const auto [first_row, rows, first_strip, strips] = tasks_.patch(task);
    const int64_t panel = first_strip / PANEL_STRIPS, within = first_strip % PANEL_STRIPS;
    const int64_t tiles = divide_up(rows, TILE_ROWS);
    const bool widens = IS_QUANTIZED && rows > DIRECT_ROWS;

    Pass pass;
    pass.input_stride = WIDENS_INPUTS ? STAGED_STRIDE : op_.x.stride / sizeof(Input);
    pass.group = matrix_.group;
    pass.ahead.pace = divide_up((widens ? PITCH * Format::BITS / 16 : PITCH) / strips, tiles);
    for (int64_t at = 0; at < matrix_.depth; at += chunk_) {
      pass.depth = smaller(chunk_, matrix_.depth - at);
      pass.is_first = at == 0;
      const Input* inputs = chunk_inputs(first_row, rows, at, scratch);
      const bool is_last = at + pass.depth == matrix_.depth;
      const int64_t group = panel * groups_ + at / matrix_.group;
      pass.scales = groups_ > 1 ? matrix_.scales + group * PANEL + within * FL_STRIP : nullptr;
      pass.weights = matrix_.codes + panel_bytes<Format>(panel * matrix_.depth + at) + within * LINE;
      pass.ahead.address = address_of(pass.weights) + lead_;
      if constexpr (IS_QUANTIZED)
        if (widens) {
          widen_chunk<Format>(scratch.widened, pass.weights, pass.depth, strips);
          pass.weights = scratch.widened;
        }
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t height = divide_up(rows - row, tiles - tile);
        pass.inputs = inputs + row * pass.input_stride;
        pass.sums = scratch.sums[chunk_ >= matrix_.depth ? 0 : row];
        const Patch patch{first_row + row, height, first_strip, strips};
        if (is_last) prefetch_outputs(op_, patch);
        if (IS_QUANTIZED && !widens)
          run_tiles<Format, IS_QUANTIZED ? DIRECT_ROWS : TILE_ROWS>(pass, height, strips);
        else
          run_tiles<Bf16Weights, TILE_ROWS>(pass, height, strips);
        if (is_last) write_outputs(op_, patch, pass.sums, Format::GAIN, groups_ == 1 ? matrix_.scales : nullptr);
        row += height;
      }
    }
    scratch.staged_block = row_of<Bf16>(op_.x, first_row);
  }

 private:
  static constexpr bool IS_QUANTIZED = Format::BITS < 16;

  const Input* chunk_inputs(int64_t first_row, int64_t rows, int64_t at, LinearScratch& scratch) const {
    if constexpr (!WIDENS_INPUTS) return row_of<Input>(op_.x, first_row) + at;
    Input* staged = reinterpret_cast<Input*>(&scratch + 1) + at / chunk_ * rows * STAGED_STRIDE;
    if (scratch.staged_block != row_of<Bf16>(op_.x, first_row))
      for (int64_t row = 0; row < rows; ++row)
        stage_inputs(staged + row * STAGED_STRIDE, row_of<Bf16>(op_.x, first_row + row) + at,
                     smaller(chunk_, matrix_.depth - at));
    return staged;
  }

  const FlLinear& op_;
  const FlMatrix& matrix_;
  const Tasks tasks_;
  int64_t groups_, chunk_, lead_;
};

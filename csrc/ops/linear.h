// out = in x weightsT, with bias, activation, gate or residual applied while the sums are still in L1.
// A task is a block of rows against a panel of up to four strips, taken one chunk of the depth at a time.
#pragma once

constexpr int DIRECT_ROWS = TILE_ROWS < 4 ? TILE_ROWS : 4;  // up to here, quantized weights decode inside the tile
constexpr int MAX_BLOCK_ROWS = 384;
constexpr int MAX_CHUNK = 1024;
constexpr int BLOCK_INPUT_BYTES = 400 << 10;  // so that a block's inputs stay in L2 beside the weights
constexpr int FEW_ROWS = 48;                  // up to here memory is the limit, and short chunks keep it flowing
constexpr int SHORT_CHUNK = 256;
constexpr int STREAM_LEAD = 5 << 10;  // how far a lone tile prefetches
constexpr int PITCH = PANEL_STRIPS * LINE;
// Inputs that need widening are staged chunk by chunk, at a stride that the compiler knows: with sixteen registers
// it has none to spare for addresses.
constexpr bool WIDENS_INPUTS = sizeof(Input) != sizeof(Bf16);
constexpr int STAGED_STRIDE = MAX_CHUNK + 16;

template <class Format>
constexpr int64_t panel_bytes(int64_t depth) {
  return PANEL_STRIPS * strip_bytes<Format>(depth);
}

struct LinearScratch {
  alignas(64) float sums[MAX_BLOCK_ROWS][PANEL];
  alignas(64) uint8_t widened[panel_bytes<Bf16Weights>(MAX_CHUNK)];
  alignas(64) const void* staged_block;  // the inputs that follow this struct, where they need widening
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
class Product {
 public:
  Product(const FlLinear& op, int64_t rows, int threads) : op_(op), matrix_(op.projection.matrix), rows_(rows) {
    groups_ = divide_up(matrix_.depth, matrix_.group);
    const int64_t fit = BLOCK_INPUT_BYTES / (matrix_.depth * static_cast<int64_t>(sizeof(Input)));
    blocks_ = divide_up(rows, larger(FEW_ROWS, smaller(fit, MAX_BLOCK_ROWS)) / TILE_ROWS * TILE_ROWS);
    block_rows_ = round_up(divide_up(rows, blocks_), TILE_ROWS);
    blocks_ = divide_up(rows, block_rows_);
    // Panels are halved, or quartered, only where whole ones would leave threads idle.
    for (task_strips_ = PANEL_STRIPS; task_strips_ > (op.projection.gated ? 2 : 1); task_strips_ /= 2)
      if (blocks_ * divide_up(matrix_.strips, task_strips_) >= threads) break;
    columns_ = divide_up(matrix_.strips, task_strips_);
    const bool one_tile = rows <= (IS_QUANTIZED ? DIRECT_ROWS : TILE_ROWS) && strips_at_once(rows) == PANEL_STRIPS;
    const int64_t wanted = one_tile || rows > FEW_ROWS ? MAX_CHUNK : SHORT_CHUNK;
    const int64_t unit = groups_ > 1 ? matrix_.group : 8;
    chunk_ = round_up(divide_up(matrix_.depth, divide_up(matrix_.depth, wanted)), unit);
    if (chunk_ > MAX_CHUNK) chunk_ -= unit;
    lead_ = one_tile ? STREAM_LEAD : panel_bytes<Format>(chunk_);
  }

  int64_t tasks() const { return blocks_ * columns_; }

  size_t scratch_bytes() const {
    return sizeof(LinearScratch) + WIDENS_INPUTS * divide_up(matrix_.depth, chunk_) * block_rows_ * STAGED_STRIDE * 4;
  }

  void run(int64_t task, LinearScratch& scratch) const {
    const int64_t block = task / columns_, first_row = block * block_rows_, rows = smaller(block_rows_, rows_ - first_row);
    const int64_t first_strip = task % columns_ * task_strips_, strips = smaller(task_strips_, matrix_.strips - first_strip);
    const int64_t panel = first_strip / PANEL_STRIPS, within = first_strip % PANEL_STRIPS;
    const int64_t tiles = divide_up(rows, TILE_ROWS);
    if (IS_QUANTIZED && matrix_.offsets)
      for (int64_t line = 0; line < groups_ * PANEL_STRIPS; ++line) prefetch(address_of(matrix_.offsets + panel * groups_ * PANEL) + line * LINE);
    const bool widens = IS_QUANTIZED && rows > DIRECT_ROWS;

    Pass pass;
    pass.input_stride = WIDENS_INPUTS ? STAGED_STRIDE : op_.x.stride / sizeof(Input);
    pass.group = matrix_.group;
    pass.ahead.pace = divide_up((widens ? PITCH * Format::BITS / 16 : PITCH) / strips, tiles);
    for (int64_t at = 0; at < matrix_.depth; at += chunk_) {
      pass.depth = smaller(chunk_, matrix_.depth - at);
      pass.is_first = at == 0;
      const Input* inputs = chunk_inputs(block, rows, at, scratch);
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
        if (is_last) prefetch_outputs(first_row + row, height, first_strip, strips);
        if (IS_QUANTIZED && !widens)
          run_tiles<Format, IS_QUANTIZED ? DIRECT_ROWS : TILE_ROWS>(pass, height, strips);
        else
          run_tiles<Bf16Weights, TILE_ROWS>(pass, height, strips);
        if (is_last) finish(pass.sums, first_row + row, height, first_strip, strips);
        row += height;
      }
    }
    scratch.staged_block = row_of<Bf16>(op_.x, first_row);
  }

 private:
  static constexpr bool IS_QUANTIZED = Format::BITS < 16;

  const Input* chunk_inputs(int64_t block, int64_t rows, int64_t at, LinearScratch& scratch) const {
    if constexpr (!WIDENS_INPUTS) return row_of<Input>(op_.x, block * block_rows_) + at;
    Input* staged = reinterpret_cast<Input*>(&scratch + 1) + at / chunk_ * rows * STAGED_STRIDE;
    if (scratch.staged_block != row_of<Bf16>(op_.x, block * block_rows_))
      for (int64_t row = 0; row < rows; ++row)
        stage_inputs(staged + row * STAGED_STRIDE, row_of<Bf16>(op_.x, block * block_rows_ + row) + at,
                     smaller(chunk_, matrix_.depth - at));
    return staged;
  }

  void prefetch_outputs(int64_t first_row, int64_t rows, int64_t first_strip, int64_t strips) const {
    const int64_t bytes = FL_STRIP * (op_.out.is_float ? 4 : op_.projection.gated ? 1 : 2);
    for (int64_t row = first_row; row < first_row + rows; ++row)
      for (int64_t at = 0; at < strips * bytes; at += LINE)
        prefetch(address_of(row_of<uint8_t>(op_.out, row)) + first_strip * bytes + at);
  }

  // What the zero points add to a row: each group's offsets, times the sum of the group's inputs.
  void find_shifts(float* shifts, int64_t row, int64_t first, int64_t count) const {
    const Bf16* inputs = row_of<Bf16>(op_.x, row);
    const float* offsets = matrix_.offsets + first / PANEL * groups_ * PANEL + first % PANEL;
    for (int64_t column = 0; column < count; column += LANES) store(shifts + column, Floats{});
    for (int64_t at = 0; at < matrix_.depth; offsets += PANEL) {
      const int64_t end = smaller(matrix_.depth, at + matrix_.group);
      Floats lanes{};
      for (; at + LANES <= end; at += LANES) lanes += widen(load<Halves>(inputs + at));
      float total = sum_of(lanes);
      for (; at < end; ++at) total += widen(inputs[at]);
      for (int64_t column = 0; column < count; column += LANES)
        store(shifts + column, multiply_add(load<Floats>(offsets + column), splat(total), load<Floats>(shifts + column)));
    }
  }

  void finish(const float* sums, int64_t first_row, int64_t rows, int64_t first_strip, int64_t strips) const {
    const int64_t first = first_strip * FL_STRIP, count = strips * FL_STRIP;
    const float* scales = matrix_.scales && groups_ == 1 ? matrix_.scales + first : nullptr;
    const float* bias = op_.projection.bias ? op_.projection.bias + first : nullptr;
    const bool has_zeros = IS_QUANTIZED && matrix_.offsets;
    const FlActivation activation = op_.activation;
    alignas(64) float shifts[PANEL] = {};
    for (int64_t row = first_row; row < first_row + rows; ++row, sums += PANEL) {
      if (has_zeros) find_shifts(shifts, row, first, count);
      const auto value = [&](int64_t column) INLINE_LAMBDA {
        Floats sum = load<Floats>(sums + column) * Format::GAIN;
        if (scales) sum *= load<Floats>(scales + column);
        if (has_zeros) sum += load<Floats>(shifts + column);
        return bias ? sum + load<Floats>(bias + column) : sum;
      };
      if (op_.out.is_float) {
        float* out = row_of<float>(op_.out, row) + first;
        const float* residual = op_.residual.data ? row_of<float>(op_.residual, row) + first : nullptr;
        for (int64_t column = 0; column < count; column += LANES)
          store(out + column, residual ? load<Floats>(residual + column) + value(column) : value(column));
      } else if (op_.projection.gated) {
        Bf16* out = row_of<Bf16>(op_.out, row) + first / 2;
        for (int64_t column = 0; column < count / 2; column += LANES) {
          const int64_t gate = column + column / FL_STRIP * FL_STRIP;
          store_values(out + column, gated(activation, value(gate), value(gate + FL_STRIP)));
        }
      } else {
        Bf16* out = row_of<Bf16>(op_.out, row) + first;
        for (int64_t column = 0; column < count; column += LANES) store_values(out + column, activate(activation, value(column)));
      }
    }
  }

  const FlLinear& op_;
  const FlMatrix& matrix_;
  const int64_t rows_;
  int64_t groups_, blocks_, block_rows_, task_strips_, columns_, chunk_, lead_;
};

// Runs body(task, scratch) for each of `tasks` tasks of one or more products.
template <class Body>
void run_tasks(Pool& pool, int64_t tasks, size_t scratch_bytes, const Body& body) {
  pool.reserve_private(scratch_bytes);
  const auto scratch = [&](int thread) { return reinterpret_cast<LinearScratch*>(pool.private_scratch(thread)); };
  if (WIDENS_INPUTS)
    for (int thread = 0; thread < pool.threads(); ++thread) scratch(thread)->staged_block = nullptr;
  parallel_for(pool, tasks, [&](int64_t task, int thread) { body(task, *scratch(thread)); });
}

template <class Body>
INLINE void with_format(const FlMatrix& matrix, const Body& body) {
  switch (matrix.encoding) {
    case FL_FP8: return body(Fp8{});
    case FL_INT8: return body(Int8{});
    case FL_INT4: return body(Int4{});
    default: return body(Bf16Weights{});
  }
}

void whole_product(Pool& pool, const FlLinear& op, const FlBatch& batch) {
  if (rows_of(op.x, batch) == 0) return;
  with_format(op.projection.matrix, [&](auto format) {
    const Product<decltype(format)> product(op, rows_of(op.x, batch), pool.threads());
    run_tasks(pool, product.tasks(), product.scratch_bytes(), [&](int64_t task, LinearScratch& scratch) { product.run(task, scratch); });
  });
}

// out = in x weightsT, with bias, SiLU gate or residual applied while the sums are still in L1.
// A task is a block of rows against a panel of up to four strips, taken one chunk of the depth at a time.
#pragma once

extern "C" char* getenv(const char*) noexcept;
extern "C" int atoi(const char*) noexcept;
inline int knob(const char* name, int value) { return getenv(name) ? atoi(getenv(name)) : value; }
#define KNOB(name, value) ([] { static const int k = knob(#name, value); return k; }())

constexpr int DIRECT_ROWS = TILE_ROWS < 4 ? TILE_ROWS : 4;  // up to here, quantized weights decode inside the tile
constexpr int MAX_BLOCK_ROWS = 384;
constexpr int MAX_CHUNK = 1024;

struct LinearScratch {
  alignas(64) float sums[MAX_BLOCK_ROWS][PANEL];
  alignas(64) uint8_t widened[PANEL_STRIPS * strip_bytes<Bf16Weights>(MAX_CHUNK)];
  alignas(64) int64_t staged_block;  // whose inputs follow this struct, where they need widening
};

// One tile's pass over one chunk.
struct Pass {
  const Input* inputs;
  int64_t input_stride;
  const uint8_t* weights;
  int64_t weight_stride;
  int64_t depth;
  const float* scales;  // of the chunk's first group, or null if one scale serves the whole depth
  int64_t scale_stride, group;
  bool is_first;
  float* sums;
  Ahead ahead;
};

template <class Format, int ROWS, int STRIPS>
__attribute__((noinline)) void run_pass(const Pass& pass, int64_t first_strip) {
  const uint8_t* strips[STRIPS];
  UNROLL for (int strip = 0; strip < STRIPS; ++strip)
    strips[strip] = pass.weights + (first_strip + strip) * pass.weight_stride;
  float* sums = pass.sums + first_strip * FL_STRIP;
  Ahead ahead = pass.ahead;
  ahead.distance += first_strip * ahead.skew;
  Tile<ROWS, STRIPS> tile;
  if (!pass.scales) {
    pass.is_first ? tile.clear() : tile.read(sums, PANEL);
    tile.template multiply<Format>(pass.inputs, pass.input_stride, strips, pass.depth, ahead);
    tile.write(sums, PANEL);
    return;
  }
  if (pass.is_first) {
    tile.clear();
    tile.write(sums, PANEL);
  }
  const int64_t group = pass.group, depth = pass.depth, scale_stride = pass.scale_stride;
  const float* scales = pass.scales + first_strip * scale_stride;
  for (int64_t at = 0; at < depth; at += group, scales += FL_STRIP) {
    tile.clear();
    tile.template multiply<Format>(pass.inputs + at, pass.input_stride, strips, smaller(group, depth - at), ahead);
    tile.each([&](Floats& sum, int row, int column) INLINE_LAMBDA {
      const Floats scale = load<Floats>(scales + column / FL_STRIP * scale_stride + column % FL_STRIP);
      store(sums + row * PANEL + column, multiply_add(sum, scale, load<Floats>(sums + row * PANEL + column)));
    });
    if (at + group >= depth) break;
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) strips[strip] += strip_bytes<Format>(group);
    ahead.distance -= strip_bytes<Format>(group);
  }
}

template <class Format, int MAX_ROWS>
void run_tiles(const Pass& pass, int64_t rows, int64_t strips) {
  for_each_tile<MAX_ROWS>(rows, strips, [&](auto height, auto width, int64_t first) INLINE_LAMBDA {
    run_pass<Format, decltype(height)::value, decltype(width)::value>(pass, first);
  });
}

// Decodes one strip's chunk to BF16, for many rows to share.
template <class Format>
void widen_strip(uint8_t* to, const uint8_t* from, int64_t depth) {
  constexpr int STEPS = Format::DEPTH / STEP_DEPTH;
  for (int64_t at = 0; at < depth; at += Format::DEPTH)
    UNROLL for (int part = 0; part < PARTS; ++part) {
      Operand steps[STEPS];
      Format::decode(from + strip_bytes<Format>(at) + part * strip_bytes<Format>(Format::DEPTH) / PARTS, steps);
      UNROLL for (int pair = 0; pair < Format::DEPTH; pair += 2)
        store_bf16_pairs(to + strip_bytes<Bf16Weights>(at + pair) + part * LANES * 4, steps + pair / STEP_DEPTH);
    }
}

template <class Format>
class Product {
 public:
  Product(const FlLinear& op, int64_t rows, int threads) : op_(op), matrix_(op.matrix), rows_(rows) {
    groups_ = divide_up(matrix_.depth, matrix_.group);
    // A block's inputs should stay in L2 beside the weights.
    const int64_t fit = KNOB(BLOCK_KB, 400) * 1024 / (matrix_.depth * static_cast<int64_t>(sizeof(Input)));
    blocks_ = divide_up(rows, larger(48, smaller(fit, MAX_BLOCK_ROWS)) / TILE_ROWS * TILE_ROWS);
    block_rows_ = round_up(divide_up(rows, blocks_), TILE_ROWS);
    blocks_ = divide_up(rows, block_rows_);
    panel_strips_ = choose_panel_strips(threads);
    panels_ = divide_up(matrix_.strips, panel_strips_);
    const int64_t wanted = rows <= TILE_ROWS ? KNOB(CHUNK1, 128) : rows <= 48 ? KNOB(CHUNK2, 256) : KNOB(CHUNK3, 1024);
    const int64_t unit = groups_ > 1 ? matrix_.group : 8;
    chunk_ = round_up(divide_up(matrix_.depth, divide_up(matrix_.depth, wanted)), unit);
    if (chunk_ > MAX_CHUNK) chunk_ -= unit;
  }

  int64_t tasks() const { return blocks_ * panels_; }

  size_t scratch_bytes() const { return sizeof(LinearScratch) + (WIDENS_INPUTS ? block_rows_ * staged_stride() * 4 : 0); }

  void run(int64_t task, LinearScratch& scratch) const {
    const int64_t block = task / panels_, first_row = block * block_rows_, rows = smaller(block_rows_, rows_ - first_row);
    const int64_t first_strip = task % panels_ * panel_strips_, strips = smaller(panel_strips_, matrix_.strips - first_strip);
    const int64_t stride = strip_bytes<Format>(matrix_.depth), tiles = divide_up(rows, TILE_ROWS);
    const uint8_t* panel = matrix_.codes + first_strip * stride;
    const int64_t next_panel = ((task + 1) % panels_ * panel_strips_ - first_strip) * stride;
    const bool widens = IS_QUANTIZED && rows > DIRECT_ROWS;

    Pass pass;
    const Input* inputs = block_inputs(block, rows, scratch, pass.input_stride);
    pass.weight_stride = stride;
    pass.group = matrix_.group;
    pass.scale_stride = groups_ * FL_STRIP;
    for (int64_t at = 0; at < matrix_.depth; at += chunk_) {
      pass.depth = smaller(chunk_, matrix_.depth - at);
      pass.is_first = at == 0;
      const bool is_last = at + pass.depth == matrix_.depth;
      pass.scales = groups_ > 1 ? matrix_.scales + (first_strip * groups_ + at / matrix_.group) * FL_STRIP : nullptr;
      pass.weights = panel + strip_bytes<Format>(at);
      int64_t next_chunk = is_last ? next_panel - strip_bytes<Format>(at) : strip_bytes<Format>(chunk_);
      if (matrix_.scales && is_last) prefetch_scales(first_strip + strips);
      if constexpr (IS_QUANTIZED)
        if (widens) next_chunk += widen_chunk(pass, strips, scratch);
      const int64_t lines = (widens ? strip_bytes<Bf16Weights>(pass.depth) : strip_bytes<Format>(pass.depth)) / 64;
      pass.ahead.pace = divide_up(widens ? 64 * Format::BITS / 16 : 64, tiles);

      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t height = divide_up(rows - row, tiles - tile);
        pass.inputs = inputs + row * pass.input_stride + at;
        pass.sums = scratch.sums[chunk_ >= matrix_.depth ? 0 : row];
        pass.ahead.distance = next_chunk + smaller(tile * pass.ahead.pace, widens ? 64 * Format::BITS / 16 : 64) * lines;
        if (is_last) prefetch_outputs(first_row + row, height, first_strip, strips);
        if (IS_QUANTIZED && !widens)
          run_tiles<Format, IS_QUANTIZED ? DIRECT_ROWS : TILE_ROWS>(pass, height, strips);
        else
          run_tiles<Bf16Weights, TILE_ROWS>(pass, height, strips);
        if (is_last) finish(pass.sums, first_row + row, height, first_strip, strips);
        row += height;
      }
    }
  }

 private:
  static constexpr bool IS_QUANTIZED = Format::BITS < 16;
  static constexpr bool WIDENS_INPUTS = sizeof(Input) != sizeof(Bf16);

  // Narrower panels where four strips would leave threads unevenly loaded.
  int64_t choose_panel_strips(int threads) const {
    const auto span = [&](int64_t width) { return divide_up(blocks_ * divide_up(matrix_.strips, width), threads) * width; };
    int64_t best = PANEL_STRIPS;
    for (int64_t width = PANEL_STRIPS - 1; width >= 1; --width)
      if (!(op_.gated && width % 2) && span(width) * 20 < span(best) * 19) best = width;
    return best;
  }

  int64_t staged_stride() const { return round_up(matrix_.depth, 32) + 16; }

  const Input* block_inputs(int64_t block, int64_t rows, LinearScratch& scratch, int64_t& stride) const {
    if constexpr (!WIDENS_INPUTS) {
      stride = op_.in.stride / sizeof(Input);
      return row_of<Input>(op_.in, block * block_rows_);
    }
    Input* staged = reinterpret_cast<Input*>(&scratch + 1);
    stride = staged_stride();
    if (scratch.staged_block != block)
      for (int64_t row = 0; row < rows; ++row)
        stage_inputs(staged + row * stride, row_of<Bf16>(op_.in, block * block_rows_ + row), matrix_.depth);
    scratch.staged_block = block;
    return staged;
  }

  // Points the pass at a BF16 copy of its chunk, and returns the distance from that copy back to the original.
  int64_t widen_chunk(Pass& pass, int64_t strips, LinearScratch& scratch) const {
    const int64_t stride = strip_bytes<Format>(matrix_.depth);
    const uint8_t* original = pass.weights;
    pass.weights = scratch.widened;
    pass.weight_stride = strip_bytes<Bf16Weights>(pass.depth);
    pass.ahead.skew = stride - pass.weight_stride;
    for (int64_t strip = 0; strip < strips; ++strip)
      widen_strip<Format>(scratch.widened + strip * pass.weight_stride, original + strip * stride, pass.depth);
    return static_cast<int64_t>(reinterpret_cast<uintptr_t>(original) - reinterpret_cast<uintptr_t>(scratch.widened));
  }

  void prefetch_scales(int64_t first_strip) const {
    for (int64_t line = 0; line < panel_strips_ * groups_; ++line)
      prefetch(matrix_.scales, (first_strip * groups_ + line) * 64);
  }

  void prefetch_outputs(int64_t first_row, int64_t rows, int64_t first_strip, int64_t strips) const {
    const int64_t bytes = op_.gated ? FL_STRIP : FL_STRIP * 4;
    for (int64_t row = first_row; row < first_row + rows; ++row)
      for (int64_t at = 0; at < strips * bytes; at += 64) prefetch(row_of<uint8_t>(op_.out, row), first_strip * bytes + at);
  }

  void finish(const float* sums, int64_t first_row, int64_t rows, int64_t first_strip, int64_t strips) const {
    const int64_t first = first_strip * FL_STRIP;
    const float* scales = matrix_.scales && groups_ == 1 ? matrix_.scales + first : nullptr;
    const float* bias = op_.bias ? op_.bias + first : nullptr;
    for (int64_t row = 0; row < rows; ++row, sums += PANEL) {
      const auto value = [&](int64_t column) INLINE_LAMBDA {
        Floats sum = load<Floats>(sums + column) * Format::GAIN;
        if (scales) sum *= load<Floats>(scales + column);
        return bias ? sum + load<Floats>(bias + column) : sum;
      };
      if (op_.gated) {
        Bf16* out = row_of<Bf16>(op_.out, first_row + row) + first / 2;
        for (int64_t column = 0; column < strips * FL_STRIP / 2; column += LANES) {
          const int64_t gate = column + column / FL_STRIP * FL_STRIP;
          store_values(out + column, silu(value(gate)) * value(gate + FL_STRIP));
        }
      } else {
        float* out = row_of<float>(op_.out, first_row + row) + first;
        for (int64_t column = 0; column < strips * FL_STRIP; column += LANES)
          store(out + column, op_.accumulate ? load<Floats>(out + column) + value(column) : value(column));
      }
    }
  }

  const FlLinear& op_;
  const FlMatrix& matrix_;
  const int64_t rows_;
  int64_t groups_, blocks_, block_rows_, panel_strips_, panels_, chunk_;
};

template <class Format>
void run_product(Pool& pool, const FlLinear& op, int64_t rows) {
  const Product<Format> product(op, rows, pool.threads());
  pool.reserve_private(product.scratch_bytes());
  const auto scratch = [&](int thread) { return reinterpret_cast<LinearScratch*>(pool.private_scratch(thread)); };
  if (sizeof(Input) != sizeof(Bf16))
    for (int thread = 0; thread < pool.threads(); ++thread) scratch(thread)->staged_block = -1;
  parallel_for(pool, product.tasks(), [&](int64_t task, int thread) { product.run(task, *scratch(thread)); });
}

void linear(Pool& pool, const FlLinear& op, const FlBatch& batch) {
  const int64_t rows = rows_of(op.in, batch);
  if (rows == 0) return;
  if (op.matrix.format == FL_FP8) return run_product<Fp8>(pool, op, rows);
  run_product<Bf16Weights>(pool, op, rows);
}

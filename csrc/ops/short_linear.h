// A product with BF16 weights on x86 CPUs that have no BF16 instructions, where 16-bit integers multiply twice as fast
// as floats. Each chunk of an output's weights, like each chunk of a row's inputs, is scaled to SHORT_LENGTH.
#pragma once

// Replaces packed BF16 weights with integers, in place, and fills in their scales.
void shorten(Pool& pool, const FlMatrix& matrix) {
  const int64_t chunks = divide_up(matrix.depth, CHUNK);
  parallel_for(pool, divide_up(matrix.strips, PANEL_STRIPS) * chunks, [&](int64_t task, int) {
    const int64_t at = task % chunks * CHUNK, pairs = smaller(CHUNK, matrix.depth - at) / 2;
    for (int column = 0; column < PANEL; column += LANES) {
      uint8_t* weights = matrix.codes + panel_bytes<Bf16Weights>(task / chunks * matrix.depth + at) + 4 * column;
      store(matrix.scales + task * PANEL + column, round_to_shorts(weights, weights, pairs, PITCH, [](auto values, const auto&) { return values; }));
    }
  });
}

class ShortProduct {
 public:
  static constexpr bool KEEPS_INPUTS = false;

  struct Scratch {
    alignas(64) float totals[MAX_BLOCK_ROWS][PANEL];
    void forget_inputs() {}
  };

  ShortProduct(const FlLinear& op, int64_t rows, int threads, const StagedInputs& inputs)
      : op_(op), inputs_(inputs), tasks_(op.projection, rows, threads, TILE_ROWS, 2) {}

  int64_t tasks() const { return tasks_.count(); }
  size_t scratch_bytes() const { return sizeof(Scratch); }

  void run(int64_t task, Scratch& scratch) const {
    const FlMatrix& matrix = op_.projection.matrix;
    const Patch own = tasks_.patch(task);
    const int64_t panel = own.first_strip / PANEL_STRIPS, within = own.first_strip % PANEL_STRIPS, tiles = divide_up(own.rows, TILE_ROWS);
    const bool is_one_pass = tiles == 1 && strips_at_once(own.rows) == PANEL_STRIPS;
    Pass pass;
    pass.ahead.pace = divide_up(PITCH / own.strips, tiles);
    pass.scales = matrix.scales + panel * divide_up(matrix.depth, CHUNK) * PANEL + within * FL_STRIP;
    for (int64_t at = 0; at < matrix.depth; at += CHUNK, pass.scales += PANEL) {
      pass.depth = smaller(CHUNK, matrix.depth - at), pass.is_first = at == 0;
      pass.weights = matrix.codes + panel_bytes<Bf16Weights>(panel * matrix.depth + at) + within * LINE;
      pass.ahead.address = address_of(pass.weights) + (is_one_pass ? STREAM_LEAD : panel_bytes<Bf16Weights>(pass.depth));
      for (int line = 0; line < PANEL_STRIPS; ++line) prefetch(address_of(pass.scales) + PITCH + line * LINE);
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const Patch patch{own.first_row + row, divide_up(own.rows - row, tiles - tile), own.first_strip, own.strips};
        const bool is_last = at + pass.depth == matrix.depth;
        pass.inputs = inputs_.codes(patch.first_row, at), pass.facts = inputs_.facts(patch.first_row, at), pass.totals = scratch.totals[row];
        if (is_last) prefetch_outputs(op_, patch);
        for_each_tile<TILE_ROWS>(patch.rows, patch.strips, [&](auto height, auto width, int64_t first) INLINE_LAMBDA {
          multiply<decltype(height)::value, decltype(width)::value>(pass, first);
        });
        if (is_last) write_outputs(op_, patch, pass.totals);
        row += patch.rows;
      }
    }
  }

 private:
  // One tile's pass over one chunk.
  struct Pass {
    const uint8_t *inputs, *weights;
    const RunFacts* facts;
    const float* scales;
    float* totals;
    int64_t depth;
    bool is_first;
    Ahead ahead;
  };

  template <int ROWS, int STRIPS>
  static __attribute__((noinline)) void multiply(Pass& pass, int64_t first_strip) {
    constexpr int VECTORS = STRIPS * PARTS;
    Ints sums[ROWS][VECTORS] = {};
    Ahead ahead = pass.ahead;
    const uint8_t *inputs = pass.inputs, *const end = inputs + 2 * pass.depth, *weights = pass.weights + first_strip * LINE;
    do {
      UNROLL for (int step = 0; step < 2; ++step) {
        ahead.advance<STRIPS>();
        const auto input = [&](int row) INLINE_LAMBDA { return four_inputs(inputs + row * 2 * CHUNK + 4 * step); };
        const auto weight = [&](int vector) INLINE_LAMBDA { return load<Words>(weights + step * PITCH + vector * sizeof(Words)); };
        // The shorter side waits in registers while the longer one passes through.
        constexpr bool HOLDS_ROWS = ROWS < VECTORS;
        Words held[HOLDS_ROWS ? ROWS : VECTORS];
        UNROLL for (int at = 0; at < (HOLDS_ROWS ? ROWS : VECTORS); ++at) held[at] = HOLDS_ROWS ? input(at) : weight(at);
        UNROLL for (int outer = 0; outer < (HOLDS_ROWS ? VECTORS : ROWS); ++outer) {
          const Words passing = HOLDS_ROWS ? weight(outer) : input(outer);
          UNROLL for (int at = 0; at < (HOLDS_ROWS ? ROWS : VECTORS); ++at) {
            Ints& sum = sums[HOLDS_ROWS ? at : outer][HOLDS_ROWS ? outer : at];
            sum = add_short_products(sum, held[at], passing);
          }
        }
      }
      inputs += 8, weights += 2 * PITCH;
      conceal(inputs);
    } while (inputs < end);
    pass.ahead = ahead;
    float* totals = pass.totals + first_strip * FL_STRIP;
    const float* scales = pass.scales + first_strip * FL_STRIP;
    const RunFacts* facts = pass.facts;
    const bool is_first = pass.is_first;
    UNROLL for (int row = 0; row < ROWS; ++row)
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
        float* total = totals + row * PANEL + vector * LANES;
        const Floats sum = __builtin_convertvector(sums[row][vector], Floats) * facts[row * MOST_RUNS].scale;
        store(total, multiply_add(sum, load<Floats>(scales + vector * LANES), is_first ? Floats{} : load<Floats>(total)));
      }
  }

  const FlLinear& op_;
  const StagedInputs inputs_;
  const Tasks tasks_;
};

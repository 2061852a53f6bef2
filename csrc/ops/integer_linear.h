// A product with block-quantized weights. Each run of inputs is summed exactly, as integers, and then scaled and added
// in float32. The runs' order is fixed, so a lone row, which decodes its weights in registers, gets the bits that it
// would get in a tile of many, which share a chunk decoded into L1.
#pragma once

// One tile's pass over one chunk.
struct BytePass {
  const uint8_t* inputs;
  const RunFacts* facts;
  const DecodedChunk* weights;
  int64_t depth, run;
  float* totals;
  Ahead ahead;
};

template <Range RANGE, int PLANES>
struct RunSums {
  static constexpr bool STARTS_BIASED = PLANES == 1 && RANGE != Range::NIBBLES;

  static INLINE Ints start(const RunFacts& facts) { return STARTS_BIASED ? Ints{} + facts.start : Ints{}; }

  static INLINE Floats added(Floats total, Ints first, Ints last, const RunFacts& facts, Floats scales) {
    Ints sums = whole_sums<RANGE>(last);
    if (PLANES == 2) sums += (Ints)((Words)whole_sums<RANGE>(first) << 7);
    if (!STARTS_BIASED) sums += facts.start;
    return multiply_add(__builtin_convertvector(sums, Floats) * facts.scale, scales, total);
  }
};

INLINE Words four_inputs(const uint8_t* inputs) { return Words{} + load<uint32_t>(inputs); }

// Adds one run's products. The rows of inputs are CHUNK bytes apart.
template <Range RANGE, int ROWS, int VECTORS>
INLINE void sum_run(Ints (&sums)[ROWS][VECTORS], const uint8_t* inputs, const uint8_t* weights, int64_t run, Ahead& ahead) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  constexpr int PAIRED = ROWS / 2 * 2;  // each instruction takes two rows, two outputs and eight inputs
  Ints squares[ROWS][VECTORS] = {};
#else
  constexpr int PAIRED = 0;
#endif
  const uint8_t* const end = inputs + run;
  do {
    ahead.advance<VECTORS / PARTS>();
#ifdef __ARM_FEATURE_MATMUL_INT8
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      const int32x4x2_t outputs = vzipq_s32(load<Ints>(weights + 16 * vector), load<Ints>(weights + PITCH + 16 * vector));
      UNROLL for (int row = 0; row < PAIRED; ++row) {
        const int8_t* pair = reinterpret_cast<const int8_t*>(inputs) + row / 2 * 2 * CHUNK;
        squares[row][vector] = vmmlaq_s32(squares[row][vector], vcombine_s8(vld1_s8(pair), vld1_s8(pair + CHUNK)), (int8x16_t)outputs.val[row % 2]);
      }
    }
#endif
    UNROLL for (int step = 0; step < 2; ++step) {
      Words held[VECTORS];
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) held[vector] = load<Words>(weights + step * PITCH + vector * sizeof(Words));
      UNROLL for (int row = PAIRED; row < ROWS; ++row) {
        const Words passing = four_inputs(inputs + row * CHUNK + 4 * step);
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) sums[row][vector] = add_products<RANGE>(sums[row][vector], held[vector], passing);
      }
    }
    inputs += 8, weights += 2 * PITCH;
    conceal(inputs);
  } while (inputs < end);
#ifdef __ARM_FEATURE_MATMUL_INT8
  UNROLL for (int row = 0; row < PAIRED; row += 2)
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      sums[row][vector] += vcombine_s32(vget_low_s32(squares[row][vector]), vget_low_s32(squares[row + 1][vector]));
      sums[row + 1][vector] += vcombine_s32(vget_high_s32(squares[row][vector]), vget_high_s32(squares[row + 1][vector]));
    }
#endif
}

template <Range RANGE, int PLANES, int ROWS>
__attribute__((noinline)) void multiply_tile(BytePass& pass) {
  using Sums = RunSums<RANGE, PLANES>;
  constexpr int VECTORS = BYTE_TILE_VECTORS;
  const int64_t depth = pass.depth, run = pass.run;
  Ahead ahead = pass.ahead;
  for (int column = 0; column < PANEL; column += VECTORS * LANES) {
    const RunFacts* facts = pass.facts;
    const float* scales = pass.weights->scales[0] + column;
    float* totals = pass.totals + column;
    for (int64_t at = 0; at < depth; at += run, ++facts, scales += PANEL) {
      Ints sums[ROWS * PLANES][VECTORS];
      UNROLL for (int row = 0; row < ROWS * PLANES; ++row)
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) sums[row][vector] = Sums::start(facts[row / PLANES * MOST_RUNS]);
      sum_run<RANGE>(sums, pass.inputs + at, pass.weights->codes + at * PANEL + column * 4, run, ahead);
      asm volatile("" : "+r"(totals) : : "memory");  // the totals stay in memory: the tile needs every register
      Floats factors[VECTORS];
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) factors[vector] = load<Floats>(scales + vector * LANES);
      UNROLL for (int row = 0; row < ROWS; ++row) {
        const RunFacts own = facts[row * MOST_RUNS];
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
          float* total = totals + row * PANEL + vector * LANES;
          store(total, Sums::added(load<Floats>(total), sums[row * PLANES][vector], sums[row * PLANES + PLANES - 1][vector], own, factors[vector]));
        }
      }
    }
  }
  pass.ahead = ahead;
}

template <class Codes, int PLANES, int RUN>
__attribute__((noinline)) void multiply_row(const BytePass& pass, const uint8_t* codes, Words table) {
  using Sums = RunSums<Codes::RANGE, PLANES>;
  const RunFacts* facts = pass.facts;
  const float* scales = pass.weights->scales[0];
  float* const totals = pass.totals;
  for (const uint8_t *inputs = pass.inputs, *end = inputs + pass.depth; inputs < end; inputs += 32) {
    for (int column = 0; column < PANEL; column += LANES) {
      UNROLL for (int row = 0; row < Codes::BITS; ++row)
        if (column % FL_STRIP == 0) prefetch(address_of(codes) + STREAM_LEAD + (column / FL_STRIP * Codes::BITS + row) * LINE);
      Floats total = load<Floats>(totals + column);
      UNROLL for (int run = 0; run < 32 / RUN; ++run) {
        Ints sums[2] = {Sums::start(facts[run]), Ints{}};
        UNROLL for (int step = run * RUN / 4; step < (run + 1) * RUN / 4; ++step) {
          const Words weights = Codes::step(codes + 4 * column, step, table);
          UNROLL for (int plane = 0; plane < PLANES; ++plane)
            sums[plane] = add_products<Codes::RANGE>(sums[plane], weights, four_inputs(inputs + plane * CHUNK + 4 * step));
        }
        total = Sums::added(total, sums[0], sums[PLANES - 1], facts[run], load<Floats>(scales + run * PANEL + column));
      }
      store(totals + column, total);
    }
    codes += Codes::BITS * PITCH, facts += 32 / RUN, scales += 32 / RUN * PANEL;
  }
}

// Starts a chunk: the totals so far, or zeros, plus what the mins add.
void start_chunk(const BytePass& pass, int64_t rows, bool is_first, int64_t runs_with_mins) {
  constexpr int VECTORS = LANES == 4 ? 8 : PANEL / LANES;
  for (int64_t row = 0; (is_first || runs_with_mins) && row < rows; ++row)
    for (int column = 0; column < PANEL; column += VECTORS * LANES) {
      float* totals = pass.totals + row * PANEL + column;
      Floats sums[VECTORS];
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) sums[vector] = is_first ? Floats{} : load<Floats>(totals + vector * LANES);
      for (int64_t run = 0; run < runs_with_mins; ++run)
        UNROLL for (int vector = 0; vector < VECTORS; ++vector)
          sums[vector] = multiply_add(load<Floats>(pass.weights->mins[run] + column + vector * LANES), splat(pass.facts[row * MOST_RUNS + run].sum), sums[vector]);
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) store(totals + vector * LANES, sums[vector]);
    }
}

// A task is a block of rows against one panel.
template <int PLANES>
class IntegerProduct {
 public:
  static constexpr bool KEEPS_INPUTS = false;

  struct Scratch {
    DecodedChunk weights;
    alignas(64) float totals[MAX_BLOCK_ROWS][PANEL];
    void forget_inputs() {}
  };

  IntegerProduct(const FlLinear& op, int64_t rows, int threads, const QuantizedInputs& inputs)
      : op_(op), matrix_(op.projection.matrix), blocks_(*matrix_.blocks), inputs_(inputs), rows_(rows) {
    panels_ = divide_up(matrix_.strips, PANEL_STRIPS);
    const int64_t fit = smaller(MAX_BLOCK_ROWS, larger(LEAST_BLOCK_ROWS, BLOCK_INPUT_BYTES / (matrix_.depth * (PLANES + 1))));
    const int64_t blocks = larger(divide_up(rows, fit / HEIGHT * HEIGHT), smaller(divide_up(threads, panels_), rows / (2 * HEIGHT)));
    block_rows_ = round_up(divide_up(rows, blocks), HEIGHT);
  }

  int64_t tasks() const { return divide_up(rows_, block_rows_) * panels_; }
  size_t scratch_bytes() const { return sizeof(Scratch); }

  void run(int64_t task, Scratch& scratch) const {
    const int64_t panel = task % panels_, first_row = task / panels_ * block_rows_, rows = smaller(block_rows_, rows_ - first_row);
    const int64_t tiles = divide_up(rows, HEIGHT), chunk_bytes = CHUNK / 32 * blocks_.bits * PITCH;
    const bool is_lone = rows == 1 && blocks_.run > LEAST_RUN;
    const Range range = range_of(blocks_);
    FactorReader scales(blocks_.scales, panel), mins(blocks_.mins, panel);
    BytePass pass;
    pass.weights = &scratch.weights, pass.run = blocks_.run;
    pass.ahead.pace = divide_up(chunk_bytes, CHUNK / 2 * (tiles + 1));
    for (int64_t at = 0; at < matrix_.depth; at += CHUNK) {
      const uint8_t* codes = codes_at(matrix_, panel, at);
      pass.depth = smaller(CHUNK, matrix_.depth - at);
      pass.ahead.address = address_of(codes) + pass.depth * chunk_bytes / CHUNK;
      const int64_t runs_with_mins = blocks_.mins.inner.data ? pass.depth / pass.run : 0;
      scales.read(at, pass.depth, pass.run, scratch.weights.scales);
      mins.read(at, pass.depth, pass.run, scratch.weights.mins);
      if (!is_lone) decode_codes(blocks_, codes, pass.depth, scratch.weights.codes, pass.ahead);
      const int64_t least = rows / tiles, taller = rows % tiles;
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const Patch patch{first_row + row, least + (tile < taller), panel * PANEL_STRIPS, smaller(PANEL_STRIPS, matrix_.strips - panel * PANEL_STRIPS)};
        const bool is_last = at + pass.depth == matrix_.depth;
        pass.inputs = inputs_.codes(patch.first_row, at), pass.facts = inputs_.facts(patch.first_row, at);
        pass.totals = scratch.totals[row];
        if (is_last) prefetch_outputs(op_, patch);
        start_chunk(pass, patch.rows, at == 0, runs_with_mins);
        is_lone ? run_row(pass, codes) : run_tile(pass, patch.rows, range);
        if (is_last) write_outputs(op_, patch, pass.totals);
        row += patch.rows;
      }
    }
  }

 private:
  static constexpr int HEIGHT = BYTE_TILE_ROWS / PLANES;
  static constexpr int LEAST_BLOCK_ROWS = 96;  // that share the decoding of a chunk

  INLINE void run_row(const BytePass& pass, const uint8_t* codes) const {
    with_planes(blocks_, [&](auto planes) INLINE_LAMBDA {
      (pass.run == 32 ? multiply_row<decltype(planes), PLANES, 32> : multiply_row<decltype(planes), PLANES, 16>)(pass, codes, table_of(blocks_));
    });
  }

  static INLINE void run_tile(BytePass& pass, int64_t rows, Range range) {
    with_constant<HEIGHT>(rows, [&](auto height) INLINE_LAMBDA {
      with_constant<3>(static_cast<int>(range) + 1, [&](auto number) INLINE_LAMBDA {
        multiply_tile<range_for(static_cast<Range>(decltype(number)::value - 1)), PLANES, decltype(height)::value>(pass);
      });
    });
  }

  const FlLinear& op_;
  const FlMatrix& matrix_;
  const FlBlocks& blocks_;
  const QuantizedInputs inputs_;
  const int64_t rows_;
  int64_t panels_, block_rows_;
};

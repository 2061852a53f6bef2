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
  int64_t runs_with_mins;
  bool is_first;
  float* totals;
  Ahead ahead;
};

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

// With 32 registers, a tile of half the height can keep its totals in them too, which saves a store for every run.
constexpr bool HOLDS_TOTALS = LANES == 16;

template <Range RANGE, int PLANES, int ROWS, int RUN>
__attribute__((noinline)) void multiply_held_tile(BytePass& pass) {
  using Sums = RunSums<RANGE, PLANES>;
  constexpr int VECTORS = PANEL / LANES;
  Floats totals[ROWS][VECTORS];
  UNROLL for (int row = 0; row < ROWS; ++row)
    UNROLL for (int vector = 0; vector < VECTORS; ++vector)
      totals[row][vector] = pass.is_first ? Floats{} : load<Floats>(pass.totals + row * PANEL + vector * LANES);
  const uint8_t *inputs = pass.inputs, *const end = inputs + pass.depth, *weights = pass.weights->codes;
  const RunFacts* facts = pass.facts;
  const float* scales = pass.weights->scales[0];
  Ahead ahead = pass.ahead;
  do {
    Ints sums[ROWS * PLANES][VECTORS];
    UNROLL for (int row = 0; row < ROWS * PLANES; ++row) {
      prefetch(address_of(inputs) + (ROWS * PLANES + row) * CHUNK);  // the next tile's
      if (row < ROWS) prefetch(address_of(facts) + (ROWS + row) * MOST_RUNS * sizeof(RunFacts));
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) sums[row][vector] = Sums::start(facts[row / PLANES * MOST_RUNS]);
    }
    UNROLL for (int step = 0; step < RUN / 4; ++step) {
      ahead.advance<1>();
      Words held[VECTORS];
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) held[vector] = load<Words>(weights + step * PITCH + vector * sizeof(Words));
      UNROLL for (int row = 0; row < ROWS * PLANES; ++row) {
        const Words passing = four_inputs(inputs + row * CHUNK + 4 * step);
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) sums[row][vector] = add_products<RANGE>(sums[row][vector], held[vector], passing);
      }
      conceal(inputs);
    }
    UNROLL for (int row = 0; row < ROWS; ++row)
      UNROLL for (int vector = 0; vector < VECTORS; ++vector)
        totals[row][vector] = Sums::added(totals[row][vector], sums[row * PLANES][vector], sums[row * PLANES + PLANES - 1][vector],
                                          facts[row * MOST_RUNS], load<Floats>(scales + vector * LANES));
    inputs += RUN, weights += RUN * PANEL, scales += PANEL, ++facts;
  } while (inputs < end);
  pass.ahead = ahead;
  if (pass.runs_with_mins) {
    Floats from_mins[ROWS][VECTORS] = {};
    for (int64_t run = 0; run < pass.runs_with_mins; ++run)
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
        const Floats mins = load<Floats>(pass.weights->mins[run] + vector * LANES);
        UNROLL for (int row = 0; row < ROWS; ++row)
          from_mins[row][vector] = multiply_add(mins, splat(pass.facts[row * MOST_RUNS + run].sum), from_mins[row][vector]);
      }
    UNROLL for (int row = 0; row < ROWS; ++row)
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) totals[row][vector] += from_mins[row][vector];
  }
  UNROLL for (int row = 0; row < ROWS; ++row)
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) store(pass.totals + row * PANEL + vector * LANES, totals[row][vector]);
}

#ifdef HAS_TILES
// The same for a full AMX tile of rows. The sums are exact, so the bits are the vectors'.
template <int PLANES>
__attribute__((noinline)) void multiply_tall_tile(BytePass& pass) {
  alignas(64) int32_t sums[TILE_SIDE][PANEL];
  for (int64_t at = 0, run = 0; at < pass.depth; at += pass.run, ++run) {
    const uint8_t* weights = pass.weights->codes + at * PANEL;
    for (int64_t step = 0; step < pass.run; step += 8) pass.ahead.advance<PANEL_STRIPS>();
    clear_tile<0>(), clear_tile<1>(), clear_tile<2>(), clear_tile<3>();
    load_tile<4>(pass.inputs + at, CHUNK), load_tile<6>(weights, PITCH), load_tile<7>(weights + LINE, PITCH);
    add_byte_tiles<0, 4, 6>(), add_byte_tiles<1, 4, 7>();
    load_tile<6>(weights + 2 * LINE, PITCH), load_tile<7>(weights + 3 * LINE, PITCH);
    add_byte_tiles<2, 4, 6>(), add_byte_tiles<3, 4, 7>();
    store_tile<0>(sums[0], PITCH), store_tile<1>(sums[0] + 16, PITCH), store_tile<2>(sums[0] + 32, PITCH), store_tile<3>(sums[0] + 48, PITCH);
    using Sums = RunSums<Range::SMALL, PLANES>;
    for (int row = 0; row < TILE_SIDE / PLANES; ++row) {
      const RunFacts facts = pass.facts[row * MOST_RUNS + run];
      UNROLL for (int column = 0; column < PANEL; column += LANES) {
        float* total = pass.totals + row * PANEL + column;
        const Ints first = load<Ints>(sums[row * PLANES] + column), last = load<Ints>(sums[row * PLANES + PLANES - 1] + column) + Sums::start(facts);
        store(total, Sums::added(load<Floats>(total), first, last, facts, load<Floats>(pass.weights->scales[run] + column)));
      }
    }
  }
}
#endif

INLINE void start_chunk(const BytePass& pass, int64_t rows) {
  if (pass.is_first) __builtin_memset(pass.totals, 0, rows * PANEL * sizeof(float));
}

// Adds what the mins contribute.
void end_chunk(const BytePass& pass, int64_t rows) {
  const int64_t runs_with_mins = pass.runs_with_mins;
  constexpr int VECTORS = LANES == 4 ? 8 : PANEL / LANES;
  for (int64_t row = 0; runs_with_mins && row < rows; ++row)
    for (int column = 0; column < PANEL; column += VECTORS * LANES) {
      float* totals = pass.totals + row * PANEL + column;
      Floats sums[VECTORS] = {};
      for (int64_t run = 0; run < runs_with_mins; ++run)
        UNROLL for (int vector = 0; vector < VECTORS; ++vector)
          sums[vector] = multiply_add(load<Floats>(pass.weights->mins[run] + column + vector * LANES), splat(pass.facts[row * MOST_RUNS + run].sum), sums[vector]);
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) store(totals + vector * LANES, load<Floats>(totals + vector * LANES) + sums[vector]);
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

  IntegerProduct(const FlLinear& op, int64_t rows, int threads, const StagedInputs& inputs)
      : op_(op),
        matrix_(op.projection.matrix),
        blocks_(*matrix_.blocks),
        inputs_(inputs),
        tasks_(op.projection, rows, threads, TALL ? TALL : HEIGHT, PLANES + 1, rows == 1 ? 1 : PANEL_STRIPS) {}

  int64_t tasks() const { return tasks_.count(); }
  size_t scratch_bytes() const { return sizeof(Scratch); }

  void run(int64_t task, Scratch& scratch) const {
    const auto [first_row, rows, first_strip, strips] = tasks_.patch(task);
    if (rows == 1 && blocks_.run > LEAST_RUN && (ROWS_TAKE_TABLES || !blocks_.table))
      return run_row({first_row, rows, first_strip, strips}, scratch.totals[0]);
    const int64_t panel = first_strip / PANEL_STRIPS, tall_tiles = TALL ? rows / larger(TALL, 1) : 0, rest = rows - tall_tiles * TALL;
    const int64_t low_tiles = divide_up(rest, HEIGHT), tiles = tall_tiles + low_tiles, chunk_bytes = CHUNK / 32 * blocks_.bits * PITCH;
    const int64_t least = rest / larger(low_tiles, 1), taller = rest - least * low_tiles;
    const Range range = range_of(blocks_);
    FactorReader scales(blocks_.scales, panel), mins(blocks_.mins, panel);
    BytePass pass;
    pass.weights = &scratch.weights, pass.run = blocks_.run;
#ifdef HAS_TILES
    if (tall_tiles) shape_tiles_for(pass.run);
#endif
    const bool is_held = HOLDS_TOTALS && pass.run > LEAST_RUN && !tall_tiles;  // such a tile prefetches half as often
    pass.ahead.pace = divide_up(chunk_bytes, CHUNK / 2 + CHUNK / (is_held ? 4 : 2) * tiles);
    for (int64_t at = 0; at < matrix_.depth; at += CHUNK) {
      const uint8_t* codes = codes_at(matrix_, panel, at);
      pass.depth = smaller(CHUNK, matrix_.depth - at);
      pass.ahead.address = address_of(codes) + pass.depth * chunk_bytes / CHUNK;
      pass.is_first = at == 0, pass.runs_with_mins = blocks_.mins.inner.data ? pass.depth / pass.run : 0;
      scales.read(at, pass.depth, pass.run, scratch.weights.scales[0]);
      mins.read(at, pass.depth, pass.run, scratch.weights.mins[0]);
      decode_codes(blocks_, codes, pass.depth, scratch.weights.codes, pass.ahead);
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const Patch patch{first_row + row, tile < tall_tiles ? TALL : least + (tile - tall_tiles < taller), first_strip, strips};
        const bool is_last = at + pass.depth == matrix_.depth;
        pass.inputs = inputs_.codes(patch.first_row, at), pass.facts = inputs_.facts(patch.first_row, at);
        pass.totals = scratch.totals[row];
        if (is_last && tile == 0) prefetch_outputs(op_, patch);
        if (is_last) prefetch_outputs(op_, {patch.first_row + patch.rows, smaller(patch.rows, rows - row - patch.rows), first_strip, strips});
        run_tile(pass, patch.rows, range);
        if (is_last) write_outputs(op_, patch, pass.totals + first_strip % PANEL_STRIPS * FL_STRIP);
        row += patch.rows;
      }
    }
  }

 private:
  static constexpr int HEIGHT = BYTE_TILE_ROWS / (PLANES + HOLDS_TOTALS);
#ifdef HAS_TILES
  static constexpr int TALL = TILE_SIDE / PLANES;
#else
  static constexpr int TALL = 0;
#endif

  void run_row(const Patch& patch, float* totals) const {
    prefetch_outputs(op_, patch);
    with_planes(blocks_, [&](auto planes) INLINE_LAMBDA {
      using Codes = std::conditional_t<ROWS_TAKE_TABLES || !planes.HAS_TABLE, decltype(planes), Planes<4, 0>>;  // or it is never run
      const auto whole = blocks_.run == 32 ? multiply_row<Codes, PLANES, 32, PANEL_STRIPS> : multiply_row<Codes, PLANES, 16, PANEL_STRIPS>;
      const auto part = blocks_.run == 32 ? multiply_row<Codes, PLANES, 32, 1> : multiply_row<Codes, PLANES, 16, 1>;
      if (patch.strips == PANEL_STRIPS) return whole(matrix_, patch.first_strip, inputs_, patch.first_row, totals);
      for (int64_t strip = 0; strip < patch.strips; ++strip) part(matrix_, patch.first_strip + strip, inputs_, patch.first_row, totals + strip * FL_STRIP);
    });
    write_outputs(op_, patch, totals);
  }

  static INLINE void run_tile(BytePass& pass, int64_t rows, Range range) {
#ifdef HAS_TILES
    if (rows == TALL) return start_chunk(pass, rows), multiply_tall_tile<PLANES>(pass), end_chunk(pass, rows);
#endif
    with_constant<HEIGHT>(rows, [&](auto height) INLINE_LAMBDA {
      with_constant<3>(static_cast<int>(range) + 1, [&](auto number) INLINE_LAMBDA {
        constexpr Range RANGE = range_for(static_cast<Range>(decltype(number)::value - 1));
        constexpr int ROWS = decltype(height)::value;
        if constexpr (HOLDS_TOTALS) {
          if (pass.run == 32) return multiply_held_tile<RANGE, PLANES, ROWS, 32>(pass);
          if (pass.run == 16) return multiply_held_tile<RANGE, PLANES, ROWS, 16>(pass);
        }
        start_chunk(pass, ROWS);
        multiply_tile<RANGE, PLANES, ROWS>(pass);
        end_chunk(pass, ROWS);
      });
    });
  }

  const FlLinear& op_;
  const FlMatrix& matrix_;
  const FlBlocks& blocks_;
  const StagedInputs inputs_;
  const Tasks tasks_;
};

// A product with block-quantized weights. Each run of inputs is summed exactly, as integers, and then scaled and added
// in float32. The runs' order is fixed, so a lone row, which decodes its weights in registers, gets the bits that it
// would get in a tile of many, which share a chunk decoded into L1.
#pragma once

// One tile's pass over one chunk.
struct BytePass {
  const uint8_t* inputs;
  const RunFacts* facts;
  DecodedChunk* weights;
  int64_t at, depth, run;
  int64_t runs_with_mins;
  bool is_first;
  int64_t first_column, end_column;  // only a lone row takes part of a panel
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
  for (int64_t run = 0; run < pass.runs_with_mins; ++run)
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      const Floats mins = load<Floats>(pass.weights->mins[run] + vector * LANES);
      UNROLL for (int row = 0; row < ROWS; ++row)
        totals[row][vector] = multiply_add(mins, splat(pass.facts[row * MOST_RUNS + run].sum), totals[row][vector]);
    }
  UNROLL for (int row = 0; row < ROWS; ++row)
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) store(pass.totals + row * PANEL + vector * LANES, totals[row][vector]);
}

// Takes VECTORS vectors of outputs at a time. Where that is the whole panel, its lines are read in their order in memory.
// Memory idles during any long stretch without loads, so narrow codes have their factors read in between.
template <class Codes, int PLANES, int RUN, int VECTORS>
__attribute__((noinline)) void multiply_row(const BytePass& pass, const uint8_t* codes, Words table, Factors& factors) {
  using Sums = RunSums<Codes::RANGE, PLANES>;
  constexpr int RUNS = 32 / RUN, AT_ONCE = LANES == 16 ? RUNS : 1;  // two runs' sums need 32 registers
  constexpr int STRIPS = VECTORS / PARTS;
  const RunFacts* facts = pass.facts;
  const float* scales = pass.weights->scales[0];
  float* const totals = pass.totals;
  const int64_t first_column = pass.first_column, end_column = pass.end_column, lead = weights_lead(Codes::BITS);
  if (Codes::BITS == 8) factors.read(pass.at, pass.depth, RUN, *pass.weights);
  for (int64_t done = 0; done < pass.depth; done += 32) {
    const uint8_t* inputs = pass.inputs + done;
    if (Codes::BITS < 8) factors.read(pass.at + done, 32, RUN, *pass.weights);
    for (int64_t column = first_column; column < end_column; column += VECTORS * LANES) {
      const uint8_t* own = codes + 4 * column;
      UNROLL for (int first = 0; first < RUNS; first += AT_ONCE) {
        Ints sums[AT_ONCE][VECTORS][PLANES] = {};
        UNROLL for (int run = 0; run < AT_ONCE; ++run)
          UNROLL for (int vector = 0; vector < VECTORS; ++vector) sums[run][vector][0] = Sums::start(facts[first + run]);
        UNROLL for (int turn = first * RUN / 4; turn < (first + AT_ONCE) * RUN / 4; ++turn) {
          const int step = AT_ONCE == RUNS ? Codes::step_in_turn(turn) : turn;
          Words passing[PLANES];
          UNROLL for (int plane = 0; plane < PLANES; ++plane) passing[plane] = four_inputs(inputs + plane * CHUNK + 4 * step);
          UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
            const int share = turn * STRIPS + vector / PARTS, line = share * Codes::BITS / 8;  // prefetches keep an even pace
            if (vector % PARTS == 0 && line < (share + 1) * Codes::BITS / 8) prefetch(address_of(own) + lead + line / STRIPS * PITCH + line % STRIPS * LINE);
            const Words weights = Codes::step(own + vector * sizeof(Words), step, table);
            Ints (&sum)[PLANES] = sums[step * 4 / RUN - first][vector];
            UNROLL for (int plane = 0; plane < PLANES; ++plane) sum[plane] = add_products<Codes::RANGE>(sum[plane], weights, passing[plane]);
          }
          conceal(own);  // or the compiler keeps lines for a later step, in registers that it does not have
        }
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
          const int64_t at = column + vector * LANES;
          Floats total = load<Floats>(totals + at);
          UNROLL for (int run = 0; run < AT_ONCE; ++run)
            total = Sums::added(total, sums[run][vector][0], sums[run][vector][PLANES - 1], facts[first + run], load<Floats>(scales + (first + run) * PANEL + at));
          store(totals + at, total);
        }
      }
    }
    codes += Codes::BITS * PITCH, facts += RUNS, scales += RUNS * PANEL;
  }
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
      Floats sums[VECTORS];
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) sums[vector] = load<Floats>(totals + vector * LANES);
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
    const int64_t panel = first_strip / PANEL_STRIPS, tall_tiles = TALL ? rows / larger(TALL, 1) : 0, rest = rows - tall_tiles * TALL;
    const int64_t low_tiles = divide_up(rest, HEIGHT), tiles = tall_tiles + low_tiles, chunk_bytes = CHUNK / 32 * blocks_.bits * PITCH;
    const int64_t least = rest / larger(low_tiles, 1), taller = rest - least * low_tiles;
    const bool is_lone = rows == 1 && blocks_.run > LEAST_RUN;
    const Range range = range_of(blocks_);
    Factors factors(blocks_, panel);
    BytePass pass;
    pass.weights = &scratch.weights, pass.run = blocks_.run;
    pass.first_column = first_strip % PANEL_STRIPS * FL_STRIP, pass.end_column = pass.first_column + strips * FL_STRIP;
#ifdef HAS_TILES
    if (tall_tiles) shape_tiles_for(pass.run);
#endif
    const bool is_held = HOLDS_TOTALS && pass.run > LEAST_RUN && !tall_tiles;  // such a tile prefetches half as often
    pass.ahead.pace = divide_up(chunk_bytes, CHUNK / 2 + CHUNK / (is_held ? 4 : 2) * tiles);
    for (int64_t at = 0; at < matrix_.depth; at += CHUNK) {
      const uint8_t* codes = codes_at(matrix_, panel, at);
      pass.at = at, pass.depth = smaller(CHUNK, matrix_.depth - at);
      pass.ahead.address = address_of(codes) + pass.depth * chunk_bytes / CHUNK;
      pass.is_first = at == 0, pass.runs_with_mins = blocks_.mins.inner.data ? pass.depth / pass.run : 0;
      if (!is_lone) {
        factors.read(at, pass.depth, pass.run, scratch.weights);
        decode_codes(blocks_, codes, pass.depth, scratch.weights.codes, pass.ahead);
      }
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const Patch patch{first_row + row, tile < tall_tiles ? TALL : least + (tile - tall_tiles < taller), first_strip, strips};
        const bool is_last = at + pass.depth == matrix_.depth;
        pass.inputs = inputs_.codes(patch.first_row, at), pass.facts = inputs_.facts(patch.first_row, at);
        pass.totals = scratch.totals[row];
        if (is_last && tile == 0) prefetch_outputs(op_, patch);
        if (is_last) prefetch_outputs(op_, {patch.first_row + patch.rows, smaller(patch.rows, rows - row - patch.rows), first_strip, strips});
        is_lone ? run_row(pass, codes, factors) : run_tile(pass, patch.rows, range);
        if (is_last) write_outputs(op_, patch, pass.totals + pass.first_column);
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

  INLINE void run_row(const BytePass& pass, const uint8_t* codes, Factors& factors) const {
    start_chunk(pass, 1);
    constexpr int WIDEST = LANES == FL_STRIP ? PANEL_STRIPS : 8 / PLANES;
    with_planes(blocks_, [&](auto planes) INLINE_LAMBDA {
      using Codes = decltype(planes);
      const auto whole = pass.run == 32 ? multiply_row<Codes, PLANES, 32, WIDEST> : multiply_row<Codes, PLANES, 16, WIDEST>;
      const auto part = pass.run == 32 ? multiply_row<Codes, PLANES, 32, PARTS> : multiply_row<Codes, PLANES, 16, PARTS>;
      (pass.end_column - pass.first_column == PANEL ? whole : part)(pass, codes, table_of(blocks_), factors);
    });
    end_chunk(pass, 1);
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

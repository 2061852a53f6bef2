// One row's product with block-quantized weights, which it decodes in registers. This is a decode step's inner loop.
#pragma once

// Plain x86-64 looks codes up a byte at a time. Unrolled here, that would take most of a minute to compile.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool ROWS_TAKE_TABLES = false;
#else
constexpr bool ROWS_TAKE_TABLES = true;
#endif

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

// Lines are read in their order in memory, and factors are read between them, in registers. Any pause, call or store
// in this loop leaves the memory idle.
template <class Codes, int PLANES, int RUN, int STRIPS>
__attribute__((noinline)) void multiply_row(const FlMatrix& matrix, int64_t first_strip, const StagedInputs& staged, int64_t row, float* out) {
  using Sums = RunSums<Codes::RANGE, PLANES>;
  constexpr int VECTORS = STRIPS * PARTS, RUNS = 32 / RUN;
  // How many vectors' and runs' sums the registers hold at once.
  constexpr int WIDTH = VECTORS < 8 / PLANES ? VECTORS : 8 / PLANES, AT_ONCE = LANES == 16 ? RUNS : 1;
  const int64_t panel = first_strip / PANEL_STRIPS, column = STRIPS == PANEL_STRIPS ? 0 : first_strip % PANEL_STRIPS * FL_STRIP;
  const int64_t depth = matrix.depth, lead = weights_lead(Codes::BITS);
  const FlBlocks& blocks = *matrix.blocks;
  const bool has_mins = blocks.mins.inner.data;
  const Words table = table_of(blocks);
  const uint8_t* codes = codes_at(matrix, panel, 0) + 4 * column;
  FactorReader scale_reader(blocks.scales, panel), min_reader(blocks.mins, panel);
  const auto read = [&](FactorReader& reader, int64_t at, Floats (&to)[VECTORS]) INLINE_LAMBDA {
    if constexpr (STRIPS == PANEL_STRIPS && LANES >= 8 && PLANES == 1)
      reader.read_run(at, RUN, to);
    else
      reader.read_some(at, RUN, column, to);
  };
  Floats totals[VECTORS] = {};
  for (int64_t at = 0; at < depth;) {
    const uint8_t* inputs = staged.codes(row, at);
    const RunFacts* facts = staged.facts(row, at);
    Floats from_mins[VECTORS] = {};
    for (const int64_t end = smaller(at + CHUNK, depth); at < end; at += 32, inputs += 32, facts += RUNS, codes += Codes::BITS * PITCH) {
      Floats scales[RUNS][VECTORS];
      UNROLL for (int run = 0; run < RUNS; ++run) {
        read(scale_reader, at + run * RUN, scales[run]);
        if (!has_mins) continue;
        Floats mins[VECTORS];
        read(min_reader, at + run * RUN, mins);
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) from_mins[vector] = multiply_add(mins[vector], splat(facts[run].sum), from_mins[vector]);
      }
#pragma GCC unroll 1
      for (int left = 0; left < VECTORS; left += WIDTH) {
        const uint8_t* own = codes + left * sizeof(Words);
        UNROLL for (int first = 0; first < RUNS; first += AT_ONCE) {
          Ints sums[AT_ONCE][WIDTH][PLANES] = {};
          UNROLL for (int run = 0; run < AT_ONCE; ++run)
            UNROLL for (int vector = 0; vector < WIDTH; ++vector) sums[run][vector][0] = Sums::start(facts[first + run]);
          UNROLL for (int turn = first * RUN / 4; turn < (first + AT_ONCE) * RUN / 4; ++turn) {
            const int step = AT_ONCE == RUNS ? Codes::step_in_turn(turn) : turn;
            Words passing[PLANES];
            UNROLL for (int plane = 0; plane < PLANES; ++plane) passing[plane] = four_inputs(inputs + plane * CHUNK + 4 * step);
            UNROLL for (int vector = 0; vector < WIDTH; ++vector) {
              constexpr int LINES = WIDTH / PARTS;  // of a row of words; they are prefetched at an even pace
              const int share = turn * LINES + vector / PARTS, line = share * Codes::BITS / 8;
              if (vector % PARTS == 0 && line < (share + 1) * Codes::BITS / 8) prefetch(address_of(own) + lead + line / LINES * PITCH + line % LINES * LINE);
              const Words weights = Codes::step(own + vector * sizeof(Words), step, table);
              Ints (&sum)[PLANES] = sums[step * 4 / RUN - first][vector];
              UNROLL for (int plane = 0; plane < PLANES; ++plane) sum[plane] = add_products<Codes::RANGE>(sum[plane], weights, passing[plane]);
            }
            conceal(own);  // or the compiler keeps lines for a later step, in registers that it does not have
          }
          UNROLL for (int run = 0; run < AT_ONCE; ++run)
            UNROLL for (int vector = 0; vector < WIDTH; ++vector) {
              const Ints (&sum)[PLANES] = sums[run][vector];
              totals[left + vector] = Sums::added(totals[left + vector], sum[0], sum[PLANES - 1], facts[first + run], scales[first + run][left + vector]);
            }
        }
      }
    }
    if (has_mins) UNROLL for (int vector = 0; vector < VECTORS; ++vector) totals[vector] += from_mins[vector];
  }
  UNROLL for (int vector = 0; vector < VECTORS; ++vector) store(out + vector * LANES, totals[vector]);
}

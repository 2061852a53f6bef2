// Lays out rows of inputs for the products that do not read them as they are.
// For integer weights they are rounded to bytes. Each run of a row has a scale of its own, so no row depends on another.
// In one plane that is int8. Two planes hold 14 bits, which is all of a BF16 input unless it is under a 32nd of its
// run's largest.
#pragma once

struct RunFacts {
  int32_t start;  // cancels the bias of the weights
  float scale;
  float sum;  // what a min is multiplied by
};

constexpr int MOST_RUNS = CHUNK / LEAST_RUN;

// Two vectors of this Euclidean length, plus what rounding adds, have a product that fits 32 bits.
constexpr float SHORT_LENGTH = 46300;

// Rounds `count` vectors of BF16 pairs to pairs of int16, and returns their scales. `join` combines the lanes that share one.
template <class Join>
INLINE Floats round_to_shorts(const uint8_t* from, uint8_t* to, int64_t count, int64_t stride, const Join& join) {
  const auto value = [&](int64_t at, int half) INLINE_LAMBDA {
    const Words both = load<Words>(from + at * stride);
    return (Floats)(half ? both & 0xffff0000 : both << 16);
  };
  const auto most = [](Ints a, Ints b) INLINE_LAMBDA { return a > b ? a : b; };
  Ints peak = (Ints)splat(0x1p-100f);  // as integers, NaN and infinity are the largest, so they reach the scale
  for (int64_t at = 0; at < count; ++at) peak = most(peak, most((Ints)magnitude(value(at, 0)), (Ints)magnitude(value(at, 1))));
  const Floats largest = (Floats)join(peak, most), shrink = 1 / largest;
  Floats squares[2] = {};
  for (int64_t at = 0; at < count; ++at)
    UNROLL for (int half = 0; half < 2; ++half) squares[half] = multiply_add(value(at, half) * shrink, value(at, half) * shrink, squares[half]);
  Floats length = (Floats)join((Ints)(squares[0] + squares[1]), [](Ints a, Ints b) INLINE_LAMBDA { return (Ints)((Floats)a + (Floats)b); });
  UNROLL for (int lane = 0; lane < LANES; ++lane) length[lane] = __builtin_sqrtf(length[lane]);
  const Floats scale = largest * maximum(length * (1 / SHORT_LENGTH), splat(1.0f / 32700)), inverse = 1 / scale;
  for (int64_t at = 0; at < count; ++at) {
    const Words low = (Words)multiply_add(value(at, 0), inverse, splat(0x1.8p23f)), high = (Words)multiply_add(value(at, 1), inverse, splat(0x1.8p23f));
    store(to + at * stride, (low & 0xffff) | high << 16);
  }
  return scale;
}

INLINE bool has_shorts(const FlMatrix& matrix) { return matrix.encoding == FL_FLOAT && matrix.scales; }

// An output layer with a screen stays on vectors, so that its logits have the same bits screened or whole.
INLINE bool takes_tiles([[maybe_unused]] const FlProjection& projection) {
#ifdef HAS_TILES
  return projection.matrix.encoding == FL_FLOAT && !projection.screen.codes;
#endif
  return false;
}

// Chunk after chunk, each with all the rows: codes as [rows][planes][CHUNK], and facts as [rows][MOST_RUNS].
class StagedInputs {
 public:
  static int64_t bytes(const FlProjection& projection, int64_t rows) {
    const bool is_staged = projection.matrix.blocks || has_shorts(projection.matrix) || takes_tiles(projection);
    return is_staged ? divide_up(projection.matrix.depth, CHUNK) * rows * row_bytes(projection.planes) + OVERREAD : 0;
  }

  StagedInputs(const FlBuffer& x, const FlProjection& projection, int64_t rows, uint8_t* memory)
      : x_(x), memory_(memory), rows_(rows), planes_(projection.planes) {
    if (bytes(projection, rows) == 0) return;
    const FlBlocks* blocks = projection.matrix.blocks;
    chunks_ = divide_up(projection.matrix.depth, CHUNK);
    round_ = !blocks ? (takes_tiles(projection) ? copy_chunk : shorten_chunk) : round_for(*blocks, planes_);
    if (blocks) bias_ = bias_of(*blocks), sign_ = blocks->adds_mins ? 1 : -1;
  }

  int64_t rows() const { return rows_; }
  int64_t chunks() const { return chunks_; }  // of a row, and none if the product reads the inputs as they are

  void fill(int64_t row, int64_t chunk) const {
    const int64_t at = chunk * CHUNK;
    const Bf16* values = row_of<Bf16>(x_, row) + at;
    Bf16 padded[CHUNK];
    if (x_.width - at < CHUNK) {
      __builtin_memset(padded, 0, sizeof padded);
      values = static_cast<Bf16*>(__builtin_memcpy(padded, values, (x_.width - at) * sizeof(Bf16)));
    }
    round_(values, bias_, sign_, codes(row, at), facts(row, at));
  }

  StagedInputs from_row(int64_t first) const {
    StagedInputs later = *this;
    later.first_ = first;
    return later;
  }

  uint8_t* codes(int64_t row, int64_t at) const { return chunk(at) + (first_ + row) * planes_ * CHUNK; }
  RunFacts* facts(int64_t row, int64_t at) const { return reinterpret_cast<RunFacts*>(chunk(at) + rows_ * planes_ * CHUNK) + (first_ + row) * MOST_RUNS; }

 private:
  using Round = void (*)(const Bf16*, int32_t, float, uint8_t*, RunFacts*);

  static constexpr int64_t OVERREAD = 16 * 2 * CHUNK;  // an AMX tile reads 16 rows, however few there are

  static int64_t row_bytes(int64_t planes) { return planes * CHUNK + MOST_RUNS * sizeof(RunFacts); }
  uint8_t* chunk(int64_t at) const { return memory_ + at / CHUNK * rows_ * row_bytes(planes_); }

  template <int PLANES, bool IN_PAIRS = false>
  static Round round_in_runs(int64_t run) {
    return run == 32 ? round_chunk<PLANES, 32, IN_PAIRS> : run == 16 ? round_chunk<PLANES, 16, IN_PAIRS> : round_chunk<PLANES, 8, IN_PAIRS>;
  }

  static Round round_for(const FlBlocks& blocks, int64_t planes) {
    if (planes == 2) return round_in_runs<2>(blocks.run);
#ifdef PAIRS_SATURATE
    if (blocks.bits == 8 || (blocks.table && (load<uint64_t>(blocks.table) | load<uint64_t>(blocks.table + 8)) & 0x8080808080808080))
      return round_in_runs<1, true>(blocks.run);
#endif
    return round_in_runs<1>(blocks.run);
  }

  // Gives every lane the result for its group of WIDTH lanes.
  template <int WIDTH, class Combine>
  static INLINE Ints across(Ints values, const Combine& combine) {
    if constexpr (WIDTH == 1) {
      return values;
    } else {
      Ints partner;
      UNROLL for (int lane = 0; lane < LANES; ++lane) partner[lane] = values[lane ^ WIDTH / 2];
      return across<WIDTH / 2>(combine(values, partner), combine);
    }
  }

  static void copy_chunk(const Bf16* values, int32_t, float, uint8_t* codes, RunFacts*) { __builtin_memcpy(codes, values, CHUNK * sizeof(Bf16)); }

  static void shorten_chunk(const Bf16* values, int32_t, float, uint8_t* codes, RunFacts* facts) {
    const auto join = [](Ints lanes, const auto& combine) INLINE_LAMBDA { return across<LANES>(lanes, combine); };
    facts->scale = round_to_shorts(reinterpret_cast<const uint8_t*>(values), codes, CHUNK / 2 / LANES, sizeof(Words), join)[0];
  }

  // A lane takes a pair of inputs, so that a run of 32 is one vector of 512 bits.
  // IN_PAIRS makes each pair's sum fit a byte too, so that times any two codes it fits 16 bits.
  template <int PLANES, int RUN, bool IN_PAIRS>
  static void round_chunk(const Bf16* values, int32_t bias, float sign, uint8_t* codes, RunFacts* facts) {
    constexpr int VECTORS = RUN > 2 * LANES ? RUN / (2 * LANES) : 1, WIDTH = RUN / 2 / VECTORS;
    const auto most = [](Ints a, Ints b) INLINE_LAMBDA { return a > b ? a : b; };
    for (int first = 0; first < CHUNK; first += VECTORS * 2 * LANES) {
      Words pairs[VECTORS][2];
      Ints peak{}, sum{};
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
        const Words both = load<Words>(values + first + vector * 2 * LANES);
        pairs[vector][0] = both << 16, pairs[vector][1] = both & 0xffff0000;
        peak = most(peak, most((Ints)(pairs[vector][0] & 0x7fffffff), (Ints)(pairs[vector][1] & 0x7fffffff)));
        if (IN_PAIRS) peak = most(peak, (Ints)magnitude((Floats)pairs[vector][0] + (Floats)pairs[vector][1]));
      }
      // As integers, NaN and infinity are the largest, so they reach the scale and then every output.
      peak = most(across<WIDTH>(peak, most), (Ints)splat(0x1p-100f));
      const Floats scale = PLANES == 1 ? (Floats)peak * (1.0f / 127) : (Floats)(peak & 0x7f800000) * 0x1p-12f, inverse = 1 / scale;
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
        Words planes[2] = {};
        UNROLL for (int half = 0; half < 2; ++half) {
          const Ints whole = (Ints)((Words)((Floats)pairs[vector][half] * inverse + 0x1.8p23f) << 16) >> 16;
          const Ints high = PLANES == 1 ? whole : (whole + 64) >> 7;  // both bytes are within 64 of zero
          planes[0] |= ((Words)high & 255) << 8 * half, planes[1] |= ((Words)(whole - high * 128) & 255) << 8 * half;
          sum += whole;
        }
        UNROLL for (int plane = 0; plane < PLANES; ++plane)
          store(codes + plane * CHUNK + first + vector * 2 * LANES, __builtin_convertvector(planes[plane], Halves));
      }
      sum = across<WIDTH>(sum, [](Ints a, Ints b) INLINE_LAMBDA { return a + b; });
      UNROLL for (int lane = 0; lane < LANES; lane += WIDTH)
        *facts++ = {-bias * sum[lane], scale[lane], sign * scale[lane] * static_cast<float>(sum[lane])};
    }
  }

  const FlBuffer& x_;
  uint8_t* memory_;
  int64_t rows_, planes_, chunks_ = 0, first_ = 0;
  Round round_ = nullptr;
  int32_t bias_ = 0;
  float sign_ = -1;
};

// LoRA adapters. Before a product, each row's inputs are shrunk to its adapter's few ranks. Those are expanded onto the
// product's sums while these are still in L1, ahead of any activation. Neighbouring rows with one adapter share a tile.
#pragma once

constexpr int SHRINK_ROWS = ACCUMULATORS / (2 * PARTS) < 8 ? ACCUMULATORS / (2 * PARTS) : 8;
constexpr int SHRINK_CHUNK = 256;

// Null for a row that has no adapter, or whose adapter leaves this layer alone.
INLINE const FlFactors* factors_of(const FlAdapters& adapters, const FlBuffer& slots, int64_t row) {
  const FlFactors* factors = adapters.each + static_cast<int64_t>(*row_of<float>(slots, row));
  return factors->down ? factors : nullptr;
}

// For a row: its factors, and where its neighbours with the same ones end.
struct AdaptedRun {
  const FlFactors* factors;
  int64_t end;
};

// Shrunk rows lie as [ranks / RANK_UNIT][rows][RANK_UNIT], so that the compiler knows how far apart a tile's are.
struct Shrunk {
  Input* first;
  int64_t stride;  // between two units of one row

  Input* at(int64_t rank) const { return first + rank / FL_RANK_UNIT * stride + rank % FL_RANK_UNIT; }

  void put(int64_t row, int64_t rank, Floats values) const {
    constexpr int WIDTH = LANES < FL_RANK_UNIT ? LANES : FL_RANK_UNIT;
    Input rounded[LANES];
    store_values(rounded, values);
    UNROLL for (int lane = 0; lane < LANES; lane += WIDTH) __builtin_memcpy(at(rank + lane) + row * FL_RANK_UNIT, rounded + lane, WIDTH * sizeof(Input));
  }
};

INLINE Shrunk shrunk_from(const FlAdapters& adapters, int64_t row) {
  return {reinterpret_cast<Input*>(adapters.shrunk) + row * FL_RANK_UNIT, adapters.stride};
}

// Calls use(row, vector, input(row), weight(vector)). The shorter side waits in registers while the longer passes through.
template <int ROWS, int VECTORS, class Inputs, class Weights, class Use>
INLINE void each_pair(const Inputs& input, const Weights& weight, const Use& use) {
  constexpr bool HOLDS_ROWS = ROWS < VECTORS;
  Operand held[HOLDS_ROWS ? ROWS : VECTORS];
  UNROLL for (int at = 0; at < (HOLDS_ROWS ? ROWS : VECTORS); ++at) held[at] = HOLDS_ROWS ? input(at) : weight(at);
  UNROLL for (int outer = 0; outer < (HOLDS_ROWS ? VECTORS : ROWS); ++outer) {
    const Operand passing = HOLDS_ROWS ? weight(outer) : input(outer);
    UNROLL for (int at = 0; at < (HOLDS_ROWS ? ROWS : VECTORS); ++at)
      HOLDS_ROWS ? use(at, outer, held[at], passing) : use(outer, at, passing, held[at]);
  }
}

using LanePairs = uint64_t __attribute__((vector_size(LANES * 4)));

INLINE Floats add_neighbours(Floats low, Floats high) {
  Floats even{}, odd{};
  UNROLL for (int lane = 0; lane < LANES; ++lane) {
    const Floats& half = lane < LANES / 2 ? low : high;
    even[lane] = half[2 * lane % LANES], odd[lane] = half[2 * lane % LANES + 1];
  }
  return even + odd;
}

// A strip is narrow, so each rank takes two lanes, which share the inputs between them: that halves the broadcasts.
template <int ROWS>
__attribute__((noinline)) void shrink_tile(const FlLinear& op, const FlFactors& factors, int64_t first_row, int64_t strip) {
  constexpr int STEPS = 2 / STEP_DEPTH;  // in a pair of inputs
  const int64_t depth = round_up(op.x.width, 8), stride = op.x.stride;
  const uint8_t* weights = factors.down + strip * strip_bytes<Bf16Weights>(depth);
  alignas(64) Input staged[ROWS][STEPS][SHRINK_CHUNK / STEPS];
  Floats sums[ROWS][2 * PARTS] = {};
  for (int64_t first = 0; first < depth; first += SHRINK_CHUNK) {
    const int64_t count = smaller(SHRINK_CHUNK, depth - first);
    const uint8_t* pairs = row_of<uint8_t>(op.x, first_row) + first * sizeof(Bf16);
    for (int64_t at = 0; at < count; at += 2 * LANES, pairs += sizeof(Words))
      UNROLL for (int row = 0; row < ROWS; ++row) {
        prefetch(address_of(pairs) + (ROWS + row) * stride);  // the next tile's
        UNROLL for (int step = 0; step < STEPS; ++step) store(staged[row][step] + at / STEPS, bf16_operand(pairs + row * stride, step));
      }
    for (int64_t at = 0; at < count / STEPS; at += 2 * STEP_DEPTH, weights += 2 * LINE) {
      const Input* inputs = &staged[0][0][0] + at;
      conceal(inputs);
      prefetch(address_of(weights) + STREAM_LEAD), prefetch(address_of(weights) + STREAM_LEAD + LINE);
      UNROLL for (int step = 0; step < STEPS; ++step) {
        const Input* own = inputs + step * SHRINK_CHUNK / STEPS;
        each_pair<ROWS, 2 * PARTS>([&](int row) INLINE_LAMBDA { return (Operand)(LanePairs{} + load<uint64_t>(own + row * SHRINK_CHUNK)); },
                                   [&](int vector) INLINE_LAMBDA { return bf16_operand(weights + vector * sizeof(Words), step); },
                                   [&](int row, int vector, Operand a, Operand b) INLINE_LAMBDA { sums[row][vector] = dot(sums[row][vector], a, b); });
        conceal(weights);
      }
    }
  }
  const Shrunk shrunk = shrunk_from(op.adapters, first_row);
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int64_t rank = strip * FL_STRIP + part * LANES;
    const Floats scales = load<Floats>(factors.scales + rank);
    UNROLL for (int row = 0; row < ROWS; ++row) shrunk.put(row, rank, add_neighbours(sums[row][2 * part], sums[row][2 * part + 1]) * scales);
  }
}

// The first half of a product's adapters, in pieces that any thread may take.
class Shrinking {
 public:
  Shrinking(const FlLinear& op, int64_t rows) : op_(op), rows_(rows) {
    for (int64_t row = 0; op.adapters.each && row < rows; ++row)
      if (const FlFactors* factors = factors_of(op.adapters, op.slots, row)) strips_ = larger(strips_, factors->strips);
  }

  // None if no row has an adapter.
  int64_t bytes() const { return strips_ ? rows_ * (strips_ * (FL_STRIP * sizeof(Input) + sizeof(Piece)) + sizeof(AdaptedRun)) : 0; }
  int64_t count() const { return count_; }

  // Gives it `bytes` of memory. Returns the op whose outputs take what the pieces leave there.
  const FlLinear& place(uint8_t* memory) {
    AdaptedRun* runs = reinterpret_cast<AdaptedRun*>(memory + rows_ * strips_ * FL_STRIP * sizeof(Input));
    op_.adapters = {op_.adapters.each, memory, runs, rows_ * FL_RANK_UNIT};
    for (int64_t row = rows_ - 1; row >= 0; --row) {
      const FlFactors* factors = factors_of(op_.adapters, op_.slots, row);
      runs[row] = {factors, row + 1 < rows_ && runs[row + 1].factors == factors ? runs[row + 1].end : row + 1};
    }
    pieces_ = reinterpret_cast<Piece*>(runs + rows_);
    for (int64_t row = 0, rows; row < rows_; row += rows) {
      rows = smaller(SHRINK_ROWS, runs[row].end - row);
      for (int64_t strip = 0; runs[row].factors && strip < runs[row].factors->strips; ++strip) pieces_[count_++] = {runs[row].factors, row, rows, strip};
    }
    return op_;
  }

  void run(int64_t number) const {
    const Piece& piece = pieces_[number];
    with_constant<SHRINK_ROWS>(piece.rows, [&](auto height) INLINE_LAMBDA {
      shrink_tile<decltype(height)::value>(op_, *piece.factors, piece.first_row, piece.strip);
    });
  }

 private:
  struct Piece {
    const FlFactors* factors;
    int64_t first_row, rows, strip;
  };

  FlLinear op_;
  const int64_t rows_;
  int64_t count_ = 0, strips_ = 0;
  Piece* pieces_ = nullptr;
};

// Even and odd strips read ranks of their own. For each line that it reads, it prefetches one from `next` on.
template <int ROWS, int STRIPS>
__attribute__((noinline)) void expand_tile(Shrunk even, const Input* odd, const uint8_t* weights, int64_t ranks, uintptr_t next, float* sums) {
  constexpr int VECTORS = STRIPS * PARTS, SIDES = STRIPS < 2 ? 1 : 2;
  const Input* sides[2] = {even.first, odd};
  Ahead ahead{next, LINE};
  Tile<ROWS, STRIPS> tile;
  tile.read(sums, PANEL);
  for (int64_t rank = 2; rank <= ranks; rank += 2, weights += PITCH) {
    ahead.advance<STRIPS>();
    UNROLL for (int step = 0; step < 2 / STEP_DEPTH; ++step) {
      const auto input = [&](int at) INLINE_LAMBDA { return broadcast(sides[at % SIDES] + at / SIDES * FL_RANK_UNIT + step); };
      const auto weight = [&](int vector) INLINE_LAMBDA { return bf16_operand(weights + vector * sizeof(Words), step); };
      each_pair<SIDES * ROWS, VECTORS>(input, weight, [&](int at, int vector, Operand a, Operand b) INLINE_LAMBDA {
        if (vector / PARTS % SIDES == at % SIDES) tile.sums[at / SIDES][vector] = dot(tile.sums[at / SIDES][vector], a, b);
      });
      conceal(weights);
    }
    const int64_t onward = rank % FL_RANK_UNIT ? 2 : even.stride - (FL_RANK_UNIT - 2);
    sides[0] += onward, sides[1] += onward;
  }
  conceal(sums);  // or every sum's address is kept from the start
  tile.write(sums, PANEL);
}

// Adds to the sums of up to TILE_ROWS rows, for some strips of one panel.
INLINE void expand(const FlFactors& factors, Shrunk shrunk, int64_t rows, int64_t first_strip, int64_t strips, float* sums) {
  const int64_t panel = first_strip / PANEL_STRIPS;
  const FlStretch* stretch = factors.stretches;
  while (panel >= stretch->end_panel) ++stretch;
  const int64_t ranks = stretch->ranks;
  if (ranks == 0) return;
  const uint8_t* weights = stretch->up + (panel - stretch->first_panel) * panel_bytes<Bf16Weights>(ranks) + first_strip % PANEL_STRIPS * LINE;
  Input *even = shrunk.first + stretch->even_unit * shrunk.stride, *odd = shrunk.first + stretch->odd_unit * shrunk.stride;
  for_each_tile<TILE_ROWS>(rows, strips, [&](auto height, auto width, int64_t first) INLINE_LAMBDA {
    const uintptr_t next = address_of(weights) + (PANEL_STRIPS + first) * strip_bytes<Bf16Weights>(ranks);  // in the next panel
    expand_tile<decltype(height)::value, decltype(width)::value>({first % 2 ? odd : even, shrunk.stride}, odd, weights + first * LINE, ranks, next,
                                                                 sums + first * FL_STRIP);
  });
}

void add_adapters(const FlLinear& op, const Patch& patch, float* sums) {
  for (int64_t row = patch.first_row, end = row + patch.rows, rows; row < end; row += rows, sums += rows * PANEL) {
    const AdaptedRun& run = static_cast<const AdaptedRun*>(op.adapters.runs)[row];
    rows = smaller(TILE_ROWS, smaller(run.end, end) - row);
    if (run.factors) expand(*run.factors, shrunk_from(op.adapters, row), rows, patch.first_strip, patch.strips, sums);
  }
}

// An embedding is a product with a row that is 1 at the token.
INLINE void add_embedding(const FlFactors& factors, int64_t token, int64_t tokens, int64_t width, float* out) {
  Input shrunk[FL_MAX_RANK];
  for (int64_t rank = 0; rank < factors.strips * FL_STRIP; rank += LANES) {
    const Bf16* strip = reinterpret_cast<const Bf16*>(factors.down + rank / FL_STRIP * strip_bytes<Bf16Weights>(round_up(tokens, 8)));
    Floats values{};
    UNROLL for (int lane = 0; lane < LANES; ++lane) values[lane] = widen(strip[(token / 4 * FL_STRIP + rank % FL_STRIP + lane) * 4 + token % 4]);
    store_values(shrunk + rank, values * load<Floats>(factors.scales + rank));
  }
  for (int64_t strip = 0, strips = divide_up(width, FL_STRIP); strip < strips; strip += PANEL_STRIPS)
    expand(factors, {shrunk, FL_RANK_UNIT}, 1, strip, smaller(PANEL_STRIPS, strips - strip), out + strip * FL_STRIP);
}

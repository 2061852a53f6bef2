// LoRA adapters. Before a product, each row's inputs are shrunk to its adapter's few ranks. Those are expanded onto the
// product's sums while these are still in L1, ahead of any activation. Neighbouring rows with one adapter share a tile.
#pragma once

// Two sums an output, which take the inputs in turn, keep the multipliers busy in a tile of one strip.
constexpr int SHRINK_ROWS = ACCUMULATORS / (2 * PARTS) < 8 ? ACCUMULATORS / (2 * PARTS) : 8;
constexpr int SHRINK_CHUNK = 256, SHRINK_STRIDE = SHRINK_CHUNK + 16;

// Null for a row that has no adapter, or whose adapter leaves this layer alone.
INLINE const FlFactors* factors_of(const FlAdapters& adapters, const FlBuffer& slots, int64_t row) {
  const FlFactors* factors = adapters.each + static_cast<int64_t>(*row_of<float>(slots, row));
  return factors->down ? factors : nullptr;
}

// Calls body(factors, first row, rows) for each run of up to `most` rows that have one adapter.
template <class Body>
INLINE void for_each_adapted(const FlLinear& op, int64_t row, int64_t end, int64_t most, const Body& body) {
  for (int64_t rows; row < end; row += rows) {
    const float slot = *row_of<float>(op.slots, row);
    for (rows = 1; rows < most && row + rows < end && *row_of<float>(op.slots, row + rows) == slot;) ++rows;
    if (const FlFactors* factors = factors_of(op.adapters, op.slots, row)) body(*factors, row, rows);
  }
}

INLINE Input* shrunk_row(const FlAdapters& adapters, int64_t row) {
  return reinterpret_cast<Input*>(adapters.shrunk) + row * adapters.stride;
}

template <int ROWS>
__attribute__((noinline)) void shrink_tile(const FlLinear& op, const FlFactors& factors, int64_t first_row, int64_t strip) {
  const int64_t depth = round_up(op.x.width, 8);
  const uint8_t* weights = factors.down + strip * strip_bytes<Bf16Weights>(depth);
  alignas(64) Input staged[ROWS][SHRINK_STRIDE];
  Floats sums[ROWS][2][PARTS] = {};
  for (int64_t first = 0; first < depth; first += SHRINK_CHUNK) {
    const int64_t count = smaller(SHRINK_CHUNK, depth - first);
    for (int row = 0; row < ROWS; ++row) {
      const Bf16* inputs = row_of<Bf16>(op.x, first_row + row) + first;
      for (int64_t at = 0; at < count; at += LANES) convert_values(staged[row] + at, load<Halves>(inputs + at));
    }
    for (const Input *inputs = staged[0], *const end = inputs + count; inputs < end; inputs += 4, weights += 2 * LINE) {
      conceal(inputs);
      prefetch(address_of(weights) + STREAM_LEAD), prefetch(address_of(weights) + STREAM_LEAD + LINE);
      UNROLL for (int at = 0; at < 4; at += STEP_DEPTH)
        UNROLL for (int part = 0; part < PARTS; ++part) {
          const Operand passing = bf16_operand(weights + at / 2 * LINE + part * LINE / PARTS, at % 2);
          UNROLL for (int row = 0; row < ROWS; ++row) {
            Floats& sum = sums[row][at / STEP_DEPTH % 2][part];
            sum = dot(sum, broadcast(inputs + row * SHRINK_STRIDE + at), passing);
          }
        }
    }
  }
  UNROLL for (int row = 0; row < ROWS; ++row)
    UNROLL for (int part = 0; part < PARTS; ++part) {
      const int64_t column = strip * FL_STRIP + part * LANES;
      store_values(shrunk_row(op.adapters, first_row + row) + column, (sums[row][0][part] + sums[row][1][part]) * load<Floats>(factors.scales + column));
    }
}

// The first half of a product's adapters, in pieces that any thread may take.
class Shrinking {
 public:
  Shrinking(const FlLinear& op, int64_t rows) : op_(op), rows_(rows) {
    if (!op.adapters.each) return;
    for_each_adapted(op, 0, rows, SHRINK_ROWS, [&](const FlFactors& factors, int64_t, int64_t) {
      count_ += factors.strips;
      op_.adapters.stride = larger(op_.adapters.stride, factors.strips * FL_STRIP);
    });
  }

  int64_t count() const { return count_; }
  int64_t bytes() const { return shrunk_bytes() + count_ * sizeof(Piece); }

  // Gives it `bytes` of memory. Returns the op whose outputs take what the pieces leave there.
  const FlLinear& place(uint8_t* memory) {
    op_.adapters.shrunk = memory;
    Piece* piece = pieces_ = reinterpret_cast<Piece*>(memory + shrunk_bytes());
    for_each_adapted(op_, 0, rows_, SHRINK_ROWS, [&](const FlFactors& factors, int64_t row, int64_t rows) {
      for (int64_t strip = 0; strip < factors.strips; ++strip) *piece++ = {&factors, row, rows, strip};
    });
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

  int64_t shrunk_bytes() const { return rows_ * op_.adapters.stride * sizeof(Input); }

  FlLinear op_;
  const int64_t rows_;
  int64_t count_ = 0;
  Piece* pieces_ = nullptr;
};

// Its strips are every `step`-th. For each line that it reads, it prefetches one from `next` on.
template <int ROWS, int STRIPS>
__attribute__((noinline)) void expand_tile(const Input* shrunk, int64_t stride, const uint8_t* weights, int64_t ranks, int64_t step, uintptr_t next, float* sums) {
  Tile<ROWS, STRIPS> tile;
  const auto place = [&](int row, int column) INLINE_LAMBDA { return sums + row * PANEL + column / FL_STRIP * FL_STRIP * step + column % FL_STRIP; };
  const uint8_t* strips[STRIPS];
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) strips[strip] = weights + strip * step * LINE;
  Ahead ahead{next, LINE};
  tile.each([&](Floats& sum, int row, int column) INLINE_LAMBDA { sum = load<Floats>(place(row, column)); });
  tile.template multiply<Bf16Weights, PITCH>(shrunk, stride, strips, ranks, ahead);
  tile.each([&](Floats& sum, int row, int column) INLINE_LAMBDA { store(place(row, column), sum); });
}

// Adds to the sums of up to TILE_ROWS rows, for some strips of one panel.
INLINE void expand(const FlFactors& factors, const Input* shrunk, int64_t stride, int64_t rows, int64_t first_strip, int64_t strips, bool gated, float* sums) {
  const int64_t panel = first_strip / PANEL_STRIPS, step = 1 + gated;
  const FlStretch* stretch = factors.stretches;
  while (panel >= stretch->end_panel) ++stretch;
  if (stretch->ranks == 0) return;
  const uint8_t* weights = stretch->up + (panel - stretch->first_panel) * panel_bytes<Bf16Weights>(stretch->ranks) + first_strip % PANEL_STRIPS * LINE;
  uintptr_t next = address_of(weights) + panel_bytes<Bf16Weights>(stretch->ranks);  // the next panel
  for (int64_t half = 0; half < step; ++half)
    for_each_tile<TILE_ROWS>(rows, strips >> gated, [&](auto height, auto width, int64_t first) INLINE_LAMBDA {
      const int64_t strip = first * step + half;
      expand_tile<decltype(height)::value, decltype(width)::value>(shrunk + (half ? stretch->first_odd_rank : stretch->first_rank), stride,
                                                                   weights + strip * LINE, stretch->ranks, step, next, sums + strip * FL_STRIP);
      next += width.value * strip_bytes<Bf16Weights>(stretch->ranks);
    });
}

void add_adapters(const FlLinear& op, const Patch& patch, float* sums) {
  for_each_adapted(op, patch.first_row, patch.first_row + patch.rows, TILE_ROWS, [&](const FlFactors& factors, int64_t row, int64_t rows) {
    expand(factors, shrunk_row(op.adapters, row), op.adapters.stride, rows, patch.first_strip, patch.strips, op.projection.gated,
           sums + (row - patch.first_row) * PANEL);
  });
}

// An embedding is a product with a row that is 1 at the token.
INLINE void add_embedding(const FlFactors& factors, int64_t token, int64_t tokens, int64_t width, float* out) {
  Input shrunk[FL_MAX_RANK];
  for (int64_t rank = 0; rank < factors.strips * FL_STRIP; rank += LANES) {
    const uint8_t* pairs = factors.down + rank / FL_STRIP * strip_bytes<Bf16Weights>(round_up(tokens, 8)) + token / 2 * LINE + rank % FL_STRIP * 4;
    const Words both = load<Words>(pairs);
    store_values(shrunk + rank, (Floats)(token % 2 ? both & 0xffff0000 : both << 16) * load<Floats>(factors.scales + rank));
  }
  for (int64_t strip = 0, strips = divide_up(width, FL_STRIP); strip < strips; strip += PANEL_STRIPS)
    expand(factors, shrunk, 0, 1, strip, smaller(PANEL_STRIPS, strips - strip), false, out + strip * FL_STRIP);
}

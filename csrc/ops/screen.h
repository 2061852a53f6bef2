// The output layer, for rows that need only their few best logits. An int8 copy of the weights, at half their size,
// bounds every logit from both sides. Only panels whose upper bound reaches the best lower bounds are then computed,
// from the real weights and as ever, and the rest become minus infinity. No draw can tell the difference.
#pragma once

#ifndef __AVX2__  // narrower vectors are bound by arithmetic, so reading less would gain them nothing
constexpr auto run_linear = whole_product;
#else
constexpr int SCREENED_TOP_K = 64;
constexpr int BUILDING_STEPS = 8;  // the copy is made on the way, so that a start does not wait for it
constexpr int PANEL_VECTORS = PANEL / LANES;

// For each output of a panel: the size of its codes' step, the length of what they miss, and their own length.
struct PanelFacts {
  float step[PANEL], miss[PANEL], length[PANEL];
};

struct Bounds {
  float lower, upper;  // the highest of each in a panel
};

struct RowFacts {
  float step, miss, length;
};

INLINE Floats nearest_whole(Floats values) { return values + 0x1.8p23f - 0x1.8p23f; }

void build_panel(const FlLinear& op, int64_t panel) {
  const int64_t depth = op.projection.matrix.depth;
  const uint8_t* weights = op.projection.matrix.codes + panel_bytes<Bf16Weights>(panel * depth);
  PanelFacts& facts = reinterpret_cast<PanelFacts*>(op.projection.screen.facts)[panel];
  for (int column = 0; column < PANEL; column += LANES) {
    const auto weight = [&](int64_t at, int half) INLINE_LAMBDA {
      const Words pairs = load<Words>(weights + (at * PANEL + column * 2) * sizeof(Bf16));
      return (Floats)(half ? pairs & 0xffff0000 : pairs << 16);
    };
    Floats peak = splat(0x1p-60f), missed{}, squares{};
    for (int64_t at = 0; at < depth; at += 2) peak = maximum(peak, maximum(magnitude(weight(at, 0)), magnitude(weight(at, 1))));
    const Floats step = peak / 127, inverse = 127 / peak;
    for (int64_t at = 0; at < depth; at += 2) {
      Ints codes[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        const Floats code = nearest_whole(weight(at, half) * inverse), error = weight(at, half) - code * step;
        missed = multiply_add(error, error, missed);
        squares = multiply_add(code * step, code * step, squares);
        codes[half] = __builtin_convertvector(code == code ? code : Floats{}, Ints);
      }
      store(op.projection.screen.codes + (panel * depth + at) * PANEL + column * 2,
            __builtin_convertvector((codes[0] & 0xff) | (codes[1] & 0xff) << 8, Halves));
    }
    // The margins cover every float32 rounding, here and in the real product. A NaN stays, and passes the screen.
    const float rounding = static_cast<float>(depth + 16) * 0x1p-22f;
    for (int lane = 0; lane < LANES; ++lane) {
      const float miss = __builtin_sqrtf(missed[lane]), length = __builtin_sqrtf(squares[lane]);
      facts.step[column + lane] = step[lane];
      facts.length[column + lane] = length * (1 + rounding);
      facts.miss[column + lane] = miss + (miss + length) * rounding + 0x1p-50f;
    }
  }
}

// Rounds a row to integers small enough that no sum overflows.
RowFacts round_row(const Bf16* row, int64_t depth, int16_t* codes) {
  float peak = 0x1p-60f, missed = 0, squares = 0;
  for (int64_t at = 0; at < depth; ++at) peak = __builtin_fabsf(widen(row[at])) > peak ? __builtin_fabsf(widen(row[at])) : peak;
  const float step = peak / static_cast<float>(smaller(32000, INT32_MAX / 128 / depth));
  for (int64_t at = 0; at < depth; ++at) {
    const float value = widen(row[at]), code = value / step + 0x1.8p23f - 0x1.8p23f, error = value - code * step;
    codes[at] = code == code ? static_cast<int16_t>(code) : 0;
    missed += error * error;
    squares += value * value;
  }
  return {step, __builtin_sqrtf(missed) * 1.01f + 0x1p-50f, __builtin_sqrtf(squares) * 1.01f + 0x1p-50f};
}

Bounds bound_panel(const FlLinear& op, int64_t panel, const int16_t* inputs, const RowFacts& row) {
  const int64_t depth = op.projection.matrix.depth;
  const int8_t* codes = op.projection.screen.codes + panel * depth * PANEL;
  const PanelFacts& facts = reinterpret_cast<const PanelFacts*>(op.projection.screen.facts)[panel];
  for (size_t at = 0; at < sizeof facts; at += LINE) prefetch(address_of(&facts) + at);
  Ints sums[PANEL_VECTORS] = {};
  const int64_t lead = weights_lead(16);  // these codes are used as quickly as floats
  for (int64_t at = 0; at < depth; at += 2, codes += 2 * PANEL) {
    prefetch(address_of(codes) + lead);
    prefetch(address_of(codes) + lead + LINE);
    const Ints pair = Ints{} + load<int32_t>(inputs + at);
    UNROLL for (int vector = 0; vector < PANEL_VECTORS; ++vector) sums[vector] += pair_products(codes + vector * LANES * 2, pair);
  }
  Floats lower = splat(MINUS_INFINITY), upper = lower, lanes;
  UNROLL for (int lane = 0; lane < LANES; ++lane) lanes[lane] = static_cast<float>(lane);
  UNROLL for (int vector = 0; vector < PANEL_VECTORS; ++vector) {
    const int column = vector * LANES;
    const Floats middle = __builtin_convertvector(sums[vector], Floats) * load<Floats>(facts.step + column) * row.step;
    const Floats radius = load<Floats>(facts.miss + column) * row.length + load<Floats>(facts.length + column) * row.miss;
    const Ints real = lanes < static_cast<float>(op.out.width - panel * PANEL - column);
    const Ints finite = magnitude(middle) + radius < 0x1p120f;
    lower = maximum(lower, real & finite ? middle - radius : splat(MINUS_INFINITY));
    upper = maximum(upper, finite ? middle + radius : splat(-MINUS_INFINITY));
  }
  return {maximum_of(lower), maximum_of(upper)};
}

// How many of its best logits decide a row, or 0 if any logit may matter.
INLINE int64_t deciding_logits(const FlSampleRow& row) {
  if (row.logprobs >= 0 || row.target >= 0 || row.mask >= 0 || row.edits != 0) return 0;
  return row.temperature == 0 ? 1 : row.top_k <= SCREENED_TOP_K ? row.top_k : 0;
}

// A value that at least k logits reach.
float threshold_of(const Bounds* bounds, int64_t panels, int64_t k) {
  Candidate heap[SCREENED_TOP_K];
  for (int64_t at = 0; at < k; ++at) heap[at] = {MINUS_INFINITY, 0};
  for (int64_t panel = 0; panel < panels; ++panel)
    if (bounds[panel].lower > heap[0].logit) {
      heap[0].logit = bounds[panel].lower;
      sift_down(heap, k, 0);
    }
  return heap[0].logit;
}

void screened_product(Pool& pool, const FlLinear& op, const FlBatch& batch, int64_t panels) {
  const int64_t rows = batch.selected_count, depth = op.projection.matrix.depth;
  uint8_t* shared = pool.reserve_shared(panels * (rows * sizeof(Bounds) + sizeof(int32_t)) + rows * depth * sizeof(int16_t));
  Bounds* bounds = reinterpret_cast<Bounds*>(shared);
  int32_t* passed = reinterpret_cast<int32_t*>(bounds + rows * panels);
  int16_t* inputs = reinterpret_cast<int16_t*>(passed + panels);
  RowFacts facts[FL_SCREENED_ROWS];
  for (int64_t row = 0; row < rows; ++row) facts[row] = round_row(row_of<Bf16>(op.x, row), depth, inputs + row * depth);
  parallel_for(pool, panels, [&](int64_t panel, int) {
    for (int64_t row = 0; row < rows; ++row) {
      bounds[row * panels + panel] = bound_panel(op, panel, inputs + row * depth, facts[row]);
      for (int64_t at = panel * PANEL; at < smaller((panel + 1) * PANEL, op.projection.matrix.strips * FL_STRIP); at += LANES)
        store(row_of<float>(op.out, row) + at, splat(MINUS_INFINITY));
    }
  });
  float thresholds[FL_SCREENED_ROWS];
  for (int64_t row = 0; row < rows; ++row)
    thresholds[row] = threshold_of(bounds + row * panels, panels, deciding_logits(batch.sample_rows[row]));
  int64_t count = 0;
  for (int64_t panel = 0; panel < panels; ++panel)
    for (int64_t row = 0; row < rows; ++row)
      if (bounds[row * panels + panel].upper >= thresholds[row]) {
        passed[count++] = static_cast<int32_t>(panel);
        break;
      }
  const FloatProduct<Bf16Weights> product(op, rows, 1);  // for one thread, so that its tasks are whole panels
  run_tasks<FloatProduct<Bf16Weights>>(pool, count, product.scratch_bytes(), [&](int64_t at, LinearScratch& scratch) { product.run(passed[at], scratch); });
}

void run_linear(Pool& pool, const FlLinear& op, const FlBatch& batch) {
  const int64_t rows = batch.selected_count, panels = divide_up(op.projection.matrix.strips, PANEL_STRIPS);
  bool applies = op.projection.screen.codes && rows > 0 && rows <= FL_SCREENED_ROWS;
  for (int64_t row = 0; applies && row < rows; ++row) applies = deciding_logits(batch.sample_rows[row]) > 0;
  for (int64_t row = 0; applies && op.adapters.each && row < rows; ++row) applies = !factors_of(op.adapters, op.slots, row);
  if (!applies) return whole_product(pool, op, batch);
  int64_t& built = *op.projection.screen.built_panels;
  const int64_t more = smaller(panels - built, divide_up(panels, BUILDING_STEPS));
  parallel_for(pool, more, [&](int64_t task, int) { build_panel(op, built + task); });
  built += more;
  built == panels ? screened_product(pool, op, batch, panels) : whole_product(pool, op, batch);
}
#endif

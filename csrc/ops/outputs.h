// The end of every product: bias, activation, gate or residual, applied while a panel's sums are still in L1.
#pragma once

// A block's rows share one reading of the weights. Deep ones outgrow L2, but are taken a chunk of the depth at a time.
constexpr int MAX_BLOCK_ROWS = 384, LEAST_BLOCK_BYTES = 384;  // the latter of one input of every row
constexpr int BLOCK_INPUT_BYTES = 400 << 10;  // so that a block's inputs stay in L2 beside the weights

// How far to prefetch a stream of floats. Zen 3 (AVX2) loses a sixth at the lead that suits CPUs with AVX-512.
constexpr int STREAM_LEAD = LANES == 8 ? 768 : 5 << 10;

// The same for a lone tile's weights: codes take longer to use. Zen 4 reads a tenth faster left to its own prefetcher,
// unless the codes are narrow.
INLINE int64_t weights_lead(int bits) {
  if (IS_ZEN_4) return bits < 8 ? 1024 : 0;
  return LANES == 8 && bits < 16 ? 1536 : STREAM_LEAD;
}

template <class Format>
constexpr int64_t panel_bytes(int64_t depth) {
  return PANEL_STRIPS * strip_bytes<Format>(depth);
}

struct Patch {
  int64_t first_row, rows, first_strip, strips;
};

// How a product is cut into tasks: each is a block of rows against a panel, or against some of its strips.
class Tasks {
 public:
  // A block has whole tiles of `height` rows. An input takes `input_bytes`.
  Tasks(const FlProjection& projection, int64_t rows, int threads, int64_t height, int64_t input_bytes, int64_t least_strips = 1)
      : rows_(rows), strips_(projection.matrix.strips) {
    const int64_t fit = smaller(MAX_BLOCK_ROWS, larger(LEAST_BLOCK_BYTES, BLOCK_INPUT_BYTES / projection.matrix.depth) / input_bytes);
    const int64_t for_threads = smaller(divide_up(threads, divide_up(strips_, PANEL_STRIPS)), rows / (2 * height));
    block_rows = round_up(divide_up(rows, larger(divide_up(rows, fit / height * height), for_threads)), height);
    // Panels are halved, or quartered, only where whole ones would leave over an eighth of the threads idle.
    for (task_strips_ = PANEL_STRIPS; task_strips_ > larger(least_strips, projection.gated ? 2 : 1); task_strips_ /= 2)
      if (8 * count() >= 7 * round_up(count(), threads)) break;
  }

  int64_t count() const { return divide_up(rows_, block_rows) * divide_up(strips_, task_strips_); }

  Patch patch(int64_t task) const {
    const int64_t columns = divide_up(strips_, task_strips_), row = task / columns * block_rows, strip = task % columns * task_strips_;
    return {row, smaller(block_rows, rows_ - row), strip, smaller(task_strips_, strips_ - strip)};
  }

  int64_t block_rows;

 private:
  int64_t rows_, strips_, task_strips_;
};

void prefetch_outputs(const FlLinear& op, const Patch& patch) {
  const int64_t bytes = FL_STRIP * (op.out.is_float ? 4 : op.projection.gated ? 1 : 2);
  for (int64_t row = patch.first_row; row < patch.first_row + patch.rows; ++row)
    for (int64_t at = 0; at < patch.strips * bytes; at += LINE)
      prefetch(address_of(row_of<uint8_t>(op.out, row)) + patch.first_strip * bytes + at);
}

void add_adapters(const FlLinear& op, const Patch& patch, float* sums);

// The sums are multiplied by `gain` first, and by `scales` unless that is null. They may be overwritten.
void write_outputs(const FlLinear& op, const Patch& patch, float* sums, float gain = 1, const float* scales = nullptr) {
  const int64_t first = patch.first_strip * FL_STRIP, count = patch.strips * FL_STRIP;
  if (op.adapters.shrunk) {
    for (float* row = sums; (scales || gain != 1) && row < sums + patch.rows * PANEL; row += PANEL)
      for (int64_t column = 0; column < count; column += LANES)
        store(row + column, load<Floats>(row + column) * gain * (scales ? load<Floats>(scales + first + column) : splat(1)));
    gain = 1, scales = nullptr;
    add_adapters(op, patch, sums);
  }
  const float* bias = op.projection.bias;
  const FlActivation activation = op.activation;
  for (int64_t row = patch.first_row; row < patch.first_row + patch.rows; ++row, sums += PANEL) {
    const auto value = [&](int64_t column) INLINE_LAMBDA {
      Floats sum = load<Floats>(sums + column);
      if (scales) sum = sum * gain * load<Floats>(scales + first + column);
      else if (gain != 1) sum *= gain;
      return bias ? sum + load<Floats>(bias + first + column) : sum;
    };
    if (op.out.is_float) {
      float* out = row_of<float>(op.out, row) + first;
      const float* residual = op.residual.data ? row_of<float>(op.residual, row) + first : nullptr;
      for (int64_t column = 0; column < count; column += LANES)
        store(out + column, residual ? load<Floats>(residual + column) + value(column) : value(column));
    } else if (op.projection.gated) {
      Bf16* out = row_of<Bf16>(op.out, row) + first / 2;
      for (int64_t column = 0; column < count / 2; column += LANES) {
        const int64_t gate = column + column / FL_STRIP * FL_STRIP;
        store_values(out + column, gated(activation, value(gate), value(gate + FL_STRIP)));
      }
    } else {
      Bf16* out = row_of<Bf16>(op.out, row) + first;
      for (int64_t column = 0; column < count; column += LANES) store_values(out + column, activate(activation, value(column)));
    }
  }
}

// Runs body(task, scratch) for each of `tasks` tasks of one or more products.
template <class Product, class Body>
void run_tasks(Pool& pool, int64_t tasks, size_t scratch_bytes, const Body& body) {
  pool.reserve_private(scratch_bytes);
  const auto scratch = [&](int thread) { return reinterpret_cast<typename Product::Scratch*>(pool.private_scratch(thread)); };
  for (int thread = 0; Product::KEEPS_INPUTS && thread < pool.threads(); ++thread) scratch(thread)->forget_inputs();
  parallel_for(pool, tasks, [&](int64_t task, int thread) { body(task, *scratch(thread)); });
}

// The same, once the inputs are staged.
template <class Product, class Body>
void stage_and_run_tasks(Pool& pool, const StagedInputs& inputs, int64_t tasks, size_t scratch_bytes, const Body& body) {
  const int64_t chunks = inputs.chunks();
  if (chunks && inputs.rows() > ROWS_PER_TASK)
    for_each_row(pool, inputs.rows(), [&](int64_t row) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) inputs.fill(row, chunk);
    });
  // Fewer rows would be one task, with every other thread waiting. The product's own threads share their chunks instead.
  const auto fill = [&](int64_t piece) { inputs.fill(piece / chunks, piece % chunks); };
  Prologue staging = prologue_of(inputs.rows() > ROWS_PER_TASK ? 0 : inputs.rows() * chunks, fill);
  run_tasks<Product>(pool, tasks, scratch_bytes, [&](int64_t task, auto& scratch) { staging.join(), body(task, scratch); });
}

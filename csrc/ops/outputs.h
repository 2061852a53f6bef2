// The end of every product: bias, activation, gate or residual, applied while a panel's sums are still in L1.
#pragma once

constexpr int MAX_BLOCK_ROWS = 384;
constexpr int BLOCK_INPUT_BYTES = 400 << 10;  // so that a block's inputs stay in L2 beside the weights
constexpr int STREAM_LEAD = 5 << 10;          // how far a lone tile prefetches

struct Patch {
  int64_t first_row, rows, first_strip, strips;
};

void prefetch_outputs(const FlLinear& op, const Patch& patch) {
  const int64_t bytes = FL_STRIP * (op.out.is_float ? 4 : op.projection.gated ? 1 : 2);
  for (int64_t row = patch.first_row; row < patch.first_row + patch.rows; ++row)
    for (int64_t at = 0; at < patch.strips * bytes; at += LINE)
      prefetch(address_of(row_of<uint8_t>(op.out, row)) + patch.first_strip * bytes + at);
}

// The sums are multiplied by `gain` first, and by `scales` unless that is null.
void write_outputs(const FlLinear& op, const Patch& patch, const float* sums, float gain = 1, const float* scales = nullptr) {
  const int64_t first = patch.first_strip * FL_STRIP, count = patch.strips * FL_STRIP;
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

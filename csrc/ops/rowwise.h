// What the ops that treat each row alone share, and those that only move numbers.
#pragma once

template <class Body>
INLINE void for_each_row(Pool& pool, int64_t rows, const Body& body) {
  constexpr int ROWS_PER_TASK = 8;
  parallel_for(pool, divide_up(rows, ROWS_PER_TASK), [&](int64_t task, int) {
    for (int64_t row = task * ROWS_PER_TASK; row < smaller(rows, (task + 1) * ROWS_PER_TASK); ++row) body(row);
  });
}

// A row of either type, as float32 vectors.
class Row {
 public:
  INLINE Row(const FlBuffer& buffer, int64_t row) : data_(row_of<uint8_t>(buffer, row)), width_(buffer.width), is_float_(buffer.is_float) {}

  INLINE Floats get(int64_t at) const { return is_float_ ? load<Floats>(floats() + at) : widen(load<Halves>(halves() + at)); }
  INLINE void put(int64_t at, Floats values) const { is_float_ ? store_values(floats() + at, values) : store_values(halves() + at, values); }

  // A product reads its inputs in eights, and whatever was in the buffer before could be a NaN.
  INLINE void pad() const {
    for (int64_t at = width_; !is_float_ && at % 8 != 0; ++at) halves()[at] = 0;
  }

 private:
  INLINE float* floats() const { return reinterpret_cast<float*>(data_); }
  INLINE Bf16* halves() const { return reinterpret_cast<Bf16*>(data_); }

  uint8_t* const data_;
  const int64_t width_;
  const bool is_float_;
};

// The table is packed like any matrix, so a tied output layer shares its memory.
void run_embed(Pool& pool, const FlEmbed& op, const FlBatch& batch) {
  for_each_row(pool, batch.token_count, [&](int64_t row) {
    const int64_t token = batch.tokens[row] - op.first_token;
    float* out = row_of<float>(op.out, row);
    if (token < 0 || token >= op.tokens) {
      __builtin_memset(out, 0, op.out.width * sizeof(float));
      return;
    }
    const Bf16* pairs =
        reinterpret_cast<const Bf16*>(op.table.codes) + token / PANEL * op.table.depth * PANEL + token % PANEL * 2;
    for (int64_t at = 0; at < op.table.depth; at += 2) {
      out[at] = widen(pairs[at * PANEL]);
      out[at + 1] = widen(pairs[at * PANEL + 1]);
    }
  });
}

void run_select(Pool& pool, const FlSelect& op, const FlBatch& batch) {
  const int64_t bytes = op.x.width * (op.x.is_float ? sizeof(float) : sizeof(Bf16));
  for_each_row(pool, batch.selected_count, [&](int64_t row) {
    for (int64_t part = 0; part < op.out.width / op.x.width; ++part)
      __builtin_memcpy(row_of<uint8_t>(op.out, row) + part * bytes, row_of<uint8_t>(op.x, batch.selected[row] + part), bytes);
    Row(op.out, row).pad();
  });
}

void run_reorder(Pool& pool, const FlReorder& op, const FlBatch& batch) {
  for_each_row(pool, rows_of(op.x, batch), [&](int64_t row) {
    for (int64_t at = 0; at < op.x.width; ++at) row_of<Bf16>(op.out, row)[at] = row_of<Bf16>(op.x, row)[static_cast<int64_t>(op.order[at])];
    Row(op.out, row).pad();
  });
}

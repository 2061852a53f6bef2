// Ops that treat each row alone.
#pragma once

template <class Body>
INLINE void for_each_row(Pool& pool, int64_t rows, const Body& body) {
  constexpr int ROWS_PER_TASK = 8;
  parallel_for(pool, divide_up(rows, ROWS_PER_TASK), [&](int64_t task, int) {
    for (int64_t row = task * ROWS_PER_TASK; row < smaller(rows, (task + 1) * ROWS_PER_TASK); ++row) body(row);
  });
}

// The table is packed like any matrix, so a tied output layer shares its memory.
void embed(Pool& pool, const FlEmbed& op, const FlBatch& batch) {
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

void layer_norm(const FlNorm& op, const float* in, Bf16* out) {
  const int64_t width = op.in.width;
  Floats lanes, sums{}, squares{};
  UNROLL for (int lane = 0; lane < LANES; ++lane) lanes[lane] = static_cast<float>(lane);
  for (int64_t at = 0; at < width; at += LANES) sums += load<Floats>(in + at);
  const float mean = sum_of(sums) / static_cast<float>(width);
  for (int64_t at = 0; at < width; at += LANES) {
    const Floats centred = lanes < static_cast<float>(width - at) ? load<Floats>(in + at) - mean : Floats{};
    squares = multiply_add(centred, centred, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(width) + static_cast<float>(op.eps));
  for (int64_t at = 0; at < width; at += LANES)
    store_values(out + at, (load<Floats>(in + at) - mean) * scale * load<Floats>(op.weight + at) + load<Floats>(op.bias + at));
}

void norm(Pool& pool, const FlNorm& op, const FlBatch& batch) {
  const int64_t count = round_up(op.in.width, LANES);
  for_each_row(pool, rows_of(op.in, batch), [&](int64_t row) {
    const float* in = row_of<float>(op.in, row);
    Bf16* out = row_of<Bf16>(op.out, row);
    for (int64_t at = 0; at < count; at += FL_STRIP) prefetch(address_of(in + at) + 2 * op.in.stride);
    if (op.bias) return layer_norm(op, in, out);
    const float scale = inverse_rms(in, count, op.in.width, static_cast<float>(op.eps));
    for (int64_t at = 0; at < count; at += LANES)
      store_values(out + at, load<Floats>(in + at) * scale * load<Floats>(op.weight + at));
  });
}

void select_rows(Pool& pool, const FlSelect& op, const FlBatch& batch) {
  const int64_t bytes = op.in.width * (op.in.is_float ? sizeof(float) : sizeof(Bf16));
  for_each_row(pool, batch.selected_count, [&](int64_t row) {
    for (int64_t part = 0; part < op.out.width / op.in.width; ++part)
      __builtin_memcpy(row_of<uint8_t>(op.out, row) + part * bytes, row_of<uint8_t>(op.in, batch.selected[row] + part), bytes);
  });
}

void reorder(Pool& pool, const FlReorder& op, const FlBatch& batch) {
  for_each_row(pool, rows_of(op.in, batch), [&](int64_t row) {
    for (int64_t at = 0; at < op.in.width; ++at) row_of<Bf16>(op.out, row)[at] = row_of<Bf16>(op.in, row)[static_cast<int64_t>(op.order[at])];
  });
}

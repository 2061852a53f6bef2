// The ops that only move numbers.
#pragma once

// Decodes the token's whole panel, which costs little beside the layers that follow.
void read_blocks(const FlMatrix& table, int64_t token, int64_t width, float* out) {
  const FlBlocks& blocks = *table.blocks;
  const int64_t panel = token / PANEL, column = token % PANEL;
  const bool is_signed = range_of(blocks) == Range::WIDE;
  const int32_t bias = bias_of(blocks);
  FactorReader scales(blocks.scales, panel), mins(blocks.mins, panel);
  DecodedChunk chunk;
  for (int64_t first = 0; first < table.depth; first += CHUNK) {
    const int64_t depth = smaller(CHUNK, table.depth - first);
    Ahead ahead{address_of(codes_at(table, panel, first)), 0};
    decode_codes(blocks, codes_at(table, panel, first), depth, chunk.codes, ahead);
    scales.read(first, depth, blocks.run, chunk.scales[0]);
    mins.read(first, depth, blocks.run, chunk.mins[0]);
    for (int64_t at = 0, run = 0; at < depth; ++run) {
      const float min = blocks.mins.inner.data ? chunk.mins[run][column] * (blocks.adds_mins ? 1 : -1) : 0;
      for (; at < (run + 1) * blocks.run; ++at) {
        const uint8_t code = chunk.codes[at / 4 * PITCH + column * 4 + at % 4];
        const int32_t whole = (is_signed ? static_cast<int8_t>(code) : code) - bias;
        if (first + at < width) out[first + at] = chunk.scales[run][column] * static_cast<float>(whole) + min;
      }
    }
  }
}

// The table is packed like any matrix, so a tied output layer shares its memory.
void read_floats(const FlMatrix& table, int64_t token, float* out) {
  const Bf16* pairs = reinterpret_cast<const Bf16*>(table.codes) + token / PANEL * table.depth * PANEL + token % PANEL * 2;
  for (int64_t at = 0; at < table.depth; at += 2) {
    out[at] = widen(pairs[at * PANEL]);
    out[at + 1] = widen(pairs[at * PANEL + 1]);
  }
}

void run_embed(Pool& pool, const FlEmbed& op, const FlBatch& batch) {
  for_each_row(pool, batch.token_count, [&](int64_t row) {
    const int64_t token = batch.tokens[row] - op.first_token;
    float* out = row_of<float>(op.out, row);
    if (token < 0 || token >= op.tokens) {
      __builtin_memset(out, 0, op.out.width * sizeof(float));
      return;
    }
    op.table.blocks ? read_blocks(op.table, token, op.out.width, out) : read_floats(op.table, token, out);
    const FlFactors* factors = op.adapters.each ? factors_of(op.adapters, op.slots, row) : nullptr;
    if (factors) add_embedding(*factors, token, op.tokens, op.out.width, out);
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

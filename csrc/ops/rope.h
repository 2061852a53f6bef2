// Per-head norms and rotary positions, writing queries to their buffer and keys and values to the cache.
#pragma once

constexpr int MAX_HEAD_DIM = 512;

// One head's values, zero-padded to whole strips.
class Head {
 public:
  explicit Head(const FlRope& op) : dim_(op.cache.head_dim), padded_(padded_dim(op.cache)), eps_(static_cast<float>(op.eps)) {}

  // `rotary` holds the cosines, then the sines. Element i pairs with element i + dim / 2.
  INLINE const Bf16* rotate(const float* from, const float* weight, const float* rotary) {
    const float* values = whole_strips(from);
    if (weight) {
      const float scale = inverse_rms(values, padded_, dim_, eps_);
      for (int64_t at = 0; at < padded_; at += LANES)
        store(copy_ + at, load<Floats>(values + at) * scale * load<Floats>(weight + at));
      values = copy_;
    }
    const int64_t half = dim_ / 2;
    int64_t at = 0;
    for (; at + LANES <= half; at += LANES) {
      const Floats a = load<Floats>(values + at), b = load<Floats>(values + half + at);
      const Floats cos = load<Floats>(rotary + at), sin = load<Floats>(rotary + half + at);
      store_values(rounded_ + at, a * cos - b * sin);
      store_values(rounded_ + half + at, b * cos + a * sin);
    }
    for (; at < half; ++at) {
      const float a = values[at], b = values[half + at], cos = rotary[at], sin = rotary[half + at];
      rounded_[at] = narrow(splat(a * cos - b * sin))[0];
      rounded_[half + at] = narrow(splat(b * cos + a * sin))[0];
    }
    for (at = dim_; at < padded_; ++at) rounded_[at] = 0;
    return rounded_;
  }

  INLINE const float* whole_strips(const float* from) {
    if (dim_ == padded_) return from;
    for (int64_t at = 0; at < padded_; ++at) copy_[at] = at < dim_ ? from[at] : 0;
    return copy_;
  }

 private:
  const int64_t dim_, padded_;
  const float eps_;
  alignas(64) float copy_[MAX_HEAD_DIM];
  alignas(64) Bf16 rounded_[MAX_HEAD_DIM];
};

INLINE void copy_bf16(Bf16* to, const Bf16* from, int64_t count) {
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) store(to + at, load<Halves>(from + at));
  if (at < count) __builtin_memcpy(to + at, from + at, (count - at) * sizeof(Bf16));
}

INLINE void write_value(uint8_t* values, int64_t slot, const float* from, int64_t padded) {
  for (int64_t at = 0; at < padded; at += LANES) {
    uint8_t* pairs = values + at / FL_STRIP * VALUE_STRIP_BYTES + slot / 2 * 64 + at % FL_STRIP * 4;
    const Words bits = (Words)widen(narrow(load<Floats>(from + at)));
    store(pairs, slot % 2 ? (load<Words>(pairs) & 0xffff) | bits : bits >> 16);
  }
}

// The key heads [first_head, end_head) of a run, with their query heads. Each row is read from left to right.
void rope_run(const FlRope& op, const Run& run, int64_t first_head, int64_t end_head) {
  const FlCache& cache = op.cache;
  const int64_t dim = cache.head_dim, padded = padded_dim(cache), group = cache.heads / cache.kv_heads;
  const int64_t block = run.table[run.position / BLOCK];
  for (int64_t kv_head = first_head; kv_head < end_head; ++kv_head) {
    uint8_t* keys = keys_of(cache, block, kv_head);
    for (int64_t at = 0; at < key_bytes(cache); at += LINE) prefetch(address_of(keys) + at);
    // Unused slots get a weight of zero, which a NaN left by the block's last owner would survive.
    if (run.position % BLOCK == 0) __builtin_memset(keys + key_bytes(cache), 0, key_bytes(cache));
  }
  Head head(op);
  for (int64_t token = 0; token < run.count; ++token) {
    const int64_t row = run.row + token, slot = (run.position + token) % BLOCK;
    const float* rotary = row_of<float>(op.rotary, row);
    const auto values_of = [&](int64_t index) INLINE_LAMBDA {
      const float* values = row_of<float>(op.qkv, row) + index * dim;
      for (int64_t at = 0; at < dim; at += FL_STRIP) prefetch(address_of(values + at) + STREAM_LEAD);
      return values;
    };
    for (int64_t query = first_head * group; query < end_head * group; ++query)
      copy_bf16(row_of<Bf16>(op.queries, row) + query * dim, head.rotate(values_of(query), op.query_norm, rotary), dim);
    for (int64_t kv_head = first_head; kv_head < end_head; ++kv_head) {
      const Bf16* key = head.rotate(values_of(cache.heads + kv_head), op.key_norm, rotary);
      uint8_t* keys = keys_of(cache, block, kv_head) + slot * 4;
      for (int64_t at = 0; at < padded; at += 8)
        UNROLL for (int pair = 0; pair < 8; pair += 2) store(keys + (at + pair) * 32, load<uint32_t>(key + at + pair));
    }
    for (int64_t kv_head = first_head; kv_head < end_head; ++kv_head) {
      const float* value = head.whole_strips(values_of(cache.heads + cache.kv_heads + kv_head));
      write_value(keys_of(cache, block, kv_head) + key_bytes(cache), slot, value, padded);
    }
  }
}

void rope(Pool& pool, const FlRope& op, const FlBatch& batch) {
  const int64_t most = batch.token_count / BLOCK + 2 * batch.sequence_count;
  Run* runs = reinterpret_cast<Run*>(pool.reserve_shared(most * sizeof(Run)));
  int64_t count = 0;
  for (int64_t sequence = 0; sequence < batch.sequence_count; ++sequence)
    for_each_run(batch, sequence, BLOCK, [&](const Run& run) { runs[count++] = run; });
  const int64_t heads = op.cache.kv_heads, parts = smaller(heads, divide_up(2 * pool.threads(), count));
  parallel_for(pool, count * parts, [&](int64_t task, int) {
    rope_run(op, runs[task / parts], heads * (task % parts) / parts, heads * (task % parts + 1) / parts);
  });
}

// The layout of one head in one cache block of 16 tokens. Both halves are strips, so the matrix tile reads them:
// keys as [dim / 2][16 tokens][2], then values as [dim / 16][8 token pairs][16][2].
#pragma once

constexpr int BLOCK = FL_STRIP;
constexpr int64_t VALUE_STRIP_BYTES = strip_bytes<Bf16Weights>(BLOCK);

INLINE int64_t padded_dim(const FlCache& cache) { return round_up(cache.dim, FL_STRIP); }
INLINE int64_t key_bytes(const FlCache& cache) { return strip_bytes<Bf16Weights>(padded_dim(cache)); }

INLINE uint8_t* keys_of(const FlCache& cache, int64_t block, int64_t head) {
  return cache.data + block * cache.block_stride + head * 2 * key_bytes(cache);
}

// Consecutive rows of one sequence.
struct Run {
  const int32_t* table;
  int64_t row, position, count;
};

// Cuts every sequence's rows into runs that end on multiples of `limit` positions.
template <class Visit>
INLINE void for_each_run(const FlBatch& batch, const FlCache& cache, int64_t sequence, int64_t limit, const Visit& visit) {
  const int32_t* table = batch.tables + cache.table * batch.table_starts[batch.sequence_count];
  Run run{table + batch.table_starts[sequence], batch.starts[sequence], batch.computed[sequence], 0};
  for (; run.row < batch.starts[sequence + 1]; run.row += run.count, run.position += run.count) {
    run.count = smaller(batch.starts[sequence + 1] - run.row, limit - run.position % limit);
    visit(run);
  }
}

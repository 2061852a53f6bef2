// The layout of one head in one cache block of 16 tokens. Both halves are strips, so the matrix tile reads them:
// keys as [dim / 2][16 tokens][2], then values as [dim / 16][8 token pairs][16][2].
// The elements are BF16, or E4M3 with no scale.
#pragma once

constexpr int BLOCK = FL_STRIP;

INLINE int64_t padded_dim(const FlCache& cache) { return round_up(cache.dim, FL_STRIP); }
INLINE int64_t key_bytes(const FlCache& cache) { return padded_dim(cache) * BLOCK * (cache.is_fp8 ? 1 : 2); }

// The nearest E4M3 codes, ties to even. Whatever is past 448 saturates.
INLINE Halves fp8_codes(Floats values) {
  const Floats size = minimum(magnitude(values), splat(448));
  const Words bits = (Words)size, normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Words subnormal = (Words)(size + 0x1p14f) & 15;  // that sum's last bit is worth the least code, 2^-9
  const Words codes = size < 0x1p-6f ? subnormal : size == size ? normal : Words{} + 0x7f;
  return __builtin_convertvector(codes | ((Words)values >> 24 & 0x80), Halves);
}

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

// Loops that do nothing but read memory, or nothing but multiply: the limits that the ops are measured against.
#pragma once

INLINE void keep(const void* result) { asm volatile("" : : "r"(result) : "memory"); }

double stream(Pool& pool, const uint8_t* memory, int64_t bytes, int64_t lead) {
  constexpr int64_t PIECE = 1 << 20;
  parallel_for(pool, bytes / PIECE, [&](int64_t task, int) {
    Words seen{};
    for (const uint8_t *line = memory + task * PIECE, *end = line + PIECE; line < end; line += LINE) {
      prefetch(address_of(line) + lead);
      UNROLL for (int part = 0; part < PARTS; ++part) seen |= load<Words>(line + part * sizeof(Words));
    }
    const Words result = seen;
    keep(&result);
  });
  return static_cast<double>(bytes / PIECE * PIECE);
}

double spin(Pool& pool, int64_t rounds) {
  parallel_for(pool, pool.threads(), [&](int64_t, int) {
    Floats start[ACCUMULATORS] = {}, sums[ACCUMULATORS];
    Operand factors[2] = {(Operand)splat(1.2345f), (Operand)splat(-0.6789f)};
    keep(start);  // the compiler may assume nothing about these, so it cannot merge the sums
    keep(factors);
    const Operand a = factors[0], b = factors[1];
    UNROLL for (int sum = 0; sum < ACCUMULATORS; ++sum) sums[sum] = start[sum];
    for (int64_t round = 0; round < rounds; ++round)
      UNROLL for (int sum = 0; sum < ACCUMULATORS; ++sum) sums[sum] = dot(sums[sum], a, b);
    UNROLL for (int sum = 0; sum < ACCUMULATORS; ++sum) start[sum] = sums[sum];
    keep(start);
  });
  return 2.0 * LANES * STEP_DEPTH * ACCUMULATORS * static_cast<double>(rounds * pool.threads());
}

double spin_bytes(Pool& pool, int64_t rounds) {
  constexpr int SUMS = BYTE_TILE_ROWS * BYTE_TILE_VECTORS;
  parallel_for(pool, pool.threads(), [&](int64_t, int) {
    Ints start[SUMS] = {}, sums[SUMS];
    Words factors[2] = {Words{} + 0x01020304, Words{} + 0x05060708};
    keep(start);
    UNROLL for (int sum = 0; sum < SUMS; ++sum) sums[sum] = start[sum];
    for (int64_t round = 0; round < rounds; ++round)
      UNROLL for (int sum = 0; sum < SUMS; ++sum) {
#if !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
        keep(factors);  // or the compiler multiplies them once
#endif
        sums[sum] = add_products<Range::SMALL>(sums[sum], factors[0], factors[1]);
      }
    UNROLL for (int sum = 0; sum < SUMS; ++sum) start[sum] = sums[sum];
    keep(start);
  });
  return 8.0 * LANES * SUMS * static_cast<double>(rounds * pool.threads());
}

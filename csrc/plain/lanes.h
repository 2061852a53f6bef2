// Four lanes, from the compiler's own vector types.
#pragma once

constexpr int LANES = 4;
constexpr int ACCUMULATORS = 8;
#include "../ops/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

INLINE bool any_above(Floats a, Floats b) {
  const Ints above = a > b;
  return (above[0] | above[1] | above[2] | above[3]) != 0;
}

// For finite values only. Subnormals go through integers, as denormal floats are flushed here.
INLINE Floats fp16_to_floats(Halves values) {
  const Ints bits = __builtin_convertvector(values, Ints), magnitude = bits & 0x7fff;
  const Floats normal = (Floats)((magnitude << 13) + (112 << 23));
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24f;
  return (Floats)((Words)(magnitude < 0x400 ? subnormal : normal) | ((Words)bits & 0x8000) << 16);
}

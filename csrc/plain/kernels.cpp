// No intrinsics: this runs on any CPU that GCC or Clang compiles for.
#include "../kernel_set.h"

// Some Arm compilers turn these on for every file.
#undef __ARM_FEATURE_DOTPROD
#undef __ARM_FEATURE_MATMUL_INT8

namespace {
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

#include "../ops/portable_bytes.h"
#include "../ops/float_products.h"
#include "../ops/all.h"
}  // namespace

const KernelSet PLAIN_KERNELS = KERNELS;

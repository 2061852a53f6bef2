// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#include "../kernel_set.h"

namespace {
constexpr int LANES = 8;
constexpr int ACCUMULATORS = 12;
#include "../ops/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE bool any_above(Floats a, Floats b) { return _mm256_movemask_ps((Floats)(a > b)) != 0; }
INLINE Floats fp16_to_floats(Halves values) { return _mm256_cvtph_ps((__m128i)values); }

#include "../ops/float_products.h"
#include "../ops/all.h"
}  // namespace

const KernelSet AVX2_KERNELS = KERNELS;

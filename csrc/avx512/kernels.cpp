// AVX-512 without BF16 instructions: Skylake to Ice Lake.
#include <immintrin.h>

#include "../kernel_set.h"

namespace {
#include "lanes.h"

INLINE Floats fp16_to_floats(Halves values) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)values); }

#include "../ops/float_products.h"
#include "../ops/all.h"
}  // namespace

const KernelSet AVX512_KERNELS = KERNELS;

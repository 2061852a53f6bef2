// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#include "../kernel_set.h"

namespace {
#include "lanes.h"
#include "../ops/float_products.h"
#include "../ops/all.h"
}  // namespace

const KernelSet AVX2_KERNELS = KERNELS;

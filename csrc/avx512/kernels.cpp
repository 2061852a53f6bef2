// AVX-512 without BF16 instructions: Skylake to Ice Lake.
#include <immintrin.h>

#include "../kernel_set.h"

namespace {
#include "lanes.h"
#include "../ops/float_products.h"
#include "../ops/all.h"
}  // namespace

const KernelSet AVX512_KERNELS = KERNELS;

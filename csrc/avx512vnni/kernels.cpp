// AVX-512 with dot products of bytes: Cascade Lake and Ice Lake.
#include <immintrin.h>

#include "../kernel_set.h"

namespace {
#include "../avx512/lanes.h"
#include "../ops/float_products.h"
#include "../ops/products_only.h"
}  // namespace

const KernelSet AVX512VNNI_KERNELS = KERNELS;

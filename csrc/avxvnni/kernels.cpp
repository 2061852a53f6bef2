// AVX2 with dot products of bytes: Alder Lake and later desktops.
#include <immintrin.h>

#include "../kernel_set.h"

namespace {
#include "../avx2/lanes.h"
#include "../ops/float_products.h"
#include "../ops/products_only.h"
}  // namespace

const KernelSet AVXVNNI_KERNELS = KERNELS;

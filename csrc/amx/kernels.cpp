// AMX tiles for BF16 and bytes: Sapphire Rapids and later Xeons.
#include <immintrin.h>

#include "../kernel_set.h"

namespace {
#include "../avx512bf16/lanes.h"
#include "tiles.h"
#include "../ops/products_only.h"
}  // namespace

const KernelSet AMX_KERNELS = KERNELS;

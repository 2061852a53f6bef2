// AVX-512 with BF16 dot products, VNNI and byte permutes: Zen 4, Sapphire Rapids and later.
#include <immintrin.h>

#include "../kernel_set.h"

namespace {
#include "lanes.h"
#include "../ops/all.h"
}  // namespace

const KernelSet AVX512BF16_KERNELS = KERNELS;

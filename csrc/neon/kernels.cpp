// Arm's Advanced SIMD, which every aarch64 CPU has.
#include <arm_neon.h>

#include "../kernel_set.h"

namespace {
#include "lanes.h"
#include "../ops/float_products.h"
#include "../ops/all.h"
}  // namespace

const KernelSet NEON_KERNELS = KERNELS;

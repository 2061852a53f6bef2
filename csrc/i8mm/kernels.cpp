// Arm's matrix products of bytes: Graviton 3, Grace, Apple's M2.
#include <arm_neon.h>

#include "../kernel_set.h"

namespace {
#include "../neon/lanes.h"
#include "../ops/float_products.h"
#include "../ops/products_only.h"
}  // namespace

const KernelSet I8MM_KERNELS = KERNELS;

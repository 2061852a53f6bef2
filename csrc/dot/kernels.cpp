// Arm's dot products of bytes: Graviton 2, Apple's M1, Raspberry Pi 5.
#include <arm_neon.h>

#include "../kernel_set.h"

namespace {
#include "../neon/lanes.h"
#include "../ops/float_products.h"
#include "../ops/products_only.h"
}  // namespace

const KernelSet DOT_KERNELS = KERNELS;

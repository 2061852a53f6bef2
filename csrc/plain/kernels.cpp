// No intrinsics: this runs on any CPU that GCC or Clang compiles for.
#include "../kernel_set.h"

// Some Arm compilers turn these on for every file.
#undef __ARM_FEATURE_DOTPROD
#undef __ARM_FEATURE_MATMUL_INT8

namespace {
#include "lanes.h"
#include "../ops/portable_bytes.h"
#include "../ops/float_products.h"
#include "../ops/all.h"
}  // namespace

const KernelSet PLAIN_KERNELS = KERNELS;

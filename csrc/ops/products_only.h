// A kernel set for instructions that only speed up products. Its other entries are null.
#pragma once
#define PRODUCTS_ONLY
// clang-format off
#include "math.h"
#include "tile.h"
#include "rowwise.h"
#include "products.h"
#include "experts.h"
#include "candidates.h"
#include "screen.h"
#include "limits.h"
// clang-format on

#define ENTRY(Arguments, kernel)                                                \
  std::is_same_v<Arguments, FlLinear>    ? untyped<FlLinear, run_linear>        \
  : std::is_same_v<Arguments, FlExperts> ? untyped<FlExperts, run_experts>      \
                                         : nullptr,
constexpr KernelSet KERNELS = {{FL_EACH_OP(ENTRY)}, stream, spin, spin_bytes, shorten};

// A kernel set for instructions that only speed up products with integer weights. Its other entries are null.
#pragma once
#define INTEGERS_ONLY
// clang-format off
#include "math.h"
#include "tile.h"
#include "rowwise.h"
#include "blocks.h"
#include "quantize.h"
#include "outputs.h"
#include "integer_linear.h"
#include "products.h"
#include "experts.h"
#include "limits.h"
// clang-format on

#define ENTRY(Arguments, kernel)                                                \
  std::is_same_v<Arguments, FlLinear>    ? untyped<FlLinear, whole_product>     \
  : std::is_same_v<Arguments, FlExperts> ? untyped<FlExperts, run_experts>      \
                                         : nullptr,
constexpr KernelSet KERNELS = {{FL_EACH_OP(ENTRY)}, stream, spin};

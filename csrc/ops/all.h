// Every op, built from the including instruction set's primitives.
#pragma once
// clang-format off
#include "math.h"
#include "tile.h"
#include "rowwise.h"
#include "blocks.h"
#include "quantize.h"
#include "outputs.h"
#include "integer_linear.h"
#include "float_linear.h"
#include "products.h"
#include "experts.h"
#include "route.h"
#include "rows.h"
#include "elementwise.h"
#include "norm.h"
#include "cache.h"
#include "rope.h"
#include "attention.h"
#include "recurrent.h"
#include "sample.h"
#ifdef __AVX2__  // narrower vectors are bound by arithmetic, so reading less would gain them nothing
#include "screen.h"
#else
constexpr auto run_linear = whole_product;
#endif
#include "limits.h"
// clang-format on

#define ENTRY(Arguments, kernel) untyped<Arguments, kernel>,
constexpr KernelSet KERNELS = {{FL_EACH_OP(ENTRY)}, stream, spin};

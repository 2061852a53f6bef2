// Every op, built from the including instruction set's primitives.
#pragma once
// clang-format off
#include "math.h"
#include "integers.h"
#include "tile.h"
#include "rowwise.h"
#include "elementwise.h"
#include "norm.h"
#include "linear.h"
#include "experts.h"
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

template <class Arguments, void (*OP)(Pool&, const Arguments&, const FlBatch&)>
void untyped(Pool& pool, const void* arguments, const FlBatch& batch) {
  OP(pool, *static_cast<const Arguments*>(arguments), batch);
}

#define ENTRY(Arguments, kernel) untyped<Arguments, kernel>,
constexpr KernelSet KERNELS = {{FL_EACH_OP(ENTRY)}, stream, spin};

// Every op, built from the including instruction set's primitives.
#pragma once
// clang-format off
#include "math.h"
#include "integers.h"
#include "tile.h"
#include "rowwise.h"
#include "linear.h"
#include "experts.h"
#include "cache.h"
#include "rope.h"
#include "attention.h"
#include "sample.h"
#ifdef __AVX2__  // narrower vectors are bound by arithmetic, so reading less would gain them nothing
#include "screen.h"
#else
constexpr auto linear_or_screened = linear;
#endif
#include "limits.h"
// clang-format on

template <class Arguments, void (*OP)(Pool&, const Arguments&, const FlBatch&)>
void untyped(Pool& pool, const void* arguments, const FlBatch& batch) {
  OP(pool, *static_cast<const Arguments*>(arguments), batch);
}

// In the order of FlOpKind.
constexpr KernelSet KERNELS = {{
    untyped<FlEmbed, embed>,
    untyped<FlNorm, norm>,
    untyped<FlLinear, linear_or_screened>,
    untyped<FlRope, rope>,
    untyped<FlAttention, attention>,
    untyped<FlSelect, select_rows>,
    untyped<FlSample, sample>,
    untyped<FlExperts, experts>,
    untyped<FlReorder, reorder>,
}, stream, spin};

// Chooses a matrix's product. A kernel set with PRODUCTS_ONLY is never given FP8.
#pragma once
// clang-format off
#include "blocks.h"
#include "staging.h"
#include "outputs.h"
#include "integer_row.h"
#include "integer_linear.h"
#include "float_linear.h"
#ifdef HAS_TILES
#include "tile_linear.h"
#endif
#ifdef HAS_SHORTS
#include "short_linear.h"
#else
constexpr auto shorten = nullptr;
#endif
// clang-format on

template <class Type>
struct Named {
  using Product = Type;
};

template <class Body>
INLINE void with_product(const FlProjection& projection, const Body& body) {
#ifdef HAS_TILES
  if (takes_tiles(projection)) return body(Named<TileProduct>{});
#endif
#ifdef HAS_SHORTS
  if (has_shorts(projection.matrix)) return body(Named<ShortProduct>{});
#endif
#ifndef PRODUCTS_ONLY
  if (projection.matrix.encoding == FL_FP8) return body(Named<FloatProduct<Fp8>>{});
#endif
  if (projection.matrix.encoding == FL_FLOAT) return body(Named<FloatProduct<Bf16Weights>>{});
  projection.planes == 1 ? body(Named<IntegerProduct<1>>{}) : body(Named<IntegerProduct<2>>{});
}

void whole_product(Pool& pool, const FlLinear& op, const FlBatch& batch) {
  const int64_t rows = rows_of(op.x, batch);
  if (rows == 0) return;
  const StagedInputs inputs(op.x, op.projection, rows, pool.reserve_shared(StagedInputs::bytes(op.projection, rows)));
  with_product(op.projection, [&](auto named) {
    using Product = typename decltype(named)::Product;
    const Product product(op, rows, pool.threads(), inputs);
    stage_and_run_tasks<Product>(pool, inputs, product.tasks(), product.scratch_bytes(), [&](int64_t task, auto& scratch) { product.run(task, scratch); });
  });
}

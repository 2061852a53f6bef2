// Chooses a matrix's product. A kernel set with PRODUCTS_ONLY is never given FP8.
#pragma once
// clang-format off
#include "blocks.h"
#include "staging.h"
#include "outputs.h"
#include "adapters.h"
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

constexpr int ROWS_SHRUNK_ON_THE_WAY = 64;  // more are worth a job of their own

void whole_product(Pool& pool, const FlLinear& given, const FlBatch& batch) {
  const int64_t rows = rows_of(given.x, batch);
  if (rows == 0) return;
  Shrinking shrinking(given, rows);
  const int64_t staged_bytes = StagedInputs::bytes(given.projection, rows);
  uint8_t* shared = pool.reserve_shared(staged_bytes + shrinking.bytes());
  const FlLinear& op = shrinking.bytes() ? shrinking.place(shared + staged_bytes) : given;
  const StagedInputs inputs(op.x, op.projection, rows, shared);
  const auto shrink = [&](int64_t piece) { shrinking.run(piece); };
  const bool has_job = shrinking.count() && rows > ROWS_SHRUNK_ON_THE_WAY;
  if (has_job) parallel_for(pool, shrinking.count(), [&](int64_t piece, int) { shrink(piece); });
  Prologue shrunk = prologue_of(has_job ? 0 : shrinking.count(), shrink);
  with_product(op.projection, [&](auto named) {
    using Product = typename decltype(named)::Product;
    const Product product(op, rows, pool.threads(), inputs);
    stage_and_run_tasks<Product>(pool, inputs, product.tasks(), product.scratch_bytes(), [&](int64_t task, auto& scratch) { shrunk.join(), product.run(task, scratch); });
  });
}

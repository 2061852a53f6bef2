// Chooses a matrix's product. A kernel set with INTEGERS_ONLY is never given another.
#pragma once

template <class Type>
struct Named {
  using Product = Type;
};

template <class Body>
INLINE void with_product(const FlProjection& projection, const Body& body) {
#ifndef INTEGERS_ONLY
  if (projection.matrix.encoding == FL_FLOAT) return body(Named<FloatProduct<Bf16Weights>>{});
  if (projection.matrix.encoding == FL_FP8) return body(Named<FloatProduct<Fp8>>{});
#endif
  projection.planes == 1 ? body(Named<IntegerProduct<1>>{}) : body(Named<IntegerProduct<2>>{});
}

void whole_product(Pool& pool, const FlLinear& op, const FlBatch& batch) {
  const int64_t rows = rows_of(op.x, batch);
  if (rows == 0) return;
  const QuantizedInputs inputs(pool, op.x, op.projection, rows, pool.reserve_shared(QuantizedInputs::bytes(op.projection, rows)));
  with_product(op.projection, [&](auto named) {
    using Product = typename decltype(named)::Product;
    const Product product(op, rows, pool.threads(), inputs);
    run_tasks<Product>(pool, product.tasks(), product.scratch_bytes(), [&](int64_t task, auto& scratch) { product.run(task, scratch); });
  });
}

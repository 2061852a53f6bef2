// Arithmetic on each number by itself. The output may be one of the inputs.
#pragma once

// compute_for(row) gives the function from a vector of x, and its column, to the same vector of the output.
template <class Op, class ComputeFor>
INLINE void map_rows(Pool& pool, const Op& op, const FlBatch& batch, const ComputeFor& compute_for) {
  for_each_row(pool, rows_of(op.x, batch), [&](int64_t row) {
    const Row x(op.x, row), out(op.out, row);
    const auto compute = compute_for(row);
    for (int64_t at = 0, width = op.x.width; at < width; at += LANES) out.put(at, compute(x.get(at), at));
    out.pad();
  });
}

void run_cast(Pool& pool, const FlCast& op, const FlBatch& batch) {
  map_rows(pool, op, batch, [](int64_t) { return [](Floats x, int64_t) INLINE_LAMBDA { return x; }; });
}

void run_activate(Pool& pool, const FlActivate& op, const FlBatch& batch) {
  map_rows(pool, op, batch, [&](int64_t) {
    return [activation = op.activation](Floats x, int64_t) INLINE_LAMBDA { return activate(activation, x); };
  });
}

void run_affine(Pool& pool, const FlAffine& op, const FlBatch& batch) {
  map_rows(pool, op, batch, [&](int64_t) {
    return [factor = static_cast<float>(op.factor), scales = op.scales, shifts = op.shifts](Floats x, int64_t at) INLINE_LAMBDA {
      x *= factor;
      if (scales) x *= load<Floats>(scales + at);
      return shifts ? x + load<Floats>(shifts + at) : x;
    };
  });
}

template <class Op, class Combine>
INLINE void combine_rows(Pool& pool, const Op& op, const FlBatch& batch, const Combine& combine) {
  map_rows(pool, op, batch, [&](int64_t row) {
    const Row y(op.y, row);
    const bool broadcasts = op.y.width < op.x.width;
    const float single = y.get(0)[0];
    return [=](Floats x, int64_t at) INLINE_LAMBDA { return combine(x, broadcasts ? splat(single) : y.get(at)); };
  });
}

void run_add(Pool& pool, const FlAdd& op, const FlBatch& batch) {
  combine_rows(pool, op, batch, [](Floats x, Floats y) INLINE_LAMBDA { return x + y; });
}

void run_multiply(Pool& pool, const FlMultiply& op, const FlBatch& batch) {
  combine_rows(pool, op, batch, [](Floats x, Floats y) INLINE_LAMBDA { return x * y; });
}

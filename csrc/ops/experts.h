// A mixture of experts. Each (row, choice) pair is sorted to its expert, so that only the experts in use are read, and
// each only once. A row's results are then summed in the order of its own choices, whatever else is in the batch.
#pragma once

// The best experts in order, ties to the lower number. Even among NaNs, the choices are distinct and in range.
void run_route(Pool& pool, const FlRoute& op, const FlBatch& batch) {
  const int64_t experts = op.logits.width, chosen = op.out.width / 2;
  for_each_row(pool, rows_of(op.logits, batch), [&](int64_t row) {
    const float* logits = row_of<float>(op.logits, row);
    float *best = row_of<float>(op.out, row), *numbers = best + chosen;
    for (int64_t expert = 0; expert < experts; ++expert) {
      int64_t at = smaller(expert, chosen);
      for (; at > 0 && logits[expert] > best[at - 1]; --at)
        if (at < chosen) best[at] = best[at - 1], numbers[at] = numbers[at - 1];
      if (at < chosen) best[at] = logits[expert], numbers[at] = static_cast<float>(expert);
    }
    const float top = best[0];
    const auto weigh = [&](float logit) { return power_of_two(splat((logit - top) * LOG2_E))[0]; };
    float total = 0;
    for (int64_t at = 0; at < (op.normalize ? chosen : experts); ++at) total += weigh(op.normalize ? best[at] : logits[at]);
    for (int64_t at = 0; at < chosen; ++at)
      best[at] = weigh(best[at]) / total * (op.scales ? op.scales[static_cast<int64_t>(numbers[at])] : 1);
  });
}

class Mixture {
 public:
  Mixture(Pool& pool, const FlExperts& op, int64_t rows)
      : pool_(pool), op_(op), rows_(rows), experts_(op.ups.count), chosen_(op.routes.width / 2) {
    const int64_t pairs = rows * chosen_, inner = op.ups.each->matrix.strips * FL_STRIP / 2;
    const int64_t inner_stride = (round_up(inner * sizeof(Bf16), LINE) / LINE | 1) * LINE;
    const int64_t row_bytes = op.x.stride + inner_stride + op.out.stride;
    uint8_t* memory = pool.reserve_shared(pairs * (row_bytes + sizeof(Pair)) + 2 * (experts_ + 1) * sizeof(int32_t));
    gathered_ = {memory, op.x.stride, op.x.width, 0, 0};
    inner_ = {gathered_.data + pairs * gathered_.stride, inner_stride, inner, 0, 0};
    results_ = {inner_.data + pairs * inner_.stride, op.out.stride, op.out.width, 1, 0};
    pairs_ = reinterpret_cast<Pair*>(memory + pairs * row_bytes);
    starts_ = reinterpret_cast<int32_t*>(pairs_ + pairs);
    first_tasks_ = starts_ + experts_ + 1;
  }

  void run() {
    sort();
    for_each_row(pool_, rows_, [&](int64_t row) {
      for (const Pair* pair = pairs_of(row); pair < pairs_of(row + 1); ++pair)
        __builtin_memcpy(row_of<uint8_t>(gathered_, pair->place), row_of<uint8_t>(op_.x, row), op_.x.stride);
    });
    with_format(op_.ups.each->matrix, [&](auto format) { multiply<decltype(format)>(op_.ups.each, gathered_, inner_); });
    with_format(op_.downs.each->matrix, [&](auto format) { multiply<decltype(format)>(op_.downs.each, inner_, results_); });
    for_each_row(pool_, rows_, [&](int64_t row) { combine(row); });
  }

 private:
  struct Pair {
    int32_t expert, place;
    float weight;
  };

  Pair* pairs_of(int64_t row) const { return pairs_ + row * chosen_; }

  void sort() {
    for (int64_t row = 0; row < rows_; ++row) {
      const float* routes = row_of<float>(op_.routes, row);
      for (int64_t at = 0; at < chosen_; ++at) pairs_of(row)[at] = {static_cast<int32_t>(routes[chosen_ + at]), 0, routes[at]};
    }
    for (int64_t expert = 0; expert <= experts_; ++expert) starts_[expert] = 0;
    for (Pair* pair = pairs_; pair < pairs_of(rows_); ++pair) pair->place = starts_[pair->expert + 1]++;
    for (int64_t expert = 0; expert < experts_; ++expert) starts_[expert + 1] += starts_[expert];
    for (Pair* pair = pairs_; pair < pairs_of(rows_); ++pair) pair->place += starts_[pair->expert];
  }

  // Every expert's product, as one job.
  template <class Format>
  void multiply(const FlProjection* projections, const FlBuffer& in, const FlBuffer& out) {
    const int threads = static_cast<int>(divide_up(pool_.threads(), chosen_));
    const auto with_product = [&](int64_t expert, const auto& use) {
      FlLinear own{in, projections[expert], out, op_.activation, {}};  // a float32 `out` takes no activation
      own.x.data = row_of<uint8_t>(in, starts_[expert]);
      own.out.data = row_of<uint8_t>(out, starts_[expert]);
      use(Product<Format>(own, starts_[expert + 1] - starts_[expert], threads));
    };
    int64_t scratch_bytes = 0;
    first_tasks_[0] = 0;
    for (int64_t expert = 0; expert < experts_; ++expert) {
      first_tasks_[expert + 1] = first_tasks_[expert];
      if (starts_[expert + 1] > starts_[expert])
        with_product(expert, [&](const Product<Format>& product) {
          first_tasks_[expert + 1] += static_cast<int32_t>(product.tasks());
          scratch_bytes = larger(scratch_bytes, product.scratch_bytes());
        });
    }
    run_tasks(pool_, first_tasks_[experts_], scratch_bytes, [&](int64_t task, LinearScratch& scratch) {
      int64_t expert = 0;
      while (first_tasks_[expert + 1] <= task) ++expert;
      with_product(expert, [&](const Product<Format>& product) { product.run(task - first_tasks_[expert], scratch); });
    });
  }

  void combine(int64_t row) const {
    float* out = row_of<float>(op_.out, row);
    for (int64_t at = 0; at < op_.out.width; at += LANES) {
      Floats sum{};
      for (const Pair* pair = pairs_of(row); pair < pairs_of(row + 1); ++pair)
        sum = multiply_add(load<Floats>(row_of<float>(results_, pair->place) + at), splat(pair->weight), sum);
      store(out + at, op_.residual.data ? load<Floats>(row_of<float>(op_.residual, row) + at) + sum : sum);
    }
  }

  Pool& pool_;
  const FlExperts& op_;
  const int64_t rows_, experts_, chosen_;
  FlBuffer gathered_, inner_, results_;  // a row for each pair, sorted by expert
  Pair* pairs_;
  int32_t *starts_, *first_tasks_;  // by expert
};

void run_experts(Pool& pool, const FlExperts& op, const FlBatch& batch) {
  if (const int64_t rows = rows_of(op.x, batch)) Mixture(pool, op, rows).run();
}

// Chooses each row's experts.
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

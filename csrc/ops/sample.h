// Chooses or scores one token for each row of logits, without sorting the vocabulary.
#pragma once
#include "candidates.h"

constexpr int BUCKET = 256;  // tokens whose weights are summed together

// Leaves the k best in `heap`, with the k-th first.
void keep_best(const float* logits, int64_t count, int64_t k, Candidate* heap) {
  for (int64_t token = 0; token < k; ++token) heap[token] = {logits[token], static_cast<int32_t>(token)};
  for (int64_t at = k / 2; at-- > 0;) sift_down(heap, k, at);
  for (int64_t first = k / LANES * LANES; first < count; first += LANES) {
    if (!any_above(load<Floats>(logits + first), splat(heap[0].logit))) continue;
    for (int64_t token = larger(first, k); token < first + LANES; ++token)
      if (logits[token] > heap[0].logit) {
        heap[0] = {logits[token], static_cast<int32_t>(token)};
        sift_down(heap, k, 0);
      }
  }
}

// SplitMix64, as a number in [0, 1).
INLINE double uniform(uint64_t key, uint64_t round) {
  uint64_t bits = key + (round + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return static_cast<double>((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

class RowSampler {
 public:
  // With a pool, each pass over the vocabulary is shared among its threads.
  RowSampler(const FlSample& op, const FlBatch& batch, int64_t row, uint8_t* scratch, Pool* pool)
      : pool_(pool),
        batch_(batch),
        row_(row),
        settings_(batch.sample_rows[row]),
        vocabulary_(op.logits.width),
        count_(round_up(vocabulary_, FL_STRIP)),
        raw_(row_of<float>(op.logits, row)),
        work_(reinterpret_cast<float*>(scratch)),
        heap_(reinterpret_cast<Candidate*>(work_ + count_)),
        buckets_(reinterpret_cast<float*>(heap_ + count_)),
        likelier_(buckets_ + divide_up(count_, BUCKET)) {}

  static size_t scratch_bytes(int64_t vocabulary) { return round_up(vocabulary, BUCKET) * 16; }

  void run() {
    for (int64_t token = vocabulary_; token < count_; ++token) raw_[token] = MINUS_INFINITY;
    if (settings_.mask >= 0 && settings_.mask_logprobs) apply_mask(raw_);
    const int32_t token = settings_.target >= 0 ? settings_.target : choose();
    batch_.out_tokens[row_] = token;
    if (settings_.logprobs >= 0 && token >= 0) report(token);
  }

 private:
  // Calls visit(bucket, its first token, its end). The caller combines the buckets in order, whoever computed them.
  template <class Visit>
  INLINE void for_each_bucket(const Visit& visit) const {
    const int64_t buckets = divide_up(count_, BUCKET), tasks = pool_ ? smaller(pool_->threads(), buckets) : 1;
    const auto body = [&](int64_t task, int) {
      for (int64_t bucket = buckets * task / tasks, end = buckets * (task + 1) / tasks; bucket < end; ++bucket)
        visit(bucket, bucket * BUCKET, smaller((bucket + 1) * BUCKET, count_));
    };
    pool_ ? parallel_for(*pool_, tasks, body) : body(0, 0);
  }

  double total_of(const float* buckets) const {
    double total = 0;
    for (int64_t bucket = 0; bucket < divide_up(count_, BUCKET); ++bucket) total += buckets[bucket];
    return total;
  }

  void apply_mask(float* logits) const {
    const uint32_t* mask = batch_.masks + settings_.mask * divide_up(vocabulary_, 32);
    Words bits;
    UNROLL for (int lane = 0; lane < LANES; ++lane) bits[lane] = 1u << lane;
    for (int64_t at = 0; at < count_; at += LANES)
      store(logits + at, (bits & (mask[at / 32] >> at % 32)) != 0 ? load<Floats>(logits + at) : splat(MINUS_INFINITY));
  }

  const float* edited() {
    const bool masks = settings_.mask >= 0 && !settings_.mask_logprobs;
    if (!masks && settings_.edits == 0) return raw_;
    __builtin_memcpy(work_, raw_, count_ * sizeof(float));
    if (masks) apply_mask(work_);
    for (int64_t index = 0; index < settings_.edits; ++index) {
      const FlLogitEdit& edit = batch_.edits[settings_.first_edit + index];
      const float logit = work_[edit.token] + edit.bias;
      work_[edit.token] = (logit > 0 ? logit / edit.repetition : logit * edit.repetition) - edit.penalty;
    }
    return work_;
  }

  // The token is -1 if nothing is allowed or the logits are not finite.
  Candidate best(const float* logits) const {
    for_each_bucket([&](int64_t bucket, int64_t first, int64_t end) INLINE_LAMBDA {
      Floats tops = splat(MINUS_INFINITY);
      for (int64_t at = first; at < end; at += LANES) {
        const Floats values = load<Floats>(logits + at);
        tops = maximum(tops, values == values ? values : splat(-MINUS_INFINITY));
      }
      buckets_[bucket] = maximum_of(tops);
    });
    Candidate top{MINUS_INFINITY, -1};
    for (int64_t first = 0; first < count_; first += BUCKET)
      if (buckets_[first / BUCKET] > top.logit) top = {buckets_[first / BUCKET], static_cast<int32_t>(first)};
    if (top.token < 0 || top.logit == -MINUS_INFINITY) return {MINUS_INFINITY, -1};
    while (logits[top.token] != top.logit) ++top.token;
    return top;
  }

  int32_t choose() {
    const float* logits = edited();
    const Candidate top = best(logits);
    if (settings_.temperature == 0 || top.token < 0) return top.token;
    float least_logit = MINUS_INFINITY;
    if (settings_.top_k > 0 && settings_.top_k < vocabulary_) {
      keep_best(logits, count_, settings_.top_k, heap_);
      least_logit = heap_[0].logit;
    }
    const float scale = LOG2_E / settings_.temperature, min_p = settings_.min_p;
    for_each_bucket([=, work = work_](int64_t, int64_t first, int64_t end) INLINE_LAMBDA {
      for (int64_t at = first; at < end; at += LANES) {
        const Floats values = load<Floats>(logits + at), weights = power_of_two((values - top.logit) * scale);
        store(work + at, (values >= least_logit) & (weights >= min_p) ? weights : Floats{});
      }
    });
    // Top-p by rejection: a draw stands if the tokens likelier than it weigh less than p.
    // Otherwise the nucleus lies wholly among those tokens, so draw again from them.
    float floor = 0;
    double total = weigh_above(floor);
    const double nucleus = total * settings_.top_p;
    for (uint64_t round = 0;; ++round) {
      const int32_t token = draw(floor, uniform(settings_.key, round) * total);
      if (settings_.top_p >= 1) return token;
      floor = work_[token];
      total = weigh_above(floor);
      if (total < nucleus || total == 0) return token;
    }
  }

  double weigh_above(float floor) {
    for_each_bucket([&](int64_t bucket, int64_t first, int64_t end) INLINE_LAMBDA {
      Floats sums{};
      for (int64_t at = first; at < end; at += LANES) {
        const Floats weights = load<Floats>(work_ + at);
        sums += weights > floor ? weights : Floats{};
      }
      buckets_[bucket] = sum_of(sums);
    });
    return total_of(buckets_);
  }

  // If rounding carries `point` past the end, the last token with any weight is taken.
  int32_t draw(float floor, double point) const {
    int64_t bucket = 0, token = 0;
    double within = point;
    for (int64_t index = 0; index < divide_up(count_, BUCKET) && point >= 0; point -= buckets_[index++])
      if (buckets_[index] > 0) bucket = index, within = point;
    for (int64_t at = bucket * BUCKET; at < smaller((bucket + 1) * BUCKET, count_) && within >= 0; ++at)
      if (work_[at] > floor) token = at, within -= work_[at];
    return static_cast<int32_t>(token);
  }

  void report(int32_t token) {
    const Candidate top = best(raw_);
    if (top.token < 0) {
      batch_.out_tokens[row_] = -1;
      return;
    }
    const float chosen = raw_[token];
    for_each_bucket([&](int64_t bucket, int64_t first, int64_t end) INLINE_LAMBDA {
      Floats sums{};
      Ints likelier{};
      for (int64_t at = first; at < end; at += LANES) {
        const Floats values = load<Floats>(raw_ + at);
        sums += power_of_two((values - top.logit) * LOG2_E);
        likelier -= values > chosen;
      }
      buckets_[bucket] = sum_of(sums);
      likelier_[bucket] = sum_of(__builtin_convertvector(likelier, Floats));
    });
    const float log_total = static_cast<float>(__builtin_log(total_of(buckets_)));
    batch_.out_logprobs[row_] = chosen - top.logit - log_total;
    batch_.out_ranks[row_] = 1 + static_cast<int32_t>(total_of(likelier_));
    if (settings_.logprobs == 0) return;
    keep_best(raw_, count_, settings_.logprobs, heap_);
    for (int64_t size = settings_.logprobs; size-- > 0;) {
      batch_.out_top_tokens[row_ * batch_.top_width + size] = heap_[0].token;
      batch_.out_top_logprobs[row_ * batch_.top_width + size] = heap_[0].logit - top.logit - log_total;
      heap_[0] = heap_[size];
      sift_down(heap_, size, 0);
    }
  }

  Pool* const pool_;
  const FlBatch& batch_;
  const int64_t row_;
  const FlSampleRow& settings_;
  const int64_t vocabulary_, count_;
  float* const raw_;
  float* const work_;
  Candidate* const heap_;
  float* const buckets_;   // a pass's result for each bucket
  float* const likelier_;  // and how many of its tokens beat the chosen one
};

void run_sample(Pool& pool, const FlSample& op, const FlBatch& batch) {
  pool.reserve_private(RowSampler::scratch_bytes(op.logits.width));
  if (batch.selected_count == 1 && op.logits.width * int64_t{sizeof(float)} >= HAND_OFF_BYTES)
    return RowSampler(op, batch, 0, pool.private_scratch(0), &pool).run();
  parallel_for(pool, batch.selected_count,
               [&](int64_t row, int thread) { RowSampler(op, batch, row, pool.private_scratch(thread), nullptr).run(); });
}

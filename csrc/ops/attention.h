// Attention over the paged cache. Keys are cut into spans at fixed absolute positions. Each span yields
// a partial result that owes nothing to the others, and those merge in order, so a query's output has the same
// bits whether it runs alone or among many, and whether one thread takes all its spans or each takes one.
#pragma once

constexpr int SPAN = 512;
constexpr int SPAN_BLOCKS = SPAN / BLOCK;
constexpr int QUERY_ROWS = 96;  // about how many (token, head) rows a task holds

// The queries of consecutive tokens that share one key head.
struct QueryGroup {
  Run run;
  int64_t kv_head;
  int64_t length;         // of its whole sequence
  int64_t first_partial;  // where its spans' results go, when spans are separate tasks
};

INLINE int64_t group_of(const FlAttention& op) { return op.queries.width / (op.cache.heads * op.cache.dim); }

// A row of results: `padded` unnormalized outputs, then the top score (in powers of two) and the sum of weights.
class Attender {
 public:
  Attender(const FlAttention& op, const QueryGroup& queries)
      : op_(op),
        cache_(op.cache),
        run_(queries.run),
        kv_head_(queries.kv_head),
        length_(queries.length),
        padded_(padded_dim(cache_)),
        group_(group_of(op)),
        rows_(run_.count * group_) {}

  static int64_t result_width(const FlCache& cache) { return padded_dim(cache) + FL_STRIP; }
  int64_t rows() const { return rows_; }
  int64_t first_span() const { return first_key(0) / SPAN; }
  int64_t spans() const { return divide_up(end_key(rows_ - 1), SPAN) - first_span(); }

  void stage(Input* queries) const {
    for (int64_t row = 0; row < rows_; ++row)
      for (int64_t at = 0; at < cache_.dim; at += LINE / sizeof(Bf16)) {
        prefetch(address_of(head_of(op_.queries, row) + at));
        prefetch(address_of(head_of(op_.out, row) + at));
      }
    for (int64_t row = 0; row < rows_; ++row, queries += padded_) {
      stage_inputs(queries, head_of(op_.queries, row), cache_.dim);
      for (int64_t at = cache_.dim; at < padded_; ++at) queries[at] = 0;
    }
  }

  // Computes rows [first, first + count) over one span. `next` is what to prefetch, as a distance from each block.
  void attend(const Input* queries, int64_t first, int64_t count, int64_t span, bool goes_on, float* results) const {
    const int64_t width = result_width(cache_);
    const int64_t begin = larger(span * SPAN, first_key(first)) / BLOCK;
    const int64_t end = divide_up(smaller((span + 1) * SPAN, end_key(first + count - 1)), BLOCK);
    if (begin >= end) {
      for (int64_t row = 0; row < count; ++row) results[row * width + padded_ + 1] = 0;
      return;
    }
    const int64_t blocks = end - begin, last_block = (end_key(rows_ - 1) - 1) / BLOCK;
    const uint8_t* keys[SPAN_BLOCKS];
    const uint8_t* next_keys[SPAN_BLOCKS];  // those needed next: the next span's, or else the next head's
    for (int64_t block = 0; block < blocks; ++block) {
      keys[block] = keys_of(cache_, run_.table[begin + block], kv_head_);
      const int64_t later = begin + block + SPAN_BLOCKS;
      next_keys[block] = goes_on && later <= last_block ? keys_of(cache_, run_.table[later], kv_head_)
                                                        : keys[block] + 2 * key_bytes(cache_);
    }
    alignas(64) float scores[TILE_ROWS][SPAN];
    alignas(64) Input weights[TILE_ROWS][SPAN];
    for_each_tile<TILE_ROWS>(count, blocks, [&](auto height, auto strips, int64_t block) INLINE_LAMBDA {
      score<decltype(height)::value, decltype(strips)::value>(queries + first * padded_, keys + block, first == 0,
                                                              scores[0] + block * BLOCK);
    });
    for (int64_t row = 0; row < count; ++row)
      hide(scores[row], blocks * BLOCK, first_key(first + row) - begin * BLOCK, end_key(first + row) - begin * BLOCK);
    with_constant<TILE_ROWS>(count, [&](auto height) INLINE_LAMBDA {
      soften<decltype(height)::value>(scores[0], blocks * BLOCK, weights[0], results + padded_);
    });
    for_each_tile<TILE_ROWS>(count, padded_ / FL_STRIP, [&](auto height, auto strips, int64_t strip) INLINE_LAMBDA {
      mix<decltype(height)::value, decltype(strips)::value>(weights[0], keys, first == 0 ? next_keys : nullptr, blocks,
                                                            strip, results);
    });
  }

  void merge(float* total, const float* part) const {
    const float part_top = part[padded_], part_sum = part[padded_ + 1];
    if (part_sum == 0) return;
    if (total[padded_ + 1] == 0) {
      for (int64_t at = 0; at < padded_; at += LANES) store(total + at, load<Floats>(part + at));
      total[padded_] = part_top;
      total[padded_ + 1] = part_sum;
      return;
    }
    const float top = total[padded_] > part_top ? total[padded_] : part_top;
    const Floats keep = power_of_two(splat(total[padded_] - top)), add = power_of_two(splat(part_top - top));
    for (int64_t at = 0; at < padded_; at += LANES)
      store(total + at, multiply_add(load<Floats>(total + at), keep, load<Floats>(part + at) * add));
    total[padded_] = top;
    total[padded_ + 1] = total[padded_ + 1] * keep[0] + part_sum * add[0];
  }

  void clear(float* total) const { total[padded_ + 1] = 0; }

  void emit(int64_t row, const float* total) const {
    alignas(64) Bf16 rounded[FL_MAX_HEAD_DIM];
    float sum = total[padded_ + 1];
    if (op_.sinks) sum += power_of_two(minimum(splat(op_.sinks[kv_head_ * group_ + row % group_] * LOG2_E - total[padded_]), splat(126)))[0];
    const float scale = 1 / sum;
    for (int64_t at = 0; at < padded_; at += LANES) store_values(rounded + at, load<Floats>(total + at) * scale);
    copy_bf16(head_of(op_.out, row), rounded, cache_.dim);
    if (kv_head_ == 0 && row % group_ == 0) Row(op_.out, run_.row + row / group_).pad();
  }

 private:
  int64_t end_key(int64_t row) const {
    return op_.causal ? run_.position + static_cast<uint32_t>(row) / static_cast<uint32_t>(group_) + 1 : length_;
  }
  int64_t first_key(int64_t row) const { return cache_.window ? larger(0, end_key(row) - cache_.window) : 0; }

  Bf16* head_of(const FlBuffer& buffer, int64_t row) const {
    return row_of<Bf16>(buffer, run_.row + row / group_) + (kv_head_ * group_ + row % group_) * cache_.dim;
  }

  template <int ROWS, int STRIPS>
  __attribute__((noinline)) void score(const Input* queries, const uint8_t* const* keys, bool fetches, float* scores) const {
    Tile<ROWS, STRIPS> tile;
    const uint8_t* strips[STRIPS];
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) strips[strip] = keys[strip];
    tile.clear();
    // Each block's values are fetched in turn, over its share of the depth.
    const int64_t share = round_up(divide_up(padded_, STRIPS), 2);
    for (int64_t at = 0, block = 0; at < padded_; at += share, ++block) {
      Ahead ahead{address_of(keys[block]) + (fetches ? key_bytes(cache_) : 0), fetches ? LINE : 0};
      tile.template multiply<Bf16Weights, LINE>(queries + at, padded_, strips, smaller(share, padded_ - at), ahead);
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) strips[strip] += strip_bytes<Bf16Weights>(share);
    }
    tile.write(scores, SPAN);
  }

  // Leaves only the scores in [begin, end) of the `count`.
  static INLINE void hide(float* scores, int64_t count, int64_t begin, int64_t end) {
    begin = smaller(larger(begin, 0), count);
    end = smaller(larger(end, begin), count);
    for (int64_t at = 0; at < begin; ++at) scores[at] = MINUS_INFINITY;
    Ints lanes;
    UNROLL for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
    for (int64_t at = end / LANES * LANES; at < count; at += LANES)
      store(scores + at, lanes < static_cast<int32_t>(end - at) ? load<Floats>(scores + at) : splat(MINUS_INFINITY));
  }

  // Turns scores into weights. The rows go side by side, so that each hides the others' latency.
  template <int ROWS>
  __attribute__((noinline)) void soften(const float* scores, int64_t count, Input* weights, float* top_and_sum) const {
    const float scale = static_cast<float>(LOG2_E * op_.scale);
    Floats tops[ROWS], sums[ROWS] = {};
    UNROLL for (int row = 0; row < ROWS; ++row) tops[row] = splat(-1e30f);
    for (int64_t at = 0; at < count; at += LANES)
      UNROLL for (int row = 0; row < ROWS; ++row) tops[row] = maximum(tops[row], load<Floats>(scores + row * SPAN + at));
    UNROLL for (int row = 0; row < ROWS; ++row) tops[row] = splat(-maximum_of(tops[row]) * scale);
    for (int64_t at = 0; at < count; at += LANES)
      UNROLL for (int row = 0; row < ROWS; ++row) {
        const Floats exponent = multiply_add(load<Floats>(scores + row * SPAN + at), splat(scale), tops[row]);
        const Floats weight = power_of_two<Precision::BF16>(exponent);
        sums[row] += weight;
        store_values(weights + row * SPAN + at, weight);
      }
    UNROLL for (int row = 0; row < ROWS; ++row, top_and_sum += result_width(cache_)) {
      top_and_sum[0] = -tops[row][0];
      top_and_sum[1] = sum_of(sums[row]);
    }
  }

  template <int ROWS, int STRIPS>
  __attribute__((noinline)) void mix(const Input* weights, const uint8_t* const* keys, const uint8_t* const* next_keys,
                                     int64_t blocks, int64_t first_strip, float* results) const {
    Tile<ROWS, STRIPS> tile;
    tile.clear();
    const int64_t offset = key_bytes(cache_) + first_strip * VALUE_STRIP_BYTES;
    for (int64_t block = 0; block < blocks; ++block) {
      const uint8_t* strips[STRIPS];
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) strips[strip] = keys[block] + offset + strip * VALUE_STRIP_BYTES;
      Ahead ahead{address_of(next_keys ? next_keys[block] + first_strip * VALUE_STRIP_BYTES : strips[0]), LINE};
      tile.template multiply<Bf16Weights, LINE>(weights + block * BLOCK, SPAN, strips, BLOCK, ahead);
    }
    tile.write(results + first_strip * FL_STRIP, result_width(cache_));
  }

  const FlAttention& op_;
  const FlCache& cache_;
  const Run run_;
  const int64_t kv_head_, length_, padded_, group_, rows_;
};

// One task for each group of queries, over all its spans.
void attend_whole(Pool& pool, const FlAttention& op, const QueryGroup* groups, int64_t count) {
  const int64_t width = Attender::result_width(op.cache);
  parallel_for(pool, count, [&](int64_t task, int thread) {
    const Attender attender(op, groups[task]);
    const int64_t rows = attender.rows(), first_span = attender.first_span(), end_span = first_span + attender.spans();
    float* parts = reinterpret_cast<float*>(pool.private_scratch(thread));
    float* totals = parts + TILE_ROWS * width;
    Input* queries = reinterpret_cast<Input*>(totals + rows * width);
    attender.stage(queries);
    for (int64_t row = 0; row < rows; ++row) attender.clear(totals + row * width);
    for (int64_t span = first_span; span < end_span; ++span)
      for (int64_t first = 0; first < rows; first += TILE_ROWS) {
        const int64_t height = smaller(TILE_ROWS, rows - first);
        attender.attend(queries, first, height, span, true, parts);
        for (int64_t row = 0; row < height; ++row) attender.merge(totals + (first + row) * width, parts + row * width);
      }
    for (int64_t row = 0; row < rows; ++row) attender.emit(row, totals + row * width);
  });
}

// One task for each span of each group, for when there are too few groups to keep the threads busy.
void attend_split(Pool& pool, const FlAttention& op, const QueryGroup* groups, int64_t count, int64_t spans, float* parts) {
  const int64_t width = Attender::result_width(op.cache);
  parallel_for(pool, count * spans, [&](int64_t task, int thread) {
    const QueryGroup& group = groups[task % count];
    const Attender attender(op, group);
    const int64_t span = task / count, rows = attender.rows();
    if (span >= attender.spans()) return;
    Input* queries = reinterpret_cast<Input*>(pool.private_scratch(thread));
    attender.stage(queries);
    for (int64_t first = 0; first < rows; first += TILE_ROWS)
      attender.attend(queries, first, smaller(TILE_ROWS, rows - first), attender.first_span() + span, false,
                      parts + (group.first_partial + span * rows + first) * width);
  });
  parallel_for(pool, count, [&](int64_t task, int thread) {
    const Attender attender(op, groups[task]);
    float* total = reinterpret_cast<float*>(pool.private_scratch(thread));
    for (int64_t row = 0; row < attender.rows(); ++row) {
      attender.clear(total);
      for (int64_t span = 0; span < attender.spans(); ++span)
        attender.merge(total, parts + (groups[task].first_partial + span * attender.rows() + row) * width);
      attender.emit(row, total);
    }
  });
}

void run_attention(Pool& pool, const FlAttention& op, const FlBatch& batch) {
  const int64_t group = group_of(op), tokens = larger(1, QUERY_ROWS / group);
  const int64_t width = Attender::result_width(op.cache);
  int64_t count = 0, partials = 0, spans = 0, rows = 0;
  // Heads in turn, so that equal shares of the tasks are equal shares of a causal triangle.
  const auto survey = [&](QueryGroup* groups) {
    count = partials = 0;
    for (int64_t sequence = 0; sequence < batch.sequence_count; ++sequence)
      for (int64_t head = 0; head < op.cache.heads; ++head)
        for_each_run(batch, op.cache, sequence, tokens, [&](const Run& run) {
          const int64_t length = batch.computed[sequence] + batch.starts[sequence + 1] - batch.starts[sequence];
          const QueryGroup queries{run, head, length, partials};
          const Attender attender(op, queries);
          if (groups) groups[count] = queries;
          ++count;
          partials += attender.spans() * attender.rows();
          spans = larger(spans, attender.spans());
          rows = larger(rows, attender.rows());
        });
  };
  survey(nullptr);
  const bool splits = pool.threads() > 1 && spans > 1 && count <= 4 * pool.threads() && rows <= QUERY_ROWS / 2 &&
                      partials * width * 4 <= int64_t{FL_SPLIT_BYTES_PER_THREAD} * pool.threads();
  const int64_t list_bytes = round_up(count * sizeof(QueryGroup), 64);
  uint8_t* shared = pool.reserve_shared(list_bytes + (splits ? partials * width * sizeof(float) : 0));
  pool.reserve_private((TILE_ROWS + 2 * rows) * width * sizeof(float));
  QueryGroup* groups = reinterpret_cast<QueryGroup*>(shared);
  survey(groups);
  if (splits)
    attend_split(pool, op, groups, count, spans, reinterpret_cast<float*>(shared + list_bytes));
  else
    attend_whole(pool, op, groups, count);
}

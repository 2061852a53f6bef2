// Attention over the paged cache. Keys are cut into spans at fixed absolute positions. Each span yields
// a partial result that owes nothing to the others, and those merge in order, so a query's output has the same
// bits whether it runs alone or among many, and whether one thread takes all its spans or each takes one.
#pragma once

constexpr int SPAN = 512;
constexpr int SPAN_BLOCKS = SPAN / BLOCK;
constexpr int FP8_TILE_ROWS = TILE_ROWS < 4 ? TILE_ROWS : 4;  // a tile that decodes FP8 needs registers for that

// The queries of consecutive tokens that share one key head.
struct QueryGroup {
  Run run;
  int64_t kv_head;
  int64_t length;         // of its whole sequence
  int64_t first_partial;  // where its spans' results go, when spans are separate tasks
};

INLINE int64_t group_of(const FlAttention& op) { return op.queries.width / (op.cache.heads * op.cache.dim); }

// One head's blocks in one span, as a tile reads them.
struct SpanBlocks {
  int64_t begin, count;  // in the sequence's table
  bool is_fp8;
  int64_t key_bytes;
  const uint8_t* keys[SPAN_BLOCKS];
  const uint8_t* next[SPAN_BLOCKS];  // for each block, one to prefetch
};

// What a tile prefetches as it goes: from `offset` in each of these blocks, `pace` bytes for each line that it reads.
struct Fetch {
  const uint8_t* const* blocks;
  int64_t offset, pace;
};

// A row of results: `padded` unnormalized outputs, then the top score (in powers of two) and the sum of weights.
class Attender {
 public:
  // It computes one of `slices` parts of each output, in whole strips.
  Attender(const FlAttention& op, const QueryGroup& queries, int64_t slice = 0, int64_t slices = 1)
      : op_(op),
        cache_(op.cache),
        run_(queries.run),
        kv_head_(queries.kv_head),
        length_(queries.length),
        padded_(padded_dim(cache_)),
        group_(group_of(op)),
        rows_(run_.count * group_),
        first_column_(padded_ / FL_STRIP * slice / slices * FL_STRIP),
        end_column_(padded_ / FL_STRIP * (slice + 1) / slices * FL_STRIP),
        gain_(cache_.is_fp8 ? Fp8::GAIN : 1) {}

  static int64_t result_width(const FlCache& cache) { return padded_dim(cache) + FL_STRIP; }
  int64_t rows() const { return rows_; }
  int64_t first_block() const { return first_key(0) / BLOCK; }
  int64_t end_block() const { return divide_up(end_key(rows_ - 1), BLOCK); }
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

  // What comes next is the next span if this task `goes_on` to it, and else the next head.
  SpanBlocks locate(int64_t span, bool goes_on) const {
    SpanBlocks found;
    const int64_t end = end_block();
    found.begin = larger(span * SPAN_BLOCKS, first_block());
    found.count = smaller((span + 1) * SPAN_BLOCKS, end) - found.begin;
    found.is_fp8 = cache_.is_fp8, found.key_bytes = key_bytes(cache_);
    for (int64_t block = 0; block < found.count; ++block) {
      found.keys[block] = keys_of(cache_, run_.table[found.begin + block], kv_head_);
      const int64_t later = found.begin + block + SPAN_BLOCKS;
      found.next[block] = goes_on && later < end ? keys_of(cache_, run_.table[later], kv_head_) : found.keys[block] + 2 * found.key_bytes;
    }
    return found;
  }

  static int64_t widened_bytes(const FlCache& cache) { return SPAN_BLOCKS * 4 * key_bytes(cache); }

  // Decodes FP8 blocks into `room`, for many rows to share. That is exact, so it changes no result.
  static void widen(SpanBlocks& blocks, uint8_t* room) {
    constexpr int UNIT_BYTES = strip_bytes<Fp8>(Fp8::DEPTH);
    for (int64_t block = 0; block < blocks.count; ++block, room += 4 * blocks.key_bytes) {
      for (int64_t at = 0; at < 2 * blocks.key_bytes; at += UNIT_BYTES)
        UNROLL for (int part = 0; part < PARTS; ++part) {
          Operand steps[Fp8::DEPTH / STEP_DEPTH];
          Fp8::decode(blocks.keys[block] + at + part * UNIT_BYTES / PARTS, steps);
          UNROLL for (int pair = 0; pair < Fp8::DEPTH; pair += 2)
            store_bf16_pairs(room + 2 * at + pair / 2 * LINE + part * LANES * 4, steps + pair / STEP_DEPTH);
        }
      blocks.keys[block] = room;
    }
    blocks.is_fp8 = false, blocks.key_bytes *= 2;
  }

  // Calls visit(first row, rows) for each tile.
  template <class Visit>
  INLINE void for_each_height(const SpanBlocks& blocks, const Visit& visit) const {
    const int64_t most = blocks.is_fp8 ? FP8_TILE_ROWS : TILE_ROWS;
    for (int64_t first = 0; first < rows_; first += most) visit(first, smaller(most, rows_ - first));
  }

  // A tile's scores against `count` of the blocks, from number `from` on. Rows of scores are SPAN apart.
  void score(const Input* queries, int64_t height, const SpanBlocks& blocks, int64_t from, int64_t count, Fetch fetch, float* scores) const {
    with_tiles(blocks, height, count, [&](auto format, auto rows, auto strips, int64_t block) INLINE_LAMBDA {
      score_tile<decltype(format), decltype(rows)::value, decltype(strips)::value>(
          queries, blocks.keys + from + block, {fetch.blocks + from + block, fetch.offset, fetch.pace}, scores + block * BLOCK);
    });
  }

  // Computes rows [first, first + height) over one span, from the queries or else from `scored`, their scores.
  void attend(const Input* queries, const float* scored, int64_t first, int64_t height, const SpanBlocks& blocks, float* results) const {
    const int64_t begin = larger(blocks.begin, first_key(first) / BLOCK), from = begin - blocks.begin;
    const int64_t count = smaller(blocks.begin + blocks.count, divide_up(end_key(first + height - 1), BLOCK)) - begin;
    if (count <= 0) {
      for (int64_t row = 0; row < height; ++row) results[row * result_width(cache_) + padded_ + 1] = 0;
      return;
    }
    alignas(64) float scores[TILE_ROWS][SPAN];
    alignas(64) Input weights[TILE_ROWS][SPAN];
    // The first tile fetches the values while it scores.
    const Fetch values{blocks.keys, first == 0 ? blocks.key_bytes : 0, first == 0 ? LINE : 0};
    if (!scored) score(queries + first * padded_, height, blocks, from, count, values, scores[0]);
    for (int64_t row = 0; row < height; ++row) {
      if (scored) __builtin_memcpy(scores[row], scored + (first + row) * SPAN + from * BLOCK, count * BLOCK * sizeof(float));
      hide(scores[row], count * BLOCK, first_key(first + row) - begin * BLOCK, end_key(first + row) - begin * BLOCK);
    }
    with_constant<TILE_ROWS>(height, [&](auto rows) INLINE_LAMBDA {
      soften<decltype(rows)::value>(scores[0], count * BLOCK, weights[0], results + padded_);
    });
    // One tile has time to fetch only the next keys. Several share out the next keys and values, so none of them waits.
    const int64_t tiles = divide_up(rows_, blocks.is_fp8 ? FP8_TILE_ROWS : TILE_ROWS);
    const int64_t pace = smaller(LINE, divide_up(2 * LINE * key_bytes(cache_), tiles * blocks.key_bytes));
    const int64_t tile = first / (blocks.is_fp8 ? FP8_TILE_ROWS : TILE_ROWS);
    const Fetch next = scored ? Fetch{blocks.keys + from, blocks.key_bytes, LINE} : Fetch{blocks.next + from, tile * blocks.key_bytes * pace / LINE, pace};
    with_tiles(blocks, height, (end_column_ - first_column_) / FL_STRIP, [&](auto format, auto rows, auto strips, int64_t strip) INLINE_LAMBDA {
      mix<decltype(format), decltype(rows)::value, decltype(strips)::value>(weights[0], blocks.keys + from, count, next,
                                                                            first_column_ / FL_STRIP + strip, results);
    });
  }

  void merge(float* total, const float* part) const {
    const float part_top = part[padded_], part_sum = part[padded_ + 1];
    if (part_sum == 0) return;
    if (total[padded_ + 1] == 0) {
      for (int64_t at = first_column_; at < end_column_; at += LANES) store(total + at, load<Floats>(part + at));
      total[padded_] = part_top;
      total[padded_ + 1] = part_sum;
      return;
    }
    const float top = total[padded_] > part_top ? total[padded_] : part_top;
    const Floats keep = power_of_two(splat(total[padded_] - top)), add = power_of_two(splat(part_top - top));
    for (int64_t at = first_column_; at < end_column_; at += LANES)
      store(total + at, multiply_add(load<Floats>(total + at), keep, load<Floats>(part + at) * add));
    total[padded_] = top;
    total[padded_ + 1] = total[padded_ + 1] * keep[0] + part_sum * add[0];
  }

  void clear(float* total) const { total[padded_ + 1] = 0; }

  void emit(int64_t row, const float* total) const {
    alignas(64) Bf16 rounded[FL_MAX_HEAD_DIM];
    float sum = total[padded_ + 1];
    if (op_.sinks) sum += power_of_two(minimum(splat(op_.sinks[kv_head_ * group_ + row % group_] * LOG2_E - total[padded_]), splat(126)))[0];
    const float scale = gain_ / sum;
    for (int64_t at = first_column_; at < end_column_; at += LANES) store_values(rounded + at, load<Floats>(total + at) * scale);
    copy_bf16(head_of(op_.out, row) + first_column_, rounded + first_column_, smaller(end_column_, cache_.dim) - first_column_);
    if (kv_head_ == 0 && first_column_ == 0 && row % group_ == 0) Row(op_.out, run_.row + row / group_).pad();
  }

 private:
  int64_t position(int64_t row) const { return run_.position + static_cast<uint32_t>(row) / static_cast<uint32_t>(group_); }
  int64_t end_key(int64_t row) const {
    return op_.causal ? position(row) + 1 : cache_.window ? smaller(length_, position(row) + cache_.window) : length_;
  }
  int64_t first_key(int64_t row) const { return cache_.window ? larger(0, position(row) + 1 - cache_.window) : 0; }

  Bf16* head_of(const FlBuffer& buffer, int64_t row) const {
    return row_of<Bf16>(buffer, run_.row + row / group_) + (kv_head_ * group_ + row % group_) * cache_.dim;
  }

  template <class Body>
  static INLINE void with_tiles(const SpanBlocks& blocks, int64_t height, int64_t strips, const Body& body) {
    if (blocks.is_fp8)
      for_each_tile<FP8_TILE_ROWS>(height, strips, [&](auto rows, auto width, int64_t at) INLINE_LAMBDA { body(Fp8{}, rows, width, at); });
    else
      for_each_tile<TILE_ROWS>(height, strips, [&](auto rows, auto width, int64_t at) INLINE_LAMBDA { body(Bf16Weights{}, rows, width, at); });
  }

  template <class Format, int ROWS, int STRIPS>
  __attribute__((noinline)) void score_tile(const Input* queries, const uint8_t* const* keys, Fetch fetch, float* scores) const {
    Tile<ROWS, STRIPS> tile;
    const uint8_t* strips[STRIPS];
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) strips[strip] = keys[strip];
    tile.clear();
    // Each block has its turn at prefetching, over its share of the depth.
    const int64_t share = round_up(divide_up(padded_, STRIPS), LINE / strip_bytes<Format>(1));
    for (int64_t at = 0, block = 0; at < padded_; at += share, ++block) {
      Ahead ahead{address_of(fetch.blocks[block]) + fetch.offset, fetch.pace};
      tile.template multiply<Format, LINE>(queries + at, padded_, strips, smaller(share, padded_ - at), ahead);
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) strips[strip] += strip_bytes<Format>(share);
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
    const float scale = static_cast<float>(LOG2_E * op_.scale) * gain_;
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

  template <class Format, int ROWS, int STRIPS>
  __attribute__((noinline)) void mix(const Input* weights, const uint8_t* const* keys, int64_t blocks, Fetch fetch,
                                     int64_t first_strip, float* results) const {
    constexpr int64_t STRIP_BYTES = strip_bytes<Format>(BLOCK);
    Tile<ROWS, STRIPS> tile;
    tile.clear();
    const int64_t offset = strip_bytes<Format>(padded_) + first_strip * STRIP_BYTES;
    fetch.offset += first_strip * (STRIP_BYTES / LINE) * fetch.pace;
    for (int64_t block = 0; block < blocks; ++block) {
      const uint8_t* strips[STRIPS];
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) strips[strip] = keys[block] + offset + strip * STRIP_BYTES;
      Ahead ahead{address_of(fetch.blocks[block]) + fetch.offset, fetch.pace};
      tile.template multiply<Format, LINE>(weights + block * BLOCK, SPAN, strips, BLOCK, ahead);
    }
    tile.write(results + first_strip * FL_STRIP, result_width(cache_));
  }

  const FlAttention& op_;
  const FlCache& cache_;
  const Run run_;
  const int64_t kv_head_, length_, padded_, group_, rows_, first_column_, end_column_;
  const float gain_;  // what decoded keys and values lack, a power of two
};

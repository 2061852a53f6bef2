// Three ways to share attention among threads. All do the same arithmetic on each output, in the same order.
#pragma once

constexpr int QUERY_ROWS = 96;  // about how many (token, head) rows a task holds
constexpr int SPLIT_ROWS = 48;  // groups with more rows than this stay whole

// A task's part of the private scratch.
struct AttentionScratch {
  float *parts, *totals;
  Input* queries;
  uint8_t* widened;

  AttentionScratch(const FlCache& cache, int64_t rows, uint8_t* memory) {
    const int64_t width = Attender::result_width(cache);
    parts = reinterpret_cast<float*>(memory);
    totals = parts + TILE_ROWS * width;
    queries = reinterpret_cast<Input*>(totals + rows * width);
    widened = reinterpret_cast<uint8_t*>(totals + 2 * rows * width);
  }

  static bool widens(const FlCache& cache, int64_t rows) { return cache.is_fp8 && rows > 2 * FP8_TILE_ROWS; }

  static int64_t bytes(const FlCache& cache, int64_t rows) {
    return (TILE_ROWS + 2 * rows) * Attender::result_width(cache) * sizeof(float) + widens(cache, rows) * Attender::widened_bytes(cache);
  }
};

// One task for each slice of each group of queries, over all its spans. `scored` has the scores, or is null.
void attend_whole(Pool& pool, const FlAttention& op, const QueryGroup* groups, int64_t count, int64_t slices, const float* scored) {
  const int64_t width = Attender::result_width(op.cache);
  parallel_for(pool, count * slices, [&](int64_t task, int thread) {
    const QueryGroup& group = groups[task / slices];
    const Attender attender(op, group, task % slices, slices);
    const int64_t rows = attender.rows();
    const AttentionScratch own(op.cache, rows, pool.private_scratch(thread));
    if (!scored) attender.stage(own.queries);
    for (int64_t row = 0; row < rows; ++row) attender.clear(own.totals + row * width);
    for (int64_t span = 0; span < attender.spans(); ++span) {
      SpanBlocks blocks = attender.locate(attender.first_span() + span, true);
      if (!scored && own.widens(op.cache, rows)) Attender::widen(blocks, own.widened);
      const float* scores = scored ? scored + (group.first_partial + span * rows) * SPAN : nullptr;
      attender.for_each_height(blocks, [&](int64_t first, int64_t height) {
        attender.attend(own.queries, scores, first, height, blocks, own.parts);
        for (int64_t row = 0; row < height; ++row) attender.merge(own.totals + (first + row) * width, own.parts + row * width);
      });
    }
    for (int64_t row = 0; row < rows; ++row) attender.emit(row, own.totals + row * width);
  });
}

// One task for each span of each group, for when there are too few groups to keep the threads busy.
void attend_by_spans(Pool& pool, const FlAttention& op, const QueryGroup* groups, int64_t count, int64_t spans, int64_t slices, float* parts) {
  const int64_t width = Attender::result_width(op.cache);
  parallel_for(pool, count * spans, [&](int64_t task, int thread) {
    const QueryGroup& group = groups[task % count];
    const Attender attender(op, group);
    const int64_t span = task / count, rows = attender.rows();
    if (span >= attender.spans()) return;
    const AttentionScratch own(op.cache, rows, pool.private_scratch(thread));
    attender.stage(own.queries);
    SpanBlocks blocks = attender.locate(attender.first_span() + span, false);
    if (own.widens(op.cache, rows)) Attender::widen(blocks, own.widened);
    attender.for_each_height(blocks, [&](int64_t first, int64_t height) {
      attender.attend(own.queries, nullptr, first, height, blocks, parts + (group.first_partial + span * rows + first) * width);
    });
  });
  parallel_for(pool, count * slices, [&](int64_t task, int thread) {
    const QueryGroup& group = groups[task / slices];
    const Attender attender(op, group, task % slices, slices);
    float* total = reinterpret_cast<float*>(pool.private_scratch(thread));
    for (int64_t row = 0; row < attender.rows(); ++row) {
      attender.clear(total);
      for (int64_t span = 0; span < attender.spans(); ++span)
        attender.merge(total, parts + (group.first_partial + span * attender.rows() + row) * width);
      attender.emit(row, total);
    }
  });
}

// For when even spans are too few. A score needs only its own key, and an output only its own column of the values,
// so one job cuts the keys into `pieces` and the next cuts the columns into slices. No byte of the cache is read twice.
void attend_by_slices(Pool& pool, const FlAttention& op, const QueryGroup* groups, int64_t count, int64_t pieces, int64_t slices, float* scored) {
  parallel_for(pool, count * pieces, [&](int64_t task, int thread) {
    const QueryGroup& group = groups[task / pieces];
    const Attender attender(op, group);
    const int64_t rows = attender.rows(), all = attender.end_block() - attender.first_block(), piece = task % pieces;
    const int64_t end = attender.first_block() + all * (piece + 1) / pieces;
    const AttentionScratch own(op.cache, rows, pool.private_scratch(thread));
    attender.stage(own.queries);
    for (int64_t block = attender.first_block() + all * piece / pieces, taken; block < end; block += taken) {
      const int64_t span = block / SPAN_BLOCKS;
      const SpanBlocks blocks = attender.locate(span, false);
      const int64_t from = block - blocks.begin;
      taken = smaller(end - block, blocks.count - from);
      float* scores = scored + (group.first_partial + (span - attender.first_span()) * rows) * SPAN + from * BLOCK;
      attender.for_each_height(blocks, [&](int64_t first, int64_t height) {
        attender.score(own.queries + first * padded_dim(op.cache), height, blocks, from, taken, {blocks.keys, 0, LINE}, scores + first * SPAN);
      });
    }
  });
  attend_whole(pool, op, groups, count, slices, scored);
}

void run_attention(Pool& pool, const FlAttention& op, const FlBatch& batch) {
  const int64_t tokens = larger(1, QUERY_ROWS / group_of(op)), threads = pool.threads();
  int64_t count = 0, partials = 0, spans = 0, rows = 0, blocks = 0;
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
          blocks = larger(blocks, attender.end_block() - attender.first_block());
        });
  };
  survey(nullptr);
  if (count == 0) return;
  const int64_t each = larger(1, threads / count), slices = smaller(each, padded_dim(op.cache) / FL_STRIP);
  const auto busy_percent = [&](int64_t tasks) { return 100 * tasks / round_up(tasks, threads); };
  const auto fits = [&](int64_t bytes) { return rows <= SPLIT_ROWS && bytes <= FL_SPLIT_BYTES_PER_THREAD * threads; };
  const int64_t score_bytes = partials * SPAN * sizeof(float), part_bytes = partials * Attender::result_width(op.cache) * sizeof(float);
  const bool by_slices = slices > 1 && busy_percent(count * spans) < smaller(80, busy_percent(count * slices)) && fits(score_bytes) &&
                         count * blocks * 2 * key_bytes(op.cache) >= HAND_OFF_BYTES;
  const bool by_spans = threads > 1 && spans > 1 && count <= 4 * threads && fits(part_bytes);
  const int64_t list_bytes = round_up(count * sizeof(QueryGroup), 64);
  uint8_t* shared = pool.reserve_shared(list_bytes + (by_slices ? score_bytes : by_spans ? part_bytes : 0));
  pool.reserve_private(AttentionScratch::bytes(op.cache, rows));
  QueryGroup* groups = reinterpret_cast<QueryGroup*>(shared);
  float* between = reinterpret_cast<float*>(shared + list_bytes);
  survey(groups);
  if (by_slices)
    attend_by_slices(pool, op, groups, count, smaller(each, blocks), slices, between);
  else if (by_spans)
    attend_by_spans(pool, op, groups, count, spans, slices, between);
  else
    attend_whole(pool, op, groups, count, 1, nullptr);
}

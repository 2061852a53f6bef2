// Row-major weights into strips. The layout is the same for every instruction set.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "abi.h"
#include "pool.h"

namespace {

constexpr int PANEL = FL_PANEL_STRIPS * FL_STRIP;

using WordPairs = uint32_t __attribute__((vector_size(16)));
using BytePairs = uint16_t __attribute__((vector_size(16)));

// Where a row's byte goes, from the row's first byte in its panel.
constexpr int64_t place(int64_t byte) {
  const int64_t in_strip = byte * FL_STRIP;
  return in_strip / FL_LINE * FL_LINE * FL_PANEL_STRIPS + in_strip % FL_LINE;
}

// Interleaves the pairs of two 16-byte vectors, from their lower or upper halves.
template <int HALF, class Pairs>
Pairs interleave(Pairs a, Pairs b) {
  constexpr int AT = HALF * 8 / sizeof(a[0]);
  if constexpr (sizeof(a[0]) == 4)
    return Pairs{a[AT], b[AT], a[AT + 1], b[AT + 1]};
  else
    return Pairs{a[AT], b[AT], a[AT + 1], b[AT + 1], a[AT + 2], b[AT + 2], a[AT + 3], b[AT + 3]};
}

// A whole strip, as squares of 16-byte vectors transposed in registers. Returns how much of each row it took.
template <class Pairs>
int64_t transpose_strip(uint8_t* target, const uint8_t* source, int64_t stride, int64_t row_bytes) {
  constexpr int PAIR_BYTES = sizeof(Pairs{}[0]), SIDE = 16 / PAIR_BYTES;
  int64_t at = 0;
  for (; at + 16 <= row_bytes; at += 16)
    for (int first = 0; first < FL_STRIP; first += SIDE) {
      // The next strip's rows, in their own order, at the pace at which this one's are read.
      const int64_t ahead = at * FL_STRIP + first * 16;
      for (int line = 0; line < SIDE * 16; line += FL_LINE)
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(source) + FL_STRIP * stride + ahead + line));
      Pairs square[SIDE], mixed[SIDE];
      for (int row = 0; row < SIDE; ++row) std::memcpy(&square[row], source + (first + row) * stride + at, 16);
#pragma GCC unroll 3
      for (int round = 1; round < SIDE; round *= 2) {
        for (int row = 0; row < SIDE / 2; ++row) {
          mixed[2 * row] = interleave<0>(square[row], square[row + SIDE / 2]);
          mixed[2 * row + 1] = interleave<1>(square[row], square[row + SIDE / 2]);
        }
        for (int row = 0; row < SIDE; ++row) square[row] = mixed[row];
      }
      for (int pair = 0; pair < SIDE; ++pair)
        std::memcpy(target + place(at) + place(pair * PAIR_BYTES) + first * PAIR_BYTES, &square[pair], 16);
    }
  return at;
}

template <class Pairs>
void pack_rows(uint8_t* const* targets, bool whole_strip, const uint8_t* source, int64_t stride, int64_t rows, int64_t row_bytes) {
  constexpr int PAIR_BYTES = sizeof(Pairs{}[0]);
  for (int64_t at = whole_strip ? transpose_strip<Pairs>(targets[0], source, stride, row_bytes) : 0; at < row_bytes; at += PAIR_BYTES)
    for (int64_t row = 0; row < rows; ++row)
      std::memcpy(targets[row] + place(at), source + row * stride + at, std::min<int64_t>(PAIR_BYTES, row_bytes - at));
}

bool holds_fp8_nan(const uint8_t* codes, int64_t count) {
  uint8_t largest = 0;
  for (int64_t index = 0; index < count; ++index) largest = std::max<uint8_t>(largest, codes[index] & 0x7f);
  return largest == 0x7f;
}

}  // namespace

void fl_pack(void* pool, const FlMatrix* matrix, const uint8_t* source, int64_t source_stride, int64_t rows,
             int64_t columns, int64_t first, int64_t spacing) {
  const int64_t bits = matrix->encoding == FL_FLOAT ? 16 : 8, row_bytes = columns * bits / 8;
  const int64_t groups = (matrix->depth + matrix->group - 1) / matrix->group;
  parallel_for(*static_cast<Pool*>(pool), (rows + FL_STRIP - 1) / FL_STRIP, [&](int64_t task, int) {
    const int64_t count = std::min<int64_t>(FL_STRIP, rows - task * FL_STRIP);
    const uint8_t* from = source + task * FL_STRIP * source_stride;
    uint8_t* targets[FL_STRIP];
    for (int64_t row = 0; row < count; ++row) {
      const int64_t output = first + task * FL_STRIP * spacing + row;
      const int64_t panel = output / PANEL, column = output % PANEL;
      targets[row] = matrix->codes + panel * matrix->depth * PANEL * bits / 8 + column / FL_STRIP * FL_LINE +
                     column % FL_STRIP * (bits == 8 ? 2 : 4);
      // A NaN weight makes its whole output NaN. Saying so in the scale spares the decoders that case.
      if (matrix->encoding == FL_FP8 && holds_fp8_nan(from + row * source_stride, columns))
        matrix->scales[panel * groups * PANEL + column] = NAN;
    }
    const bool whole_strip = count == FL_STRIP && first % FL_STRIP == 0;
    if (bits == 8)
      pack_rows<BytePairs>(targets, whole_strip, from, source_stride, count, row_bytes);
    else
      pack_rows<WordPairs>(targets, whole_strip, from, source_stride, count, row_bytes);
  });
}

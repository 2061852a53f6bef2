// Row-major weights into strips. The layout is the same for every instruction set.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "abi.h"
#include "pool.h"

namespace {

constexpr int PANEL = FL_PANEL_STRIPS * FL_STRIP;

// Where a row's byte goes, from the row's first byte in its panel.
constexpr int64_t place(int64_t byte) {
  const int64_t in_strip = byte * FL_STRIP;
  return in_strip / FL_LINE * FL_LINE * FL_PANEL_STRIPS + in_strip % FL_LINE;
}

// One cache line of a source row at a time, so that the 16 rows of a strip stay in L1 whatever their stride.
template <int PAIR_BYTES>
void scatter_rows(uint8_t* const* targets, const uint8_t* source, int64_t stride, int64_t rows, int64_t row_bytes) {
  int64_t at = 0;
  for (; at + FL_LINE <= row_bytes; at += FL_LINE)
    for (int64_t row = 0; row < rows; ++row) {
      const uint8_t* from = source + row * stride + at;
      uint8_t* to = targets[row] + place(at);
#pragma GCC unroll 32
      for (int byte = 0; byte < FL_LINE; byte += PAIR_BYTES) std::memcpy(to + place(byte), from + byte, PAIR_BYTES);
    }
  for (; at < row_bytes; at += PAIR_BYTES)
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
  const int64_t code_bytes = matrix->format == FL_BF16 ? 2 : 1;
  const int64_t groups = (matrix->depth + matrix->group - 1) / matrix->group;
  parallel_for(*static_cast<Pool*>(pool), (rows + FL_STRIP - 1) / FL_STRIP, [&](int64_t task, int) {
    const int64_t count = std::min<int64_t>(FL_STRIP, rows - task * FL_STRIP);
    const uint8_t* from = source + task * FL_STRIP * source_stride;
    uint8_t* targets[FL_STRIP];
    for (int64_t row = 0; row < count; ++row) {
      const int64_t output = first + task * FL_STRIP * spacing + row;
      const int64_t panel = output / PANEL, column = output % PANEL;
      targets[row] = matrix->codes + panel * matrix->depth * PANEL * code_bytes + column / FL_STRIP * FL_LINE +
                     column % FL_STRIP * 2 * code_bytes;
      // A NaN weight makes its whole output NaN. Saying so in the scale spares the decoders that case.
      if (matrix->format == FL_FP8 && holds_fp8_nan(from + row * source_stride, columns))
        matrix->scales[panel * groups * PANEL + column] = NAN;
    }
    if (code_bytes == 2)
      scatter_rows<4>(targets, from, source_stride, count, columns * 2);
    else
      scatter_rows<2>(targets, from, source_stride, count, columns);
  });
}

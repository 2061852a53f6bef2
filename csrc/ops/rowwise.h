// What the ops that treat each row alone share.
#pragma once

// One core reads this much in a few microseconds, about what it takes to hand a job to many threads and hear back.
constexpr int64_t HAND_OFF_BYTES = 64 << 10;
constexpr int ROWS_PER_TASK = 8;

template <class Body>
INLINE void for_each_row(Pool& pool, int64_t rows, const Body& body) {
  parallel_for(pool, divide_up(rows, ROWS_PER_TASK), [&](int64_t task, int) {
    for (int64_t row = task * ROWS_PER_TASK; row < smaller(rows, (task + 1) * ROWS_PER_TASK); ++row) body(row);
  });
}

// A row of either type, as float32 vectors.
class Row {
 public:
  INLINE Row(const FlBuffer& buffer, int64_t row) : data_(row_of<uint8_t>(buffer, row)), width_(buffer.width), is_float_(buffer.is_float) {}

  INLINE Floats get(int64_t at) const { return is_float_ ? load<Floats>(floats() + at) : widen(load<Halves>(halves() + at)); }
  INLINE void put(int64_t at, Floats values) const { is_float_ ? store_values(floats() + at, values) : store_values(halves() + at, values); }

  // A product reads its inputs in eights, and whatever was in the buffer before could be a NaN.
  INLINE void pad() const {
    for (int64_t at = width_; !is_float_ && at % 8 != 0; ++at) halves()[at] = 0;
  }

 private:
  INLINE float* floats() const { return reinterpret_cast<float*>(data_); }
  INLINE Bf16* halves() const { return reinterpret_cast<Bf16*>(data_); }

  uint8_t* const data_;
  const int64_t width_;
  const bool is_float_;
};

// Vector types of the including instruction set's width, and what the compiler can do with them unaided.
// Everything under ops/ is compiled once for each instruction set, inside an unnamed namespace.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__  // checked code, unrolled, takes minutes to compile
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

using Floats = float __attribute__((vector_size(LANES * 4)));
using Words = uint32_t __attribute__((vector_size(LANES * 4)));
using Ints = int32_t __attribute__((vector_size(LANES * 4)));
using Halves = uint16_t __attribute__((vector_size(LANES * 2)));
using SignedHalves = int16_t __attribute__((vector_size(LANES * 2)));
using Bytes = uint8_t __attribute__((vector_size(LANES * 4)));
using Shorts = int16_t __attribute__((vector_size(LANES * 4)));
using Bf16 = uint16_t;

// How large a matrix's codes are. Without a dot product of bytes, smaller ones multiply faster.
enum class Range { NIBBLES, SMALL, WIDE };  // under 16; taken as they are; made signed first

constexpr int PARTS = FL_STRIP / LANES;  // vectors across one strip
constexpr float MINUS_INFINITY = -__builtin_inff();
constexpr float LOG2_E = 1.4426950408889634f;

// Not memcpy: through it GCC holds a sum as an integer vector too, and the copies between the two spill.
template <class Value>
struct __attribute__((packed, may_alias)) Unaligned {
  Value value;
};

template <class Value>
INLINE Value load(const void* from) {
  return static_cast<const Unaligned<Value>*>(from)->value;
}

template <class Value>
INLINE void store(void* to, Value value) {
  static_cast<Unaligned<Value>*>(to)->value = value;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
INLINE int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }

INLINE Floats widen(Halves values) { return (Floats)(__builtin_convertvector(values, Words) << 16); }

INLINE float widen(Bf16 value) {
  const uint32_t bits = uint32_t{value} << 16;
  return load<float>(&bits);
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body` with `n`, from 1 to MAX, as a compile-time constant.
template <int MAX, class Body>
INLINE void with_constant(int64_t n, const Body& body) {
  if constexpr (MAX > 1)
    if (n < MAX) return with_constant<MAX - 1>(n, body);
  body(Constant<MAX>{});
}

template <class Element>
INLINE Element* row_of(const FlBuffer& buffer, int64_t row) {
  return reinterpret_cast<Element*>(buffer.data + row * buffer.stride);
}

INLINE int64_t rows_of(const FlBuffer& buffer, const FlBatch& batch) {
  return buffer.is_selected ? batch.selected_count : batch.token_count;
}

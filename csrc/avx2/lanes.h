// Arithmetic that the 256-bit kernel sets share.
#pragma once

constexpr int LANES = 8;
constexpr int ACCUMULATORS = 12;
#include "../ops/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE bool any_above(Floats a, Floats b) { return _mm256_movemask_ps((Floats)(a > b)) != 0; }

// In each lane, two int8 codes times the pair of int16 inputs.
INLINE Ints pair_products(const int8_t* codes, Ints pair) {
  return (Ints)_mm256_madd_epi16(_mm256_cvtepi8_epi16(load<__m128i>(codes)), (__m256i)pair);
}

INLINE Floats fp16_to_floats(Halves values) { return _mm256_cvtph_ps((__m128i)values); }

#include "../ops/x86_bytes.h"

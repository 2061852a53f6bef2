// Arithmetic that the AVX-512 kernel sets share.
#pragma once

constexpr int LANES = 16;
constexpr int ACCUMULATORS = 24;
#include "../ops/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// The masked forms compile to the same instructions, without GCC 12's false warning about an unset register.
INLINE Floats maximum(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
INLINE bool any_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }
INLINE Floats fp16_to_floats(Halves values) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)values); }

// In each lane, two int8 codes times the pair of int16 inputs.
INLINE Ints pair_products(const int8_t* codes, Ints pair) {
  return (Ints)_mm512_madd_epi16(_mm512_cvtepi8_epi16(load<__m256i>(codes)), (__m512i)pair);
}

#include "../ops/x86_bytes.h"

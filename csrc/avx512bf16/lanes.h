// Products with BF16 dot instructions.
#pragma once
#include "../avx512/lanes.h"

using Input = Bf16;
using Operand = Words;
constexpr int STEP_DEPTH = 2;

INLINE Operand broadcast(const Input* input) { return Words{} + load<uint32_t>(input); }
INLINE Floats dot(Floats sum, Operand input, Operand weights) {
  return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)input);
}
INLINE Halves narrow(Floats values) { return (Halves)_mm512_cvtneps_pbh(values); }
INLINE Operand bf16_operand(const uint8_t* pairs, int) { return load<Words>(pairs); }
INLINE void store_bf16_pairs(uint8_t* to, const Operand* steps) { store(to, steps[0]); }

// The low and high bytes of each E4M3 magnitude as a BF16. Shifting bits instead would give denormals,
// which the dot product reads as zero.
struct Fp8Table {
  alignas(64) uint8_t low[128], high[128];

  constexpr Fp8Table() : low(), high() {
    for (int code = 1; code < 128; ++code) {
      int exponent = code >> 3, mantissa = code & 7;
      if (exponent == 0)
        for (exponent = 1; mantissa < 8; mantissa <<= 1) --exponent;
      const int bits = (exponent + 120) << 7 | (mantissa & 7) << 4;
      low[code] = static_cast<uint8_t>(bits);
      high[code] = static_cast<uint8_t>(bits >> 8);
    }
  }
};
constexpr Fp8Table FP8_TABLE;

struct Fp8 {
  static constexpr int DEPTH = 4, BITS = 8;
  static constexpr float GAIN = 1;

  static INLINE __m512i look_up(const uint8_t* table, __m512i codes) {
    return _mm512_permutex2var_epi8(load<__m512i>(table), codes, load<__m512i>(table + 64));
  }

  static INLINE void decode(const uint8_t* from, Operand* steps) {
    // Unpacking works within 128-bit lanes, so deal the two steps across them first.
    const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    const __m512i codes = _mm512_maskz_permutexvar_epi64(0xff, order, load<__m512i>(from));
    const __m512i low = look_up(FP8_TABLE.low, codes);
    const __m512i high = (__m512i)((Words)look_up(FP8_TABLE.high, codes) | ((Words)codes & 0x80808080));
    steps[0] = (Words)_mm512_unpacklo_epi8(low, high);
    steps[1] = (Words)_mm512_unpackhi_epi8(low, high);
  }
};

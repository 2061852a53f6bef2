// Products of bytes on x86, in either width. Weights are unsigned and inputs signed, four to a lane.
#pragma once
#ifndef __AVX512BF16__
#define HAS_SHORTS  // BF16 weights are multiplied as 16-bit integers
#endif

#ifdef __AVX512F__
using Register = __m512i;
#define X86(name) _mm512_##name
constexpr int BYTE_TILE_ROWS = 6, BYTE_TILE_VECTORS = 4;
INLINE Words load_table(const uint8_t* table) { return (Words)_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)); }
INLINE Ints widen_bytes(const uint8_t* bytes) { return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(bytes)); }
#else
using Register = __m256i;
#define X86(name) _mm256_##name
#ifdef __AVXVNNI__
constexpr int BYTE_TILE_ROWS = 6, BYTE_TILE_VECTORS = 2;
#else
constexpr int BYTE_TILE_ROWS = 4, BYTE_TILE_VECTORS = 2;
#endif
INLINE Words load_table(const uint8_t* table) { return (Words)_mm256_broadcastsi128_si256(load<__m128i>(table)); }
INLINE Ints widen_bytes(const uint8_t* bytes) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))); }
#endif

INLINE Words look_up(Words table, Words codes) { return (Words)X86(shuffle_epi8)((Register)table, (Register)codes); }

// In each lane, two products of int16, added.
INLINE Ints short_products(Ints a, Ints b) { return (Ints)X86(madd_epi16)((Register)a, (Register)b); }

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr Range range_for(Range) { return Range::SMALL; }

// Assembly, because around the intrinsic GCC 12 copies every sum to another register and back.
template <Range>
INLINE Ints add_products(Ints sum, Words weights, Words inputs) {
#ifdef __AVX512F__
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
  return sum;
}

INLINE Ints add_short_products(Ints sum, Words left, Words right) {
#ifdef __AVX512F__
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
#endif
  return sum;
}
#else
#define PAIRS_SATURATE  // two products are added in 16 bits, so staging.h keeps the inputs of large codes small enough
constexpr Range range_for(Range range) { return range == Range::NIBBLES ? range : Range::SMALL; }

// One statement, so that a tile needs only one register beside its sums and factors.
INLINE Ints add_short_products(Ints sum, Words left, Words right) {
  Ints products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(left), "v"(right));
  return sum;
}

// Nibbles' sums stay in 16 bits, which hold 32 inputs' worth.
template <Range RANGE>
INLINE Ints add_products(Ints sum, Words weights, Words inputs) {
  const Ints pairs = (Ints)X86(maddubs_epi16)((Register)weights, (Register)inputs);
  sum = RANGE == Range::NIBBLES ? (Ints)((Shorts)sum + (Shorts)pairs) : sum + short_products(pairs, Ints{} + 0x10001);
  asm("" : "+v"(sum));  // or GCC adds the steps up as a tree, and runs out of registers
  return sum;
}
#endif

template <Range RANGE>
INLINE Ints whole_sums(Ints sums) {
  return RANGE == Range::NIBBLES ? short_products(sums, Ints{} + 0x10001) : sums;
}

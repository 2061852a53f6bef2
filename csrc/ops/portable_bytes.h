// Products of bytes, four to a lane, for all but x86's vector extensions. Both sides are signed.
#pragma once

constexpr int BYTE_TILE_ROWS = ACCUMULATORS >= 16 ? 4 : 2, BYTE_TILE_VECTORS = 4;

INLINE Words load_table(const uint8_t* table) { return load<Words>(table); }

INLINE Ints widen_bytes(const uint8_t* bytes) {
  using Signed = int8_t __attribute__((vector_size(LANES)));
  return __builtin_convertvector(load<Signed>(bytes), Ints);
}

INLINE Words look_up(Words table, Words codes) {
#ifdef __clang__
  Bytes found;
  UNROLL for (int lane = 0; lane < 16; ++lane) found[lane] = ((Bytes)table)[((Bytes)codes)[lane]];
  return (Words)found;
#else
  return (Words)__builtin_shuffle((Bytes)table, (Bytes)codes);
#endif
}

#ifndef HAS_TILES  // their stand-ins take unsigned weights
constexpr Range range_for(Range range) { return range == Range::WIDE ? range : Range::SMALL; }

template <Range>
INLINE Ints add_products(Ints sum, Words weights, Words inputs) {
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs);
#else
  const auto even = [](Words bytes) INLINE_LAMBDA { return (Shorts)(bytes << 8) >> 8; };
  const Words pairs = (Words)(even(weights) * even(inputs) + ((Shorts)weights >> 8) * ((Shorts)inputs >> 8));
  return sum + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
}
#endif

template <Range>
INLINE Ints whole_sums(Ints sums) {
  return sums;
}

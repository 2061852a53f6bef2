// Products for instruction sets with no BF16 dot product: weights widen in registers, inputs ahead of time.
// The includer supplies multiply_add and fp16_to_floats.
#pragma once

using Input = float;
using Operand = Floats;
constexpr int STEP_DEPTH = 1;  // inputs that one `dot` consumes

INLINE Operand broadcast(const Input* input) { return splat(*input); }

#if defined(__AVX2__) && !defined(__AVX512F__)
// A tile takes fifteen of the sixteen registers. Left to itself, GCC keeps the mask in one, picks forms that
// overwrite a factor, and spills a sum.
INLINE Floats dot(Floats sum, Operand input, Operand weights) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(input), "x"(weights));
  return sum;
}

INLINE Words upper_halves(Words pairs) {
  static constexpr Words MASK = Words{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(MASK));
  return pairs;
}
#else
INLINE Floats dot(Floats sum, Operand input, Operand weights) { return multiply_add(input, weights, sum); }
INLINE Words upper_halves(Words pairs) { return pairs & 0xffff0000; }
#endif

INLINE Halves narrow(Floats values) {
  const Words bits = (Words)values;
  return __builtin_convertvector((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, Halves);
}

INLINE Operand bf16_operand(const uint8_t* pairs, int step) {
  const Words both = load<Words>(pairs);
  return (Floats)(step == 0 ? both << 16 : upper_halves(both));
}

// Both steps hold values that BF16 represents exactly.
INLINE void store_bf16_pairs(uint8_t* to, const Operand* steps) { store(to, (Words)steps[0] >> 16 | (Words)steps[1]); }

// E4M3 placed in a float16 reads as its value over 256, subnormals included.
struct Fp8 {
  static constexpr int DEPTH = 2, BITS = 8;
  static constexpr float GAIN = 256;

  static INLINE void decode(const uint8_t* codes, Operand* steps) {
    const Halves both = load<Halves>(codes);
    steps[0] = fp16_to_floats((Halves)((SignedHalves)(both << 8) >> 1) & 0xbf80);
    steps[1] = fp16_to_floats((Halves)((SignedHalves)both >> 1) & 0xbf80);
  }
};

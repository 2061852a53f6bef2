// Integer weights, which become BF16 or float32 exactly. Their zero points are applied apart from the product.
#pragma once

struct Int8 {
  static constexpr int DEPTH = 2, BITS = 8;
  static constexpr float GAIN = 1;

  static INLINE Operand operand(const uint8_t* codes, int step) {
    const Ints both = __builtin_convertvector(load<SignedHalves>(codes), Ints);
    const Words first = (Words)__builtin_convertvector((Ints)((Words)both << 24) >> 24, Floats);
    const Words second = (Words)__builtin_convertvector(both >> 8, Floats);
    return (Operand)(STEP_DEPTH == 2 ? first >> 16 | second : step == 0 ? first : second);
  }
};

// Arithmetic that the Arm kernel sets share.
#pragma once

constexpr int LANES = 4;
constexpr int ACCUMULATORS = 20;
#include "../ops/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE bool any_above(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }
INLINE Floats fp16_to_floats(Halves values) { return vcvt_f32_f16(vreinterpret_f16_u16(values)); }

#include "../ops/portable_bytes.h"

"""E4M3 codes held as bytes, so that every GPU can read and write them."""

import triton
import triton.language as tl


@triton.jit
def decode(codes, dtype: tl.constexpr, NATIVE: tl.constexpr):
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        # Placed in a float16, a code reads as its value over 256, subnormals included.
        bits = codes.to(tl.uint16)
        bits = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16)
        values = (bits.to(tl.float16, bitcast=True) * 256).to(dtype)
    return values


@triton.jit
def encode(values):
    """Rounds float32 to the nearest code, ties to even, and saturates."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # at 2^14, float32 counts in steps of 2^-9
    sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)

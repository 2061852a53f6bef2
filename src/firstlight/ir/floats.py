"""The small float types that NumPy lacks, as tagged integers. ml_dtypes has them, but takes a second to import."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
FLOAT8 = np.dtype([("e4m3", "u1")])
FLOAT8_E5M2 = np.dtype([("e5m2", "u1")])
POWER_OF_TWO = np.dtype([("e8m0", "u1")])
FLOAT8_MAX = 448.0
LEAST_FLOAT8_SCALE = 1 / (FLOAT8_MAX * 512)
CONVERTED_AT_ONCE = 1 << 16  # values; keeps the temporaries in the cache


def _e4m3_values() -> Array:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent > 0, np.ldexp(8 + mantissa, exponent - 10), np.ldexp(mantissa, -9))
    magnitudes[127] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


_TABLES = {
    FLOAT8: _e4m3_values(),
    POWER_OF_TWO: np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32),
}


def to_float32(array: Array) -> Array:
    """Always a new array."""
    if array.dtype == BFLOAT16:
        return np.asarray(array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    if array.dtype in _TABLES:
        return np.asarray(_TABLES[array.dtype][array.view(np.uint8)])
    return array.astype(np.float32)


def to_bfloat16(matrix: Array) -> Array:
    """Rounds to the nearest, and ties to even."""
    if matrix.dtype == BFLOAT16:
        return matrix
    out, step = np.empty(matrix.shape, np.uint16), max(1, CONVERTED_AT_ONCE // matrix.shape[1])
    for first in range(0, len(matrix), step):
        values = to_float32(matrix[first : first + step])
        values[np.isnan(values)] = np.nan  # one whose payload cannot carry into the exponent
        bits = values.view(np.uint32)
        bits += (bits >> 16 & 1) + 0x7FFF
        out[first : first + step] = bits >> 16
    return out.view(BFLOAT16)


def to_float8(values: Array) -> Array:
    """Rounds float32 to the nearest, ties to even, and saturates."""
    size = np.minimum(np.abs(values), np.float32(FLOAT8_MAX))
    bits = size.view(np.int32)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + np.float32(2**14)).view(np.int32) & 0xF  # at 2^14, float32 counts in steps of 2^-9
    codes = np.where(np.isnan(size), 0x7F, np.where(size < 2**-6, subnormal, normal))
    return np.asarray(codes.astype(np.uint8) | np.signbit(values).view(np.uint8) << 7).view(FLOAT8)


def quantize_float8(matrix: Array, group: int) -> tuple[Array, Array]:
    """Codes, and a scale for each row and group of columns that puts its largest value at the top of the range."""
    peaks = np.maximum.reduceat(np.abs(matrix), np.arange(0, matrix.shape[1], group), axis=1)
    scales = np.maximum(peaks / np.float32(FLOAT8_MAX), np.float32(LEAST_FLOAT8_SCALE))
    return to_float8(matrix / np.repeat(scales, group, axis=1)[:, : matrix.shape[1]]), scales


@functools.cache
def _float8_of_bfloat16() -> Array:
    with np.errstate(invalid="ignore"):  # some are NaNs
        return to_float8(to_float32(np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16))).view(np.uint8)


def quantize_rows(matrix: Array) -> tuple[Array, Array]:
    """FP8 codes and a scale for each row. Scales are powers of two, so BF16 needs only an addition and a look-up."""
    codes, scales = np.empty(matrix.shape, np.uint8), np.empty((len(matrix), 1), np.float32)
    step = max(1, CONVERTED_AT_ONCE // matrix.shape[1])
    for first in range(0, len(matrix), step):
        rows, is_bfloat16 = matrix[first : first + step], matrix.dtype == BFLOAT16
        sizes = rows.view(np.uint16) & 0x7FFF if is_bfloat16 else np.abs(rows)
        peaks = to_float32(sizes.max(1, keepdims=True).view(matrix.dtype))
        shifts = np.minimum(-np.frexp(peaks / FLOAT8_MAX)[1], 60)
        if is_bfloat16 and shifts.min() >= 0:
            rounded = _float8_of_bfloat16().take(rows.view(np.uint16) + (shifts << 7).astype(np.uint16))
        else:
            rounded = to_float8(np.ldexp(to_float32(rows), shifts)).view(np.uint8)
        codes[first : first + step], scales[first : first + step] = rounded, np.ldexp(1.0, -shifts)
    return codes.view(FLOAT8), scales

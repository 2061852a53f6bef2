"""The small float types of checkpoints, and rounding to FP8."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
FLOAT8: np.dtype[Any] = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_E5M2: np.dtype[Any] = np.dtype(ml_dtypes.float8_e5m2)
FLOAT8_E8M0: np.dtype[Any] = np.dtype(ml_dtypes.float8_e8m0fnu)
FLOAT8_MAX = 448.0
LEAST_FLOAT8_SCALE = 1 / (FLOAT8_MAX * 512)
CONVERTED_AT_ONCE = 1 << 16  # values; keeps the temporaries in the cache


def to_float8(values: Array) -> Array:
    """Saturates, where a plain cast would give NaN."""
    codes: Array = np.clip(values, -FLOAT8_MAX, FLOAT8_MAX).astype(FLOAT8)
    return codes


def quantize_float8(matrix: Array, group: int) -> tuple[Array, Array]:
    """Codes, and a scale for each row and group of columns that puts its largest value at the top of the range."""
    peaks = np.maximum.reduceat(np.abs(matrix), np.arange(0, matrix.shape[1], group), axis=1)
    scales = np.maximum(peaks / np.float32(FLOAT8_MAX), np.float32(LEAST_FLOAT8_SCALE))
    return to_float8(matrix / np.repeat(scales, group, axis=1)[:, : matrix.shape[1]]), scales


@functools.cache
def _float8_of_bfloat16() -> Array:
    with np.errstate(invalid="ignore"):  # some are NaNs
        return to_float8(np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16).astype(np.float32)).view(np.uint8)


def quantize_rows(matrix: Array) -> tuple[Array, Array]:
    """FP8 codes and a scale for each row.

    Scales are powers of two, so BF16 needs only an addition and a look-up, which is several times as fast as a cast.
    """
    codes, scales = np.empty(matrix.shape, np.uint8), np.empty((len(matrix), 1), np.float32)
    step = max(1, CONVERTED_AT_ONCE // matrix.shape[1])
    for first in range(0, len(matrix), step):
        rows, is_bfloat16 = matrix[first : first + step], matrix.dtype == BFLOAT16
        sizes = rows.view(np.uint16) & 0x7FFF if is_bfloat16 else np.abs(rows)
        peaks = sizes.max(1, keepdims=True).view(matrix.dtype).astype(np.float32)
        shifts = np.minimum(-np.frexp(peaks / FLOAT8_MAX)[1], 60)
        if is_bfloat16 and shifts.min() >= 0:
            rounded = _float8_of_bfloat16().take(rows.view(np.uint16) + (shifts << 7).astype(np.uint16))
        else:
            rounded = to_float8(np.ldexp(rows.astype(np.float32), shifts)).view(np.uint8)
        codes[first : first + step], scales[first : first + step] = rounded, np.ldexp(1.0, -shifts)
    return codes.view(FLOAT8), scales

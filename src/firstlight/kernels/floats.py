"""The small float types that NumPy lacks, as tagged integers. ml_dtypes has them, but takes a second to import."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
FLOAT8 = np.dtype([("e4m3", "u1")])
FLOAT8_E5M2 = np.dtype([("e5m2", "u1")])
POWER_OF_TWO = np.dtype([("e8m0", "u1")])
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

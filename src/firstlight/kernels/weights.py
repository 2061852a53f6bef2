"""Weights as ops see them: a shape and an encoding now, and the numbers only when a back end asks."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
GROUP_UNIT = 8  # scale groups and shards start on multiples of this many inputs


class Encoding(Enum):
    FLOAT = "float"
    FP8 = "fp8"


@dataclass(frozen=True)
class Codes:
    """W[n, k] = values[n, k] * scales[n, k // group]. Block, per-channel and per-tensor files all reduce to this."""

    values: Array
    scales: Array | None = None


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear layer's weights, [outputs, inputs]. Two ops that hold the same object share its memory."""

    outputs: int
    inputs: int
    read: Callable[[], Codes]
    encoding: Encoding = Encoding.FLOAT
    group: int = 0  # inputs that share a scale; 0 without scales

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group) if self.group else 0

    def size(self, float_bytes: int) -> int:
        """Bytes in memory."""
        code_bytes = float_bytes if self.encoding is Encoding.FLOAT else 1
        return self.outputs * (self.inputs * code_bytes + self.groups * 4)

    def dequantize(self) -> Array:
        codes = self.read()
        values = codes.values.astype(np.float32)
        if codes.scales is not None:
            values *= codes.scales[:, np.arange(self.inputs) // self.group]
        return values

    def as_float(self) -> "Matrix":
        if self.encoding is Encoding.FLOAT:
            return self
        return Matrix(self.outputs, self.inputs, lambda: Codes(self.dequantize()))


@dataclass(frozen=True, eq=False)
class Vector:
    """A bias or a norm's weight, read as float32."""

    length: int
    read: Callable[[], Array]

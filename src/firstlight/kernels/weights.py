"""Weights as ops see them: a shape and an encoding now, and the numbers only when a back end asks."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from firstlight.kernels.floats import Array, to_float32

GROUP_UNIT = 8  # scale groups and shards start on multiples of this many inputs


class Encoding(Enum):
    FLOAT = "float"
    FP8 = "fp8"


@dataclass(frozen=True)
class Codes:
    """W[n, k] = values[n, k] * scales[n, k // group]. Block, per-channel and per-tensor files all reduce to this."""

    values: Array
    scales: Array | None = None

    def map(self, of_values: Callable[[Array], Array], of_grids: Callable[[Array], Array]) -> "Codes":
        return Codes(of_values(self.values), None if self.scales is None else of_grids(self.scales))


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
        values = to_float32(codes.values)
        if codes.scales is not None:
            values *= codes.scales[:, np.arange(self.inputs) // self.group]
        return values

    def rows(self, own: range | None) -> "Matrix":
        """Some of the outputs."""
        if own is None or len(own) == self.outputs:
            return self

        def read() -> Codes:
            return self.read().map(lambda array: array[own.start : own.stop], lambda grid: grid[own.start : own.stop])

        return dataclasses.replace(self, outputs=len(own), read=read)

    def columns(self, own: range | None) -> "Matrix":
        """Some of the inputs. If they start inside a group, the scales are repeated onto a finer grid."""
        if own is None or len(own) == self.inputs:
            return self
        group = len(own) if self.groups == 1 else math.gcd(self.group, own.start) if self.group else 0

        def read() -> Codes:
            return self.read().map(
                lambda array: array[:, own.start : own.stop],
                lambda grid: grid[:, np.arange(own.start, own.stop, group) // self.group],
            )

        return dataclasses.replace(self, inputs=len(own), read=read, group=group)

    def as_float(self) -> "Matrix":
        if self.encoding is Encoding.FLOAT:
            return self
        return Matrix(self.outputs, self.inputs, lambda: Codes(self.dequantize()))


@dataclass(frozen=True, eq=False)
class Vector:
    """A bias or a norm's weight, read as float32."""

    length: int
    read: Callable[[], Array]

    def part(self, own: range | None) -> "Vector":
        return self if own is None else Vector(len(own), lambda: self.read()[own.start : own.stop])

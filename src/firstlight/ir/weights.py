"""Weights as ops see them: a shape and an encoding now, and the numbers only when a back end asks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from firstlight.ir.floats import Array, quantize_rows

GROUP_UNIT = 8  # scale groups and shards start on multiples of this many inputs


class Encoding(Enum):
    FLOAT = "float"
    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"  # bytes of two codes, low first, each stored plus 8; a row is padded to a multiple of eight codes


Indices = range | Array


def unpack_nibbles(packed: Array) -> Array:
    """Each row's 4-bit codes, unsigned."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


def _take(array: Array, own: Indices) -> Array:
    """A range gives a view, so that only those pages of a file are read."""
    return array[own.start : own.stop : own.step] if isinstance(own, range) else array[own]


@dataclass(frozen=True)
class Codes:
    """W[n, k] = (values[n, k] - zeros[n, g]) * scales[n, g], where g = k // group. Every format reduces to this."""

    values: Array
    scales: Array | None = None
    zeros: Array | None = None

    def map(self, of_values: Callable[[Array], Array], of_grids: Callable[[Array], Array]) -> "Codes":
        scales, zeros = (None if grid is None else of_grids(grid) for grid in (self.scales, self.zeros))
        return Codes(of_values(self.values), scales, zeros)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear layer's weights, [outputs, inputs]. Two ops that hold the same object share its memory."""

    outputs: int
    inputs: int
    read: Callable[[], Codes]
    encoding: Encoding = Encoding.FLOAT
    group: int = 0  # inputs that share a scale; 0 without scales
    has_zeros: bool = False
    order: bytes = b""  # int32: the input that each column takes, where columns were sorted into their groups

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group) if self.group else 0

    @property
    def layout(self) -> tuple[Encoding, int, bool, bytes]:
        """Matrices that share it can be one product."""
        return self.encoding, self.group, self.has_zeros, self.order

    def stored_columns(self, inputs: int) -> int:
        return -(-inputs // 8) * 4 if self.encoding is Encoding.INT4 else inputs

    def size(self, float_bytes: int) -> int:
        """Bytes in memory."""
        code_bytes = float_bytes if self.encoding is Encoding.FLOAT else 1
        return self.outputs * (self.stored_columns(self.inputs) * code_bytes + self.groups * 4 * (1 + self.has_zeros))

    def dequantize(self) -> Array:
        codes = self.read()
        if self.encoding is Encoding.INT4:
            values = unpack_nibbles(codes.values)[:, : self.inputs].astype(np.float32) - 8
        else:
            values = codes.values.astype(np.float32)
        if codes.zeros is not None:
            values -= codes.zeros[:, np.arange(self.inputs) // self.group]
        if codes.scales is not None:
            values *= codes.scales[:, np.arange(self.inputs) // self.group]
        return values

    def rows(self, own: Indices | None) -> "Matrix":
        """Some of the outputs, in order."""
        if own is None or len(own) == self.outputs:
            return self

        def read() -> Codes:
            return self.read().map(lambda array: _take(array, own), lambda grid: _take(grid, own))

        return Matrix(len(own), self.inputs, read, self.encoding, self.group, self.has_zeros, self.order)

    def columns(self, own: range | None) -> "Matrix":
        """Some of the inputs. If they start inside a group, the scales are repeated onto a finer grid."""
        if own is None or len(own) == self.inputs:
            return self
        group = len(own) if self.groups == 1 else math.gcd(self.group, own.start) if self.group else 0

        def read() -> Codes:
            return self.read().map(
                lambda array: array[:, self.stored_columns(own.start) : self.stored_columns(own.stop)],
                lambda grid: grid[:, np.arange(own.start, own.stop, group) // self.group],
            )

        return Matrix(self.outputs, len(own), read, self.encoding, group, self.has_zeros, self.order)

    def transposed(self) -> "Matrix":
        """Of floats."""
        return Matrix(self.inputs, self.outputs, lambda: Codes(self.read().values.T))

    def as_float(self) -> "Matrix":
        if self.encoding is Encoding.FLOAT:
            return self
        columns = np.argsort(np.frombuffer(self.order, np.int32)) if self.order else slice(None)
        return Matrix(self.outputs, self.inputs, lambda: Codes(self.dequantize()[:, columns]))

    def as_fp8(self) -> "Matrix":
        """Floats, to be rounded as they are read, with a scale for each output."""
        return Matrix(
            self.outputs, self.inputs, lambda: Codes(*quantize_rows(self.read().values)), Encoding.FP8, self.inputs
        )


@dataclass(frozen=True, eq=False)
class Vector:
    """A bias or a norm's weight, read as float32."""

    length: int
    read: Callable[[], Array]

    def part(self, own: Indices | None) -> "Vector":
        return self if own is None else Vector(len(own), lambda: _take(self.read(), own))

    def map(self, function: Callable[[Array], Array]) -> "Vector":
        """The function is applied once, while loading."""
        return Vector(self.length, lambda: function(self.read()))

    def repeated(self, times: int) -> "Vector":
        return Vector(self.length * times, lambda: np.tile(self.read(), times))

    @staticmethod
    def filled(length: int, value: float) -> "Vector":
        return Vector(length, lambda: np.full(length, value, np.float32))


@dataclass(frozen=True, eq=False)
class Projection:
    """Matrices of one layout whose outputs lie side by side, with a bias each or none."""

    matrices: tuple[Matrix, ...]
    biases: tuple[Vector, ...] = ()
    gated: bool = False  # of two matrices: the first gates the second
    screened: bool = False  # only a sampler reads the result, so a kernel may skip the outputs that cannot be drawn

    @property
    def outputs(self) -> int:
        return self.matrices[0].outputs if self.gated else sum(matrix.outputs for matrix in self.matrices)

    @property
    def layout(self) -> tuple[object, ...]:
        """Projections that share it can be one."""
        return *self.matrices[0].layout, bool(self.biases)

    def size(self, float_bytes: int) -> int:
        return sum(matrix.size(float_bytes) for matrix in self.matrices) + 4 * sum(bias.length for bias in self.biases)


@dataclass(frozen=True, eq=False)
class Projections:
    """One for each expert, all alike. They are described on demand: a plan needs only the first, of hundreds."""

    count: int
    describe: Callable[[int], Projection]

    @classmethod
    def of(cls, each: Sequence[Projection]) -> "Projections":
        return cls(len(each), each.__getitem__)

    @property
    def first(self) -> Projection:
        return self.describe(0)

    def __iter__(self) -> Iterator[Projection]:
        return map(self.describe, range(self.count))

"""Block-quantized weights: GGUF's types, FP4, and odd widths of integers.

A Scheme says what the numbers mean, and is all that a kernel sees. A BlockFormat says where a file keeps their bits.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from firstlight.ir.floats import FLOAT8, Array

BLOCK = 32  # rows are padded to this many codes
STRETCH = 16  # codes whose bits are evenly spaced in any file
FP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # doubled, to be whole numbers


class Number(Enum):
    """How a grid stores its values."""

    INT8 = "int8"
    LOW_NIBBLE = "low nibble"
    HIGH_NIBBLE = "high nibble"  # of the bytes of the first grid
    HALF_E8M0 = "half e8m0"  # these two are halved, as FP4_TABLE is doubled
    HALF_E4M3 = "half e4m3"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @property
    def size(self) -> int:
        return {Number.FLOAT16: 2, Number.FLOAT32: 4}.get(self, 1)

    @functools.cached_property
    def byte_values(self) -> Array:
        """For the kinds that take one byte."""
        every = np.arange(256, dtype=np.uint8)
        values = {
            Number.INT8: every.view(np.int8),
            Number.LOW_NIBBLE: every & 15,
            Number.HIGH_NIBBLE: every >> 4,
            Number.HALF_E8M0: 2.0 ** (np.arange(256) - 128),
            Number.HALF_E4M3: every.view(FLOAT8).astype(np.float32) / 2,
        }
        return np.asarray(values[self], np.float32)

    def values(self, stored: Array) -> Array:
        return self.byte_values[stored] if self.size == 1 else stored.view(f"<f{self.size}").astype(np.float32)


class Grid(NamedTuple):
    number: Number
    group: int  # inputs that share a value


@dataclass(frozen=True)
class Scheme:
    """weight = scale * (table[code] or code - bias) - min. A scale, or a min, is the product of up to two grids."""

    bits: int
    scales: tuple[Grid, ...]
    bias: int = 0
    table: tuple[int, ...] = ()
    mins: tuple[Grid, ...] = ()
    adds_mins: bool = False

    @property
    def grids(self) -> tuple[Grid, ...]:
        return self.scales + self.mins

    @property
    def planes(self) -> tuple[int, ...]:
        """A code's bits, lowest first, in widths that divide a byte."""
        return tuple(width for width in (8, 4, 2, 1) if self.bits & width)

    def run(self, inputs: int) -> int:
        """How many inputs at a time are summed as integers."""
        return math.gcd(BLOCK, *(grid.group for grid in self.grids if grid.group < inputs))

    def row_bytes(self, inputs: int) -> int:
        own = (grid for grid in self.grids if grid.number is not Number.HIGH_NIBBLE)
        return -(-inputs // BLOCK) * 4 * self.bits + sum(-(-inputs // grid.group) * grid.number.size for grid in own)

    def regrouped(self, groups: Sequence[int]) -> "Scheme":
        grids = tuple(Grid(grid.number, group) for grid, group in zip(self.grids, groups, strict=True))
        return dataclasses.replace(self, scales=grids[: len(self.scales)], mins=grids[len(self.scales) :])

    def to_json(self) -> dict[str, Any]:
        named = {key: [(grid.number.value, grid.group) for grid in getattr(self, key)] for key in ("scales", "mins")}
        return vars(self) | named

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Scheme":
        grids = {key: tuple(Grid(Number(name), group) for name, group in fields[key]) for key in ("scales", "mins")}
        own: dict[str, Any] = fields | grids | {"table": tuple(fields["table"])}
        return Scheme(**own)


class Field(NamedTuple):
    """Some bits of each value in a block. Places count in bits."""

    bits: int
    starts: tuple[int, ...]  # of each value; or with a step, of each STRETCH of them
    step: int = 0

    @property
    def places(self) -> Array:
        return np.add.outer(self.starts, np.arange(STRETCH if self.step else 1) * self.step).ravel()


@dataclass(frozen=True)
class Part:
    """A row's codes, or one of its grids: blocks of `size` bytes from byte `start`, each with the same fields."""

    size: int
    fields: tuple[Field, ...]  # lowest bits first
    add: int = 0  # modulo 256
    start: int = 0

    def extent(self, count: int) -> slice:
        """The bytes of a row that hold `count` values."""
        return slice(self.start, self.start + -(-count // len(self.fields[0].places)) * self.size)

    def read(self, rows: Array, count: int) -> Array:
        """Unsigned, in the narrowest type that holds them."""
        blocks, first = rows[:, self.extent(count)].reshape(len(rows), -1, self.size), self.fields[0]
        if first.bits > 8:
            values = blocks.take(np.add.outer(first.places >> 3, np.arange(first.bits // 8)).ravel(), 2)
            return np.asarray(values.view(f"<u{first.bits // 8}").reshape(len(rows), -1)[:, :count])
        values, shift = np.array(self.add % 256, np.uint8), 0
        for field in self.fields:
            bits = blocks.take(field.places >> 3, 2) >> (field.places & 7).astype(np.uint8) & (1 << field.bits) - 1
            values, shift = values + (bits << shift), shift + field.bits
        return np.asarray(values.reshape(len(rows), -1)[:, :count])


def pack_bits(values: Array, bits: int) -> Array:
    """Neighbours on the last axis share a byte, the earliest lowest."""
    lanes = [(values[..., first :: 8 // bits] & (1 << bits) - 1) << first * bits for first in range(8 // bits)]
    packed: Array = functools.reduce(np.bitwise_or, lanes)
    return packed


@dataclass(frozen=True, eq=False)
class BlockFormat:
    scheme: Scheme
    codes: Part
    grids: tuple[Part, ...]

    def split(self, rows: Array, inputs: int) -> tuple[Array, list[Array]]:
        """The codes, and each grid as it is stored."""
        pairs = zip(self.grids, self.scheme.grids, strict=True)
        return self.codes.read(rows, inputs), [part.read(rows, -(-inputs // grid.group)) for part, grid in pairs]

    def decode(self, rows: Array, inputs: int) -> Array:
        scheme, (codes, stored) = self.scheme, self.split(rows, inputs)
        pairs = zip(scheme.grids, stored, strict=True)
        grids = [grid.number.values(own)[:, np.arange(inputs) // grid.group] for grid, own in pairs]
        values = np.array(scheme.table, np.float32)[codes] if scheme.table else codes.astype(np.float32) - scheme.bias
        weights: Array = math.prod(grids[: len(scheme.scales)]) * values
        if scheme.mins:
            weights += math.prod(grids[len(scheme.scales) :]) * (1 if scheme.adds_mins else -1)
        return weights

    def whole_blocks(self, own: range) -> slice | None:
        """The bytes of a row that hold just these inputs, if they are blocks that each have their own grids."""
        length, size = len(self.codes.fields[0].places), self.codes.size
        if own.start % length or own.stop % length or any(part.start for part in self.grids):
            return None
        return slice(own.start // length * size, own.stop // length * size)


@functools.cache
def dense_format(scheme: Scheme, inputs: int, add: int = 0) -> BlockFormat:
    """All of a row's codes, and then each of its grids. `dense_rows` writes it."""
    fields, parts, start = list[Field](), list[Part](), -(-inputs // BLOCK) * 4 * scheme.bits
    for bits in scheme.planes:
        first = BLOCK * sum(field.bits for field in fields)
        fields.append(Field(bits, (first, first + STRETCH * bits), bits))
    for number, group in scheme.grids:
        is_shared = number is Number.HIGH_NIBBLE
        parts.append(parts[0] if is_shared else Part(number.size, (Field(8 * number.size, (0,)),), start=start))
        start += 0 if is_shared else -(-inputs // group) * number.size
    return BlockFormat(scheme, Part(4 * scheme.bits, tuple(fields), add), tuple(parts))


def _padded(rows: Array, unit: int) -> Array:
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % unit))) if rows.shape[1] % unit else rows


def pack_codes(scheme: Scheme, codes: Array) -> Array:
    blocks, planes = _padded(codes, BLOCK).reshape(len(codes), -1, BLOCK), scheme.planes
    packed = [pack_bits(blocks >> sum(planes[:at]), bits) for at, bits in enumerate(planes)]
    return np.concatenate(packed, axis=2).reshape(len(codes), -1)


def dense_rows(scheme: Scheme, packed: Array, grids: Sequence[Array]) -> Array:
    """From codes as `pack_codes` gives them, which for 4 or 8 bits is how safetensors have them too."""
    own = [stored for grid, stored in zip(scheme.grids, grids, strict=True) if grid.number is not Number.HIGH_NIBBLE]
    codes = _padded(packed.view(np.uint8), 4 * scheme.bits)
    return np.concatenate([codes, *(np.ascontiguousarray(stored).view(np.uint8) for stored in own)], axis=1)


MXFP4 = Scheme(4, (Grid(Number.HALF_E8M0, 32),), table=FP4_TABLE)


def nvfp4(inputs: int) -> Scheme:
    """The tensor's one scale is repeated for each row."""
    return Scheme(4, (Grid(Number.HALF_E4M3, 16), Grid(Number.FLOAT32, inputs)), table=FP4_TABLE)


def integer_scheme(bits: int, group: int, has_zeros: bool) -> Scheme:
    """A min is a zero point times its scale."""
    grid = Grid(Number.FLOAT32, group)
    return Scheme(bits, (grid,), 1 << bits - 1, mins=(grid,) * has_zeros)

"""What the integer formats share: packed words, groups, and columns that belong to their groups out of order."""

import dataclasses

import numpy as np

from firstlight.checkpoint.formats.base import unsupported
from firstlight.checkpoint.store import TensorStore
from firstlight.ir.floats import Array
from firstlight.ir.weights import GROUP_UNIT, Encoding, Matrix, unpack_nibbles

WORDS = ("I32",)
ENCODINGS = {4: Encoding.INT4, 8: Encoding.INT8}


def checked_bits(bits: object, method: str) -> int:
    if type(bits) is not int or bits not in ENCODINGS:
        raise unsupported(f"{bits}-bit {method}")
    return bits


def checked_group(size: object) -> int:
    """0 stands for one group an output."""
    if size in (None, -1):
        return 0
    if type(size) is not int or size <= 0 or size % GROUP_UNIT:
        raise unsupported(f"groups of {size}")
    return size


def group_title(bits: int, group: int) -> str:
    return f"int{bits} {f'in groups of {group}' if group else 'per channel'}"


def unpack(words: Array, bits: int) -> Array:
    """Each row's unsigned codes, lowest bits first."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    return codes if bits == 8 else unpack_nibbles(codes)


def centred(zeros: Array, bits: int) -> Array:
    return zeros.astype(np.float32) - (1 << bits - 1)


def as_values(words: Array, bits: int, inputs: int) -> Array:
    """Words of unsigned codes along the inputs, as Codes holds them."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    return codes if bits == 4 else (codes[:, :inputs] ^ 0x80).view(np.int8)


def sorted_by_group(matrix: Matrix, store: TensorStore, name: str) -> Matrix:
    """Where the tensor `name` gives each column's group, gather each group's columns together."""
    if store.peek(name) is None:
        return matrix
    groups, usual = store.take(name, ("I32", "I64"), (matrix.inputs,)).read(), np.arange(matrix.inputs) // matrix.group
    if np.array_equal(groups, usual):
        return matrix
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], usual) or matrix.inputs % GROUP_UNIT:
        raise unsupported(f"groups of unequal sizes in {name}")

    def gather(values: Array) -> Array:
        if matrix.encoding is Encoding.INT8:
            return values[:, order]
        codes = unpack(values, 4)
        packed: Array = codes[:, order[::2]] | codes[:, order[1::2]] << 4
        return packed

    return dataclasses.replace(matrix, read=lambda: matrix.read().map(gather, lambda grid: grid), order=order.tobytes())

"""What the integer formats share: packed words, groups, and columns that belong to their groups out of order."""

import dataclasses

import numpy as np

from firstlight.checkpoint.formats.base import unsupported
from firstlight.checkpoint.store import TensorStore
from firstlight.ir.blocks import dense_format, dense_rows, integer_scheme, pack_codes
from firstlight.ir.floats import Array
from firstlight.ir.weights import GROUP_UNIT, Encoding, Matrix, unpack_nibbles

WORDS = ("I32",)
ENCODINGS = {4: Encoding.INT4, 8: Encoding.INT8}


def checked_bits(bits: object, method: str) -> int:
    if type(bits) is not int or bits not in (2, 3, 4, 8):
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
    if bits >= 4:
        return codes if bits == 8 else unpack_nibbles(codes)
    eights = sum(codes[:, at::bits].astype(np.uint32) << 8 * at for at in range(bits))  # eight codes in `bits` bytes
    places = [np.asarray(eights >> bits * at & (1 << bits) - 1, np.uint8) for at in range(8)]
    return np.stack(places, axis=-1).reshape(len(codes), -1)


def centred(zeros: Array, bits: int) -> Array:
    return zeros.astype(np.float32) - (1 << bits - 1)


def as_values(words: Array, bits: int, inputs: int) -> Array:
    """Words of unsigned codes along the inputs, as Codes holds them: INT4 for 4 bits, and else INT8."""
    if bits == 4:
        return np.ascontiguousarray(words).view(np.uint8)
    return (unpack(words, bits)[:, :inputs] - np.uint8(1 << bits - 1)).view(np.int8)


def narrowed(matrix: Matrix, bits: int) -> Matrix:
    """Codes of 2 or 3 bits, which were read as INT8, in their own width again."""
    if bits in ENCODINGS:
        return matrix
    scheme = integer_scheme(bits, matrix.group, matrix.has_zeros)

    def read() -> Array:
        codes = matrix.read()
        assert codes.scales is not None
        mins = [] if codes.zeros is None else [codes.zeros * codes.scales]
        packed = pack_codes(scheme, (codes.values + scheme.bias).view(np.uint8))
        return dense_rows(scheme, packed, [codes.scales, *mins])

    blocks = Matrix.of_blocks(matrix.outputs, matrix.inputs, dense_format(scheme, matrix.inputs), read)
    return dataclasses.replace(blocks, order=matrix.order)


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

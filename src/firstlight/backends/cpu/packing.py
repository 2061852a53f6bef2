"""Copies weights into the layout that the native kernels read."""

import ctypes
import math
from collections.abc import Iterable

import numpy as np

from firstlight.backends.backend import Advance
from firstlight.backends.cpu import abi
from firstlight.backends.cpu.memory import Arena, round_up
from firstlight.ir.floats import Array, to_bfloat16
from firstlight.ir.weights import GROUP_UNIT, Encoding, Matrix, Vector

MAX_GROUP = 1024  # a group must fit in one chunk of csrc/ops/linear.h


def _places(lengths: list[int], gated: bool) -> tuple[list[Array], int]:
    """Each part's outputs in the packed order, and the strips in all. Gate and up take turns, a strip each."""
    if gated:
        outputs = np.arange(lengths[0])
        gate = outputs + outputs // abi.STRIP * abi.STRIP
        return [gate, gate + abi.STRIP], 2 * -(-lengths[0] // abi.STRIP)
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]), -(-sum(lengths) // abi.STRIP)


class Packer:
    def __init__(self, pool: int, arena: Arena, advance: Advance) -> None:
        self._pool, self._arena, self._advance = pool, arena, advance
        self._packed: dict[tuple[Matrix, ...], abi.Matrix] = {}

    def vector(self, *parts: Vector | None, gated: bool = False) -> int | None:
        """The address of the parts, laid out like the outputs of their matrices; None without any."""
        vectors = [part for part in parts if part is not None]
        if not vectors:
            return None
        places, strips = _places([vector.length for vector in vectors], gated)
        packed = self._arena.zeros((strips * abi.STRIP,), np.float32)
        for vector, place in zip(vectors, places, strict=True):
            packed[place] = vector.read()
            self._advance(vector.length * 4)
        return int(packed.ctypes.data)

    def matrix(self, parts: tuple[Matrix, ...], gated: bool = False) -> abi.Matrix:
        if parts not in self._packed:
            self._packed[parts] = self._pack(parts, gated)
        return self._packed[parts]

    def matrices(self, each: Iterable[tuple[Matrix, ...]], gated: bool = False) -> int:
        """The address of an array of packed matrices."""
        packed = b"".join(bytes(self._pack(parts, gated)) for parts in each)
        array = self._arena.zeros((len(packed),), np.uint8)
        array[:] = np.frombuffer(packed, np.uint8)
        return int(array.ctypes.data)

    def _pack(self, parts: tuple[Matrix, ...], gated: bool) -> abi.Matrix:
        first = parts[0]
        places, strips = _places([part.outputs for part in parts], gated)
        panels, depth = -(-strips * abi.STRIP // abi.PANEL), round_up(first.inputs, GROUP_UNIT)
        group = math.gcd(first.group, MAX_GROUP) if first.group > MAX_GROUP else first.group
        group = group if first.groups > 1 else depth
        is_float = first.encoding is Encoding.FLOAT
        codes = self._arena.zeros((panels, first.stored_columns(depth), abi.PANEL), np.uint16 if is_float else np.uint8)
        grids = [
            self._arena.zeros((panels, -(-depth // group), abi.PANEL), np.float32)
            for _ in range(bool(first.group) + first.has_zeros)
        ]
        addresses = [*(grid.ctypes.data for grid in grids), None, None][:2]
        packed = abi.Matrix(codes.ctypes.data, *addresses, abi.FORMATS[first.encoding.value], strips, depth, group)
        for part, place in zip(parts, places, strict=True):
            stored = part.read()
            if stored.scales is not None:
                offsets = [] if stored.zeros is None else [-stored.zeros * stored.scales]
                for grid, own in zip(grids, [stored.scales, *offsets], strict=True):
                    grid[place // abi.PANEL, :, place % abi.PANEL] = own[:, np.arange(0, depth, group) // part.group]
            values = to_bfloat16(stored.values) if is_float else stored.values
            if values.strides[1] != values.itemsize:
                values = np.ascontiguousarray(values)
            source = (values.ctypes.data, values.strides[0], part.outputs, part.inputs)
            abi.library().fl_pack(self._pool, ctypes.byref(packed), *source, int(place[0]), 2 if gated else 1)
            self._advance(part.size(2))
        return packed

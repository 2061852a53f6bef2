"""Copies weights into the layout that the native kernels read."""

import ctypes
import math
from typing import Any

import numpy as np

from firstlight.backends.backend import Advance
from firstlight.backends.cpu import abi, layouts
from firstlight.backends.cpu.layouts import PANEL, STRIP
from firstlight.backends.cpu.memory import Arena, round_up
from firstlight.backends.cpu.screen import allocate_screen
from firstlight.ir.floats import BFLOAT16, Array
from firstlight.ir.weights import GROUP_UNIT, Encoding, Matrix, Projection, Projections, Vector

MAX_GROUP = 1024  # a group must fit in one chunk of csrc/ops/linear.h


def _places(lengths: list[int], gated: bool) -> tuple[list[Array], int]:
    """Each part's outputs in the packed order, and the strips in all. Gate and up take turns, a strip each."""
    if gated:
        outputs = np.arange(lengths[0])
        gate = outputs + outputs // STRIP * STRIP
        return [gate, gate + STRIP], 2 * -(-lengths[0] // STRIP)
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]), -(-sum(lengths) // STRIP)


class Packer:
    def __init__(self, pool: int, arena: Arena, advance: Advance) -> None:
        self._pool, self._arena, self._advance = pool, arena, advance
        self._packed: dict[tuple[Matrix, ...], Any] = {}

    def vector(self, *vectors: Vector, gated: bool = False) -> int | None:
        """The address of the vectors, laid out like the outputs of their matrices; None without any."""
        if not vectors:
            return None
        places, strips = _places([vector.length for vector in vectors], gated)
        packed = self._arena.zeros(((strips + 1) * STRIP,), np.float32)  # kernels read whole strips
        for vector, place in zip(vectors, places, strict=True):
            packed[place] = vector.read()
            self._advance(vector.length * 4)
        return int(packed.ctypes.data)

    def matrix(self, parts: tuple[Matrix, ...], gated: bool = False) -> Any:
        if parts not in self._packed:
            self._packed[parts] = self._pack(parts, gated)
        return self._packed[parts]

    def projection(self, projection: Projection) -> Any:
        weights = self.matrix(projection.matrices, projection.gated)
        bias = self.vector(*projection.biases, gated=projection.gated)
        return layouts.FlProjection(weights, bias, projection.gated, allocate_screen(projection, self._arena))

    def projections(self, each: Projections) -> Any:
        packed = b"".join(bytes(self.projection(projection)) for projection in each)
        array = self._arena.zeros((len(packed),), np.uint8)
        array[:] = np.frombuffer(packed, np.uint8)
        return layouts.FlProjections(array.ctypes.data, each.count)

    def _pack(self, parts: tuple[Matrix, ...], gated: bool) -> Any:
        first = parts[0]
        places, strips = _places([part.outputs for part in parts], gated)
        panels, depth = -(-strips * STRIP // PANEL), round_up(first.inputs, GROUP_UNIT)
        group = math.gcd(first.group, MAX_GROUP) if first.group > MAX_GROUP else first.group
        group = group if first.groups > 1 else depth
        is_float = first.encoding is Encoding.FLOAT
        codes = self._arena.zeros((panels, first.stored_columns(depth), PANEL), np.uint16 if is_float else np.uint8)
        grids = [
            self._arena.zeros((panels, -(-depth // group), PANEL), np.float32)
            for _ in range(bool(first.group) + first.has_zeros)
        ]
        addresses = [*(grid.ctypes.data for grid in grids), None, None][:2]
        packed = layouts.FlMatrix(
            codes.ctypes.data, *addresses, layouts.ENCODINGS[first.encoding], strips, depth, group
        )
        for part, place in zip(parts, places, strict=True):
            stored = part.read()
            if stored.scales is not None:
                offsets = [] if stored.zeros is None else [-stored.zeros * stored.scales]
                for grid, own in zip(grids, [stored.scales, *offsets], strict=True):
                    grid[place // PANEL, :, place % PANEL] = own[:, np.arange(0, depth, group) // part.group]
            values = stored.values.astype(BFLOAT16, copy=False) if is_float else stored.values
            if values.strides[1] != values.itemsize:
                values = np.ascontiguousarray(values)
            source = (values.ctypes.data, values.strides[0], part.outputs, part.inputs)
            abi.library().fl_pack(self._pool, ctypes.byref(packed), *source, int(place[0]), 2 if gated else 1)
            self._advance(part.size(2))
        return packed

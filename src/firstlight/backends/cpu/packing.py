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
from firstlight.ir.blocks import BLOCK, BlockFormat, Field, Number, Part
from firstlight.ir.floats import BFLOAT16, Array
from firstlight.ir.weights import GROUP_UNIT, Encoding, Matrix, Projection, Projections, Vector

MAX_GROUP = 1024  # a group must fit in one chunk of csrc/ops/float_linear.h
SHORT_GROUP = 256  # CHUNK of csrc/ops/blocks.h


def output_places(lengths: list[int], gated: bool) -> tuple[list[Array], int]:
    """Each part's outputs in the packed order, and the strips in all. Gate and up take turns, a strip each."""
    if gated:
        outputs = np.arange(lengths[0])
        gate = outputs + outputs // STRIP * STRIP
        return [gate, gate + STRIP], 2 * -(-lengths[0] // STRIP)
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]), -(-sum(lengths) // STRIP)


def _row_major(values: Array) -> Array:
    return values if values.strides[1] == values.itemsize else np.ascontiguousarray(values)


class Packer:
    def __init__(self, pool: int, arena: Arena, advance: Advance, int8_inputs: bool) -> None:
        self._pool, self._arena, self._advance, self._int8_inputs = pool, arena, advance, int8_inputs
        self._packed: dict[tuple[Matrix, ...], Any] = {}
        self._parts: dict[Part, Any] = {}

    def vector(self, *vectors: Vector, gated: bool = False) -> int | None:
        """The address of the vectors, laid out like the outputs of their matrices; None without any."""
        if not vectors:
            return None
        places, strips = output_places([vector.length for vector in vectors], gated)
        packed = self._arena.zeros(((strips + 1) * STRIP,), np.float32)  # kernels read whole strips
        for vector, place in zip(vectors, places, strict=True):
            packed[place] = vector.read()
            self._advance(vector.length * 4)
        return int(packed.ctypes.data)

    def matrix(self, parts: tuple[Matrix, ...], gated: bool = False) -> Any:
        if parts not in self._packed:
            self._packed[parts] = self._pack(tuple(part.as_blocks() for part in parts), gated)
        return self._packed[parts]

    def projection(self, projection: Projection, kernel_set: int) -> Any:
        is_new = projection.matrices not in self._packed  # an embedding's table must stay in floats
        weights = self.matrix(projection.matrices, projection.gated)
        if is_new and projection.matrices[0].encoding is Encoding.FLOAT and not projection.screened:
            self._shorten(weights, kernel_set)
        bias, planes = (
            self.vector(*projection.biases, gated=projection.gated),
            2 - (self._int8_inputs and bool(weights.blocks)),
        )
        return layouts.FlProjection(weights, bias, projection.gated, planes, allocate_screen(projection, self._arena))

    def _shorten(self, weights: Any, kernel_set: int) -> None:
        if abi.library().fl_shorten(self._pool, kernel_set, None):
            shape = -(-weights.strips * STRIP // PANEL), -(-weights.depth // SHORT_GROUP), PANEL
            weights.scales, weights.group = self._arena.zeros(shape, np.float32).ctypes.data, SHORT_GROUP
            abi.library().fl_shorten(self._pool, kernel_set, ctypes.byref(weights))

    def projections(self, each: Projections, kernel_set: int) -> Any:
        halves = zip(*(projection.halves for projection in each), strict=True)
        packed = (b"".join(bytes(self.projection(item, kernel_set)) for item in half) for half in halves)
        addresses = list(map(self._arena.keep, packed))
        return layouts.FlProjections(*[*addresses, None][:2], each.count)

    def _pack(self, parts: tuple[Matrix, ...], gated: bool) -> Any:
        first, library = parts[0], abi.library()
        places, strips = output_places([part.outputs for part in parts], gated)
        panels = -(-strips * STRIP // PANEL)
        depth = round_up(first.inputs, BLOCK if first.blocks else GROUP_UNIT)
        group = math.gcd(first.group, MAX_GROUP) if first.group > MAX_GROUP else first.group
        group = group if first.groups > 1 else depth
        is_float = first.encoding is Encoding.FLOAT
        bits = first.blocks.scheme.bits if first.blocks else 16 if is_float else 8
        codes = self._arena.zeros((panels, depth * bits // 8, PANEL), np.uint8).ctypes.data
        scales = self._arena.zeros((panels, -(-depth // group) * bool(first.group), PANEL), np.float32)
        packed = layouts.FlMatrix(
            codes,
            scales.ctypes.data if first.group else None,
            first.blocks and self._blocks(first.blocks, panels, first.inputs),
            *(layouts.ENCODINGS[first.encoding], strips, depth, group),
        )
        for part, place in zip(parts, places, strict=True):
            stored = part.read()
            if stored.scales is not None:
                scales[place // PANEL, :, place % PANEL] = stored.scales[:, np.arange(0, depth, group) // part.group]
            values = _row_major(stored.values.astype(BFLOAT16, copy=False) if is_float else stored.values)
            source = (values.ctypes.data, values.strides[0], part.outputs, part.inputs)
            pack = library.fl_pack_blocks if first.blocks else library.fl_pack
            pack(self._pool, ctypes.byref(packed), *source, int(place[0]), 2 if gated else 1)
            self._advance(part.size(2))
        return packed

    def _blocks(self, blocks: BlockFormat, panels: int, inputs: int) -> int:
        """Makes room for the grids, and describes them."""
        scheme, grids, depth = blocks.scheme, list[Any](), round_up(inputs, BLOCK)
        for (number, stored_group), part in zip(scheme.grids, blocks.grids, strict=True):
            group = depth if stored_group >= inputs else stored_group
            count, is_shared = -(-depth // group), number is Number.HIGH_NIBBLE
            data = self._arena.zeros((panels, count * number.size * (not is_shared), PANEL), np.uint8).ctypes.data
            sizes = layouts.GRID_NUMBERS[number], number.size, group, count
            grids.append(layouts.FlGrid(grids[0].data if is_shared else data, *sizes, self._part(part)))
        bias = -min(scheme.table) if scheme.table else scheme.bias
        table = self._arena.keep(bytes(value + bias for value in scheme.table).ljust(16)) if scheme.table else None
        factors = layouts.FlFactor(*grids[: len(scheme.scales)]), layouts.FlFactor(*grids[len(scheme.scales) :])
        numbers = scheme.bits, bias, scheme.run(inputs), scheme.adds_mins
        return self._arena.keep(bytes(layouts.FlBlocks(*numbers, table, *factors, self._part(blocks.codes))))

    def _part(self, part: Part) -> Any:
        def field(own: Field) -> Any:
            return layouts.FlField(self._arena.keep(np.array(own.starts, np.int32).tobytes()), own.bits, own.step)

        if part not in self._parts:
            low, high, *_ = *map(field, part.fields), layouts.FlField()
            self._parts[part] = layouts.FlPart(low, high, part.size, len(part.fields[0].starts), part.add, part.start)
        return self._parts[part]

"""Copies LoRA adapters into the layout that csrc/ops/adapters.h reads."""

import ctypes
import itertools
from typing import Any

import numpy as np

from firstlight.backends.cpu import layouts
from firstlight.backends.cpu.layouts import PANEL, RANK_UNIT, STRIP
from firstlight.backends.cpu.memory import Arena, round_up
from firstlight.backends.cpu.packing import output_places
from firstlight.ir.adapters import AdapterOrder, Adapters, Factors
from firstlight.ir.floats import BFLOAT16, Array
from firstlight.ir.weights import GROUP_UNIT


def _structures(kind: Any, count: int, arena: Arena) -> Any:
    return (kind * count).from_buffer(arena.zeros((count * ctypes.sizeof(kind),), np.uint8))


def _pack(weights: Array, width: int, run: int, arena: Arena) -> int:
    """From [outputs][depth] to [outputs / width][depth / run][width][run]."""
    runs = np.ascontiguousarray(weights).view(f"u{2 * run}").reshape(len(weights) // width, width, -1).swapaxes(1, 2)
    packed = arena.zeros(runs.shape, runs.dtype)
    packed[:] = runs
    return int(packed.ctypes.data)


def _rank_ranges(spec: Adapters, each: list[Factors | None]) -> list[range]:
    """Where each part's ranks lie in a shrunk row, x @ down.T. Parts of one module share theirs.

    Gate and up alternate within a panel, so both get the larger of their ranks.
    """
    least = max(own.rank for own in each if own) * spec.gated
    by_module: dict[str, range] = {}
    end = 0
    for part, own in zip(spec.parts, each, strict=True):
        if own and part.module not in by_module:
            first = round_up(end, RANK_UNIT)
            by_module[part.module] = range(first, end := first + round_up(max(own.rank, least), 2))
    return [by_module.get(part.module, range(0)) for part in spec.parts]


def _stretches(spec: Adapters, ranges: list[range], places: list[Array], panels: int) -> list[tuple[int, int, range]]:
    """Runs of panels that read the same ranks: those of every part that has outputs there."""
    if spec.gated:
        return [(0, panels, range(max(map(len, ranges))))]
    spans = [(own[0] // PANEL, own[-1] // PANEL + 1, ranks) for own, ranks in zip(places, ranges, strict=True) if ranks]
    stretches = []
    for first, end in itertools.pairwise(sorted({0, panels, *(edge for span in spans for edge in span[:2])})):
        read = [ranks for start, stop, ranks in spans if start <= first < stop] or [range(0)]
        stretches.append((first, end, range(min(own.start for own in read), max(own.stop for own in read))))
    return stretches


def _factors(spec: Adapters, each: list[Factors | None], arena: Arena) -> Any:
    """Packs one adapter for one op, in the order in which the kernel reads it, so that prefetching stays ahead."""
    ranges = _rank_ranges(spec, each)
    places, strips = output_places([len(part.rows) for part in spec.parts], spec.gated)
    panels, width = -(-strips * STRIP // PANEL), round_up(max(own.stop for own in ranges), STRIP)
    stretches = _stretches(spec, ranges, places, panels)
    table = _structures(layouts.FlStretch, len(stretches), arena)
    scales = arena.zeros((width,), np.float32)
    down = np.zeros((width, round_up(spec.inputs, GROUP_UNIT)), BFLOAT16)
    up = np.zeros((panels * PANEL, width), BFLOAT16)
    for own, ranks, rows in zip(each, ranges, places, strict=True):
        if own:
            down[ranks.start :][: own.rank, : spec.inputs], scales[ranks.start : ranks.stop] = own.down, own.scale
            first = 0 if spec.gated else ranks.start
            up[rows, first : first + own.rank] = own.up
    packed = layouts.FlFactors(
        _pack(down, STRIP, 4, arena), scales.ctypes.data, ctypes.addressof(table), width // STRIP
    )
    for number, (first, end, ranks) in enumerate(stretches):
        weights = _pack(up[first * PANEL : end * PANEL, ranks.start : ranks.stop], PANEL, 2, arena) if ranks else None
        starts = [own.start // RANK_UNIT for own in (ranges if spec.gated else [ranks] * 2)]
        table[number] = (weights, first, end, len(ranks), *starts)
    return packed


class AdapterTables:
    """Each op's factors, by slot. An adapter takes only the memory that its own ranks and modules need."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._tables: dict[Adapters, Any] = {}
        self._arenas: dict[int, Arena] = {}

    def argument(self, spec: Adapters) -> Any:
        self._tables[spec] = table = _structures(layouts.FlFactors, spec.count + 1, self._arena)
        for order in spec.preloaded:
            self._fill(spec, order)
        return layouts.FlAdapters(ctypes.addressof(table))

    def follow(self, order: AdapterOrder) -> None:
        if order.is_first:
            for table in self._tables.values():
                table[order.slot] = layouts.FlFactors()
            self._arenas.pop(order.slot, None)
        for spec in self._tables:
            self._fill(spec, order)

    def _fill(self, spec: Adapters, order: AdapterOrder) -> None:
        if any(each := spec.own(order.factors)):
            self._tables[spec][order.slot] = _factors(spec, each, self._arenas.setdefault(order.slot, Arena()))

"""Decode steps, padded to a few sizes and replayed as CUDA graphs over buffers that never move."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
import torch

from firstlight.backends.backend import Capacity, graph_sizes
from firstlight.backends.torch.state import Eager, Launch, State, Step, step_indices
from firstlight.ir.batch import Batch
from firstlight.ir.ops import BLOCK_TOKENS

INDEX_ARRAYS = 7


class Graphs:
    """Padding rows are sequences of one token, which they write to a spare block after the last."""

    def __init__(self, state: State, launches: list[Launch], capacity: Capacity) -> None:
        self._state, self._launches, self._spare_block = state, launches, capacity.blocks
        self._sizes = graph_sizes(capacity.graph_rows)
        self._stride = (capacity.graph_rows + 4) // 4 * 4  # keeps each array aligned, as Triton compiled for
        self._tables = capacity.graph_rows * -(-capacity.context // BLOCK_TOKENS)
        self._indices = state.empty(((INDEX_ARRAYS - 1) * self._stride + self._tables,), torch.int32)
        self._pool = torch.cuda.graph_pool_handle() if state.device.type == "cuda" else None
        self._recorded: dict[int, list[Launch]] = {}

    def covers(self, batch: Batch) -> bool:
        return len(batch.tokens) == len(batch.computed) == len(batch.selected) <= self._sizes[-1] and not batch.pictures

    def step(self, batch: Batch) -> Step:
        """Pads the batch, and copies its indices into place."""
        rows = next(size for size in self._sizes if size >= len(batch.tokens))
        extra, counting = rows - len(batch.tokens), np.arange(rows + 1, dtype=np.int32)
        padded = dataclasses.replace(
            batch,
            tokens=np.pad(batch.tokens, (0, extra)),
            starts=counting,
            computed=np.pad(batch.computed, (0, extra)),
            table_starts=np.concatenate([batch.table_starts, batch.table_starts[-1] + counting[1 : extra + 1]]),
            tables=np.pad(batch.tables, (0, extra), constant_values=self._spare_block),
            selected=counting[:rows],
            inputs={name: np.pad(values, ((0, extra), (0, 0))) for name, values in batch.inputs.items()},
        )
        *short, tables = step_indices(padded)
        packed = np.concatenate([*(np.pad(array, (0, self._stride - len(array))) for array in short), tables])
        self._indices[: len(packed)].copy_(self._state.staged(packed), non_blocking=True)
        views = [self._indices[place * self._stride :][: len(array)] for place, array in enumerate(short)]
        tokens, slots, selected, starts, computed, table_starts = views
        return Step(padded, tokens, slots, selected, starts, computed, table_starts, self._indices[-self._tables :])

    def play(self, step: Step) -> None:
        """A size's first step runs eagerly, which also compiles its kernels, and is then recorded."""
        rows = len(step.tokens)
        for launch in self._recorded.get(rows, self._launches):
            launch(step)
        if rows not in self._recorded:
            self._recorded[rows] = []
            for is_eager, run in itertools.groupby(self._launches, lambda launch: isinstance(launch, Eager)):
                launches = list(run)
                self._recorded[rows] += launches if is_eager else [self._record(launches, step)]

    def _record(self, launches: list[Launch], step: Step) -> Launch:
        """Without CUDA, the launches stay bound to the recorded step, as a graph's do."""

        def run() -> None:
            for launch in launches:
                launch(step)

        replay: Callable[[], None] = run
        if self._pool is not None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                run()
            replay = graph.replay
        return lambda _: replay()

"""Makes one vector of each prompt's hidden states. It does not depend on the other prompts of the batch."""

import dataclasses

import numpy as np

from firstlight.checkpoint import pooler
from firstlight.ir.batch import Batch, Result
from firstlight.ir.floats import Array
from firstlight.models.layers.family import HIDDEN
from firstlight.models.layers.positions import POSITIONS, LearnedPositions
from firstlight.models.pooling import PoolingHead


def _pooled(mode: str, rows: Array, first: int) -> Array:
    """`first` is the position of the first of the rows."""
    match mode:
        case pooler.CLS | pooler.LAST:
            vector: Array = rows[0 if mode == pooler.CLS else -1]
        case pooler.MAX:
            vector = rows.max(0)
        case pooler.WEIGHTED_MEAN:
            weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)[:, None]
            vector = (rows * weights).sum(0) / weights.sum()
        case _:
            vector = rows.sum(0) / np.float32(len(rows) if mode == pooler.MEAN else len(rows) ** 0.5)
    return vector


class BatchPooler:
    """Wraps a step: `prepare` gives the model its batch, and `finish` pools the prompts that end in it."""

    def __init__(self, head: PoolingHead, positions: LearnedPositions | None) -> None:
        self._head, self._positions = head, positions
        self._layers = [layer.load() for layer in head.layers]

    def prepare(self, batch: Batch) -> Batch:
        inputs = batch.inputs | ({POSITIONS: self._positions.rows(batch)} if self._positions else {})
        selected = batch.selected  # each prompt's last row
        if self._head.modes == (pooler.CLS,):
            selected = self._first_rows(batch)[0].astype(np.int32)
        return dataclasses.replace(batch, inputs=inputs, selected=selected)

    def finish(self, batch: Batch, result: Result) -> Result:
        """`batch` is as it was before `prepare`. Only a pipeline's last stage has anything to pool."""
        if (hidden := result.outputs.get(HIDDEN)) is None:
            return result
        vectors = list(hidden[: len(batch.selected)])
        if not self._head.reads_one_row:
            spans = zip(*(part.tolist() for part in (*self._first_rows(batch), batch.selected)), strict=True)
            vectors = [
                np.concatenate([_pooled(mode, hidden[first : last + 1], skipped) for mode in self._head.modes])
                for first, skipped, last in spans
            ]
        for layer in self._layers:
            vectors = list(map(layer, vectors))
        result.samples.pooled = [vector.astype(np.float32) for vector in vectors]
        return result

    def _first_rows(self, batch: Batch) -> tuple[Array, Array]:
        """For each selected row: the first row of its prompt that is pooled, and that row's position."""
        sequences = np.searchsorted(batch.starts, batch.selected, side="right") - 1
        starts = batch.starts[sequences]
        skips_instruction = len(batch.unpooled) and not self._head.pools_instruction
        skipped = np.minimum(batch.unpooled[sequences] if skips_instruction else 0, batch.selected - starts)
        return starts + skipped, skipped

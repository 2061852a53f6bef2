"""Runs the vision tower for a step's pictures, and hands their features to the decoder."""

import dataclasses

import numpy as np

from firstlight.backends import dispatch
from firstlight.backends.backend import Advance, Target
from firstlight.ir.batch import NO_SAMPLING, NO_TOKEN, Batch
from firstlight.ir.floats import Array
from firstlight.ir.program import Program
from firstlight.ir.state import FULL, blocks_for
from firstlight.models.layers.vision import tower_inputs
from firstlight.models.model import Tower

MOST_UNFINISHED = 4  # pictures whose features wait for a later step; any other is run again


class PictureEncoder:
    """A picture runs alone and whole, so its features owe nothing to the batch."""

    def __init__(
        self, tower: Tower, program: Program, target: Target, kernels: dict[str, str], context: int, advance: Advance
    ) -> None:
        self._vision, self._capacity, self._positions = (
            tower.vision,
            tower.capacity(context),
            tower.positions.dequantize(),
        )
        target = dataclasses.replace(target, fp8_cache=False)
        self._executable = dispatch.load(program, target, kernels, self._capacity, advance)
        self._unfinished: dict[bytes, dict[str, Array]] = {}

    def run_largest(self) -> None:
        side = self._vision.token_side
        self._encode(np.zeros((side, side * self._capacity.selected, 3), np.uint8))

    def supply(self, batch: Batch) -> Batch:
        """The batch, with features in place of its pictures' tokens."""
        tokens, inputs, known = batch.tokens.copy(), dict(batch.inputs), dict(self._unfinished)
        for part in batch.pictures:
            picture, rows = part.picture, slice(part.first_row, part.first_row + len(part.tokens))
            features = known[picture.key] = known.get(picture.key) or self._encode(picture.pixels)
            tokens[rows] = NO_TOKEN
            for name, values in features.items():
                if name not in inputs:
                    inputs[name] = np.zeros((len(tokens), values.shape[1]), np.float32)
                inputs[name][rows] = values[part.tokens.start : part.tokens.stop]
            self._unfinished.pop(picture.key, None)
            if part.tokens.stop < picture.rows * picture.columns:
                self._unfinished[picture.key] = features
        self._unfinished = dict(list(self._unfinished.items())[-MOST_UNFINISHED:])
        return dataclasses.replace(batch, tokens=tokens, inputs=inputs)

    def _encode(self, pixels: Array) -> dict[str, Array]:
        inputs = tower_inputs(self._vision, self._positions, pixels)
        count = len(inputs["patches"])
        blocks = blocks_for(count)
        arrays = [0] * count, [0, count], [0], [0, blocks], range(blocks), range(0, count, self._vision.merge**2)
        tokens, starts, computed, table_starts, tables, selected = (np.array(item, np.int32) for item in arrays)
        return self._executable.run(
            Batch(tokens, starts, computed, table_starts, {FULL: tables}, selected, NO_SAMPLING, inputs)
        ).outputs

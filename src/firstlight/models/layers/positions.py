"""BERT's embeddings of a token's position and of the text that it belongs to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from firstlight.ir.batch import Batch
from firstlight.ir.floats import Array
from firstlight.ir.weights import Matrix

POSITIONS = "positions"  # the name of the input


@dataclass(frozen=True)
class LearnedPositions:
    """They are looked up on the host, since the kernels know only tokens."""

    positions: Matrix
    types: Matrix | None
    padding: int | None = None  # RoBERTa counts from after this token's id, and does not count that token

    @cached_property
    def table(self) -> Array:
        """By type, and then by position."""
        positions = self.positions.dequantize()[None]
        return positions + self.types.dequantize()[:2, None] if self.types else positions

    def rows(self, batch: Batch) -> Array:
        """Of a batch of whole prompts."""
        places, counts = batch.positions, np.diff(batch.starts)
        second = np.repeat(batch.second_texts, counts) if len(self.table) > 1 and len(batch.second_texts) else 0
        types = ((second > 0) & (places >= second)).astype(np.intp)
        if self.padding is not None:
            counted = np.concatenate([[0], np.cumsum(is_text := batch.tokens != self.padding)])
            places = (counted[1:] - np.repeat(counted[batch.starts[:-1]], counts)) * is_text + self.padding
        rows: Array = self.table[types, places]
        return rows

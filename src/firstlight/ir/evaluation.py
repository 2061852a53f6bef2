"""What an op's reference works on: one step's values as float32 arrays, and the state that outlives it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from firstlight.ir.batch import NO_SLOT, Batch, Samples
from firstlight.ir.floats import Array
from firstlight.ir.state import BLOCK_TOKENS, Cache, KvCache, RecurrentState
from firstlight.ir.values import Value


@dataclass
class Evaluation:
    """The last fields round to FP8 what some kernels do: the inputs of FP8 weights, and cached keys and values."""

    batch: Batch
    values: dict[Value, Array]
    cached: dict[tuple[Cache, int], Array]  # a key and a value, or an entry, by its place in the cache
    states: dict[tuple[RecurrentState, int], Array]  # by slot
    fp8_inputs: int = 0  # from this many rows on; 0 for never
    fp8_cache: bool = False
    samples: Samples = field(default_factory=lambda: Samples.empty(0, 0))

    def __getitem__(self, value: Value) -> Array:
        return self.values[value]

    def places(self, cache: KvCache, row: int, later: int = 0) -> list[int]:
        """Where the tokens that a row can see are cached: up to its own, and then `later` more."""
        end = self.batch.positions[row] + 1
        first = max(0, end - cache.window) if cache.window else 0
        blocks, offsets = np.divmod(np.arange(first, end + later), BLOCK_TOKENS)
        return list(self.table(cache, row)[blocks] * BLOCK_TOKENS + offsets)

    def table(self, cache: Cache, row: int) -> Array:
        """The blocks of a row's sequence."""
        sequence = np.searchsorted(self.batch.starts, row, side="right") - 1
        return self.batch.tables[cache.window][self.batch.table_starts[sequence] :]

    def scan(self, state: RecurrentState, advance: Callable[[Array, int], tuple[Array, Array]]) -> Array:
        """Runs a recurrence down each sequence. `advance(state, row)` gives the next state and the row's output."""
        batch, outputs = self.batch, []
        for sequence, (source, slot) in enumerate(zip(batch.state_sources, batch.state_slots, strict=True)):
            current = np.zeros(state.shape, np.float32) if source == NO_SLOT else self.states[state, source]
            for row in range(batch.starts[sequence], batch.starts[sequence + 1]):
                current, output = advance(current, row)
                outputs.append(output.ravel())
                if batch.state_saves[row] != NO_SLOT:
                    self.states[state, batch.state_saves[row]] = current
            self.states[state, slot] = current
        return np.array(outputs)

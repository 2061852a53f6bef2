"""A prompt whose answer is a vector. It ends in the step that reads its last token."""

import numpy as np

from firstlight.engine.generation import NOT_FINITE, Generation
from firstlight.errors import EngineError
from firstlight.ir.batch import Samples
from firstlight.runner.batching import Draw
from firstlight.scheduler.sequence import Chunk


class PooledPrompt(Generation):
    def draws(self, chunk: Chunk) -> list[Draw]:
        """No token is sampled. An empty draw only makes the runner select the prompt's last row."""
        return [Draw()] * chunk.wanted

    def absorb(self, chunk: Chunk, samples: Samples, first_row: int) -> None:
        if np.isfinite(vector := samples.pooled[first_row]).all():
            self._delta.pooled = vector
            self._finish("stop")
        else:
            self._delta.error = EngineError(NOT_FINITE)
            self._finish("error")

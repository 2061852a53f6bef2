"""Notices that a choice has begun to repeat itself."""

import numpy as np

from firstlight.config.sampling import RepetitionDetectionParams


class RepetitionWatch:
    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._sizes = np.arange(max(1, params.min_pattern_size), params.max_pattern_size + 1)
        self._needed = self._sizes * float(min(params.min_count, 2**40) - 1)
        self._recent = np.full(params.max_pattern_size, -1)  # the latest token first
        self._runs = np.zeros_like(self._sizes)  # by size: how many tokens in a row equal the one that far before

    def completes_a_repetition(self, token: int) -> bool:
        self._runs = np.where(self._recent[self._sizes - 1] == token, self._runs + 1, 0)
        self._recent = np.append(token, self._recent[:-1])
        return bool((self._runs >= self._needed).any())

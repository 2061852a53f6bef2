"""One sequence's penalties, biases and bans, as edits to its next row of logits."""

import copy
from collections.abc import Iterable

import numpy as np

from firstlight.config.sampling import SamplingParams
from firstlight.ir.batch import LOGIT_EDIT
from firstlight.ir.floats import Array


def token_mask(tokens: Iterable[int], vocabulary: int) -> Array:
    allowed = np.zeros(-(-vocabulary // 32) * 32, np.bool_)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


class LogitRules:
    """Updated token by token, so a step's cost does not grow with the history."""

    def __init__(
        self, params: SamplingParams, prompt: list[int], end_tokens: Iterable[int], bad_words: list[list[int]]
    ) -> None:
        self._params = params
        self._end_tokens = list(end_tokens)
        self._bad_words = bad_words
        self._penalizes = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        self._places: dict[int, int] = {}
        self._edits = np.empty(16, LOGIT_EDIT)
        self._output: list[int] = []
        self._counts: dict[int, int] = {}
        for token, bias in (params.logit_bias or {}).items():
            self._edit_of(token)["bias"] = bias
        if params.repetition_penalty != 1:
            for token in set(prompt):
                self._edit_of(token)["repetition"] = params.repetition_penalty

    @staticmethod
    def apply_to(params: SamplingParams) -> bool:
        penalizes = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        return bool(penalizes or params.logit_bias or params.min_tokens or params.bad_words)

    def _edit_of(self, token: int) -> np.void:
        """A view of the token's entry, which is added if it is new."""
        if token not in self._places:
            if len(self._places) == len(self._edits):
                self._edits = np.concatenate([self._edits, self._edits])
            self._edits[len(self._places)] = token, 0, 1, 0
            self._places[token] = len(self._places)
        edit: np.void = self._edits[self._places[token]]
        return edit

    def accept(self, token: int) -> None:
        self._output.append(token)
        if self._penalizes:
            self._counts[token] = self._counts.get(token, 0) + 1
            edit = self._edit_of(token)
            edit["repetition"] = self._params.repetition_penalty
            edit["penalty"] = self._params.presence_penalty + self._params.frequency_penalty * self._counts[token]

    def fork(self) -> "LogitRules":
        """A copy that can accept draft tokens without affecting this one."""
        fork = copy.copy(self)
        fork._places, fork._edits = dict(self._places), self._edits.copy()
        fork._output, fork._counts = list(self._output), dict(self._counts)
        return fork

    def edits(self) -> Array:
        banned = [word[-1] for word in self._bad_words if len(word) == 1 or self._output[1 - len(word) :] == word[:-1]]
        if len(self._output) < self._params.min_tokens:
            banned += self._end_tokens
        for token in banned:
            self._edit_of(token)
        edits = self._edits[: len(self._places)].copy()
        edits["bias"][[self._places[token] for token in banned]] = -np.inf
        return edits

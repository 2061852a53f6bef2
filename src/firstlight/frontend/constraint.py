"""Applies a grammar to the right part of a reply: not to its reasoning, and to each tool call as it opens."""

import dataclasses
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from firstlight.errors import RequestError
from firstlight.frontend.parsers.reasoning import THINK, Reasoning, ReasoningFormat
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.ir.floats import Array

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class Grammars:
    """One request's compiled grammars."""

    answer: "LLMatcher | None" = None  # for the whole answer
    reasoning: Reasoning = Reasoning.OFF
    reasoning_format: ReasoningFormat = THINK
    trigger: str = ""  # opens a tool call, which may stand in for the answer
    call: "LLMatcher | None" = None  # for what follows the trigger

    def forked(self) -> "Grammars":
        return dataclasses.replace(self, answer=self.answer and self.answer.deep_copy())


class _Phase(Enum):
    OPENING = auto()
    THINKING = auto()
    ANSWER = auto()
    FREE = auto()
    CALL = auto()


class Constraint:
    """One choice's progress through its grammars."""

    def __init__(self, grammars: Grammars, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._grammars, self._tokenizer, self._words = grammars.forked(), tokenizer, -(-vocabulary // 32)
        self._matcher = self._grammars.answer
        self._phase = _Phase.THINKING if grammars.reasoning is Reasoning.OPEN else _Phase.OPENING
        may_open = grammars.reasoning is Reasoning.MAY_OPEN
        self._think = tokenizer.token_id(grammars.reasoning_format.opener) if may_open else None
        self._escape = tokenizer.token_id(grammars.trigger)
        self._recent = b""

    @property
    def must_end(self) -> bool:
        return self._phase is _Phase.ANSWER and self._matcher is not None and self._matcher.is_stopped()

    @property
    def governs_the_end(self) -> bool:
        return self._grammars.answer is not None

    def mask(self, end_tokens: list[int]) -> Array | None:
        """One bit a token, or None if any token may come."""
        if self._phase is _Phase.THINKING and self.governs_the_end:
            return self._with(np.full(self._words, 2**32 - 1, np.uint32), end_tokens, False)
        if self._matcher is None or self._phase in (_Phase.THINKING, _Phase.FREE):
            return None
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: self._words].copy()
        self._check()
        openers = [token for token in (self._think, self._escape) if token is not None]
        return self._with(mask, openers, True) if self._phase is _Phase.OPENING else mask

    @staticmethod
    def _with(mask: Array, tokens: list[int], allowed: bool) -> Array:
        for token in tokens:
            bit = np.uint32(1 << token % 32)
            mask[token // 32] = mask[token // 32] | bit if allowed else mask[token // 32] & ~bit
        return mask

    def accept(self, token: int) -> None:
        if self._phase is _Phase.OPENING:
            free = self._matcher is None or token == self._escape
            self._phase = _Phase.THINKING if token == self._think else _Phase.FREE if free else _Phase.ANSWER
        if self._phase is _Phase.THINKING:
            if self._after(self._grammars.reasoning_format.closer, token) is not None:
                self._phase, self._think = _Phase.OPENING, None
        elif self._phase is _Phase.FREE:
            if self._grammars.call and (rest := self._after(self._grammars.trigger, token)) is not None:
                self._phase, self._matcher = _Phase.CALL, self._grammars.call.deep_copy()
                self._matcher.try_consume_tokens(self._tokenizer.encode(rest.decode(errors="ignore"), False))
        elif self._matcher:
            self._matcher.consume_token(token)  # an error shows in the next mask
            if self._phase is _Phase.CALL and self._matcher.is_accepting():
                self._phase = _Phase.FREE

    def _after(self, marker: str, token: int) -> bytes | None:
        """If the token completes the marker, whatever it holds beyond it."""
        recent = self._recent + self._tokenizer.piece(token)
        _, found, rest = recent.partition(marker.encode())
        self._recent = b"" if found else recent[-len(marker) :]
        return rest if found else None

    def _check(self) -> None:
        if self._matcher and self._matcher.is_error():
            reason = self._matcher.get_error().strip().split("\n")[0]
            raise RequestError(
                f"The schema or grammar cannot be followed any further: {reason:.300}", "structured_outputs"
            )

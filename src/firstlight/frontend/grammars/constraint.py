"""Applies a grammar to the right part of a reply: not to its reasoning, and to each tool call as it opens."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from firstlight.errors import RequestError
from firstlight.frontend.grammars.matcher import EitherMatcher, Grammar, Matcher
from firstlight.frontend.grammars.service import State
from firstlight.frontend.parsers.reasoning import THINK, Reasoning, ReasoningFormat
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.ir.floats import Array


@dataclass(frozen=True)
class Grammars:
    """One request's compiled grammars."""

    answer: Grammar | None = None  # for the whole answer
    reasoning: Reasoning = Reasoning.OFF
    reasoning_format: ReasoningFormat = THINK
    # Each text that opens a tool call, which may stand in for the answer, with the grammar of what follows it.
    calls: dict[str, Grammar] = field(default_factory=dict)
    call_ends_reasoning: bool = False
    instead: Grammar | None = None  # calls that may stand in for the answer, where no single token opens them
    calls_end_reply: bool = False  # after a call, anything but another call ends the reply


class _Phase(Enum):
    OPENING = auto()  # the next token decides between reasoning, a call and the answer
    THINKING = auto()
    ANSWER = auto()  # under the answer's grammar
    FREE = auto()  # under none, until a call opens
    CALL = auto()  # under a call's grammar
    OVER = auto()  # only an end token may come


class Constraint:
    """One choice's progress through its grammars. `lead` are tokens of the answer that are already written."""

    def __init__(
        self, grammars: Grammars, tokenizer: Tokenizer, vocabulary: int, lead: list[int] | None = None
    ) -> None:
        self._grammars, self._tokenizer, self._words = grammars, tokenizer, -(-vocabulary // 32)
        self._matcher: Matcher | EitherMatcher | None = Matcher(grammars.answer, lead) if grammars.answer else None
        if grammars.answer and grammars.instead:
            self._matcher = EitherMatcher(grammars.answer, grammars.instead)
        opening = _Phase.THINKING if grammars.reasoning is Reasoning.OPEN else _Phase.OPENING
        self._phase = _Phase.ANSWER if lead else opening
        may_open = grammars.reasoning is Reasoning.MAY_OPEN
        self._think = tokenizer.token_id(grammars.reasoning_format.opener) if may_open else None
        self._call_openers = [tokenizer.token_id(trigger) for trigger in grammars.calls]
        self._recent = b""  # the end of the text, in which a marker may have begun
        self._since_call: bytes | None = None  # the text after the last call, if calls end the reply

    @property
    def awaited(self) -> "Future[State] | None":
        """What the next mask still waits for."""
        return self._matcher.next_state if self._matcher and not self._matcher.next_state.done() else None

    @property
    def must_end(self) -> bool:
        if self._phase is _Phase.ANSWER and self._matcher:
            return self._matcher.state.is_stopped
        return self._phase is _Phase.OVER

    @property
    def governs_the_end(self) -> bool:
        return self._grammars.answer is not None

    def mask(self, end_tokens: list[int]) -> Array | None:
        """One bit a token, or None if any token may come."""
        if self._phase is _Phase.THINKING and self.governs_the_end:
            return self._with(np.full(self._words, 2**32 - 1, np.uint32), end_tokens, False)
        if self._phase is _Phase.OVER:
            return self._with(np.zeros(self._words, np.uint32), end_tokens, True)
        if self._matcher and self._phase is _Phase.CALL and self._matcher.state.is_accepting:
            self._phase = _Phase.FREE
            self._since_call = b"" if self._grammars.calls_end_reply and end_tokens else None
        if self._matcher is None or self._phase in (_Phase.THINKING, _Phase.FREE):
            return None
        if (state := self._matcher.state).error:
            message = f"The schema or grammar cannot be followed any further: {state.error:.300}"
            raise RequestError(message, "structured_outputs")
        mask = np.frombuffer(state.mask, np.uint32)[: self._words].copy()
        openers = [token for token in (self._think, *self._call_openers) if token is not None]
        return self._with(mask, openers, True) if self._phase is _Phase.OPENING else mask

    @staticmethod
    def _with(mask: Array, tokens: list[int], allowed: bool) -> Array:
        for token in tokens:
            bit = np.uint32(1 << token % 32)
            mask[token // 32] = mask[token // 32] | bit if allowed else mask[token // 32] & ~bit
        return mask

    def accept(self, token: int) -> None:
        if self._phase is _Phase.OPENING:
            free = self._matcher is None or token in self._call_openers
            self._phase = _Phase.THINKING if token == self._think else _Phase.FREE if free else _Phase.ANSWER
        elif self._phase is _Phase.THINKING and self._grammars.call_ends_reasoning and token in self._call_openers:
            self._phase = _Phase.FREE
        if self._phase is _Phase.THINKING:
            if self._after([self._grammars.reasoning_format.closer], token):
                self._phase, self._think = _Phase.OPENING, None
        elif self._phase is _Phase.FREE:
            if self._grammars.calls and (found := self._after(list(self._grammars.calls), token)):
                self.close()
                trigger, rest = found
                lead = self._tokenizer.encode(rest.decode(errors="ignore"), False)
                self._phase, self._matcher = _Phase.CALL, Matcher(self._grammars.calls[trigger], lead)
            elif self._since_call is not None:
                # A mask that offered only a call or the end would push the model into calls that it did not mean.
                self._since_call = (self._since_call + self._tokenizer.piece(token)).lstrip()
                if not any(trigger.encode().startswith(self._since_call) for trigger in self._grammars.calls):
                    self._phase = _Phase.OVER
        elif self._matcher and self._phase is not _Phase.OVER:
            self._matcher.accept(token)

    def close(self) -> None:
        if self._matcher:
            self._matcher.close()

    def _after(self, markers: list[str], token: int) -> tuple[str, bytes] | None:
        """If the token completes one of the markers: that one, and whatever the token holds beyond it."""
        recent = self._recent + self._tokenizer.piece(token)
        found = next((marker for marker in markers if marker.encode() in recent), None)
        self._recent = b"" if found else recent[-max(len(marker.encode()) for marker in markers) :]
        return (found, recent.partition(found.encode())[2]) if found else None

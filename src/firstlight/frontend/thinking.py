"""Follows a reply's reasoning token by token, to count it and to end it at a budget."""

from firstlight.frontend.parsers.formats import HARMONY, ReplyFormat
from firstlight.frontend.parsers.harmony import ANALYSIS
from firstlight.frontend.parsers.reasoning import THINK, Reasoning, ReasoningFormat
from firstlight.frontend.stream import partial_match
from firstlight.frontend.tokenizer import Tokenizer

GRACE_TOKENS = 3  # that may pass the budget to finish a character, or the end marker


def markers_of(form: ReplyFormat) -> ReasoningFormat:
    """Without a reasoning parser, the model may still reason, so <think> is assumed."""
    return ANALYSIS if form.tools is HARMONY else form.reasoning or THINK


def state_after(prompt: list[int], form: ReplyFormat, tokenizer: Tokenizer) -> Reasoning:
    """The prompt may end in the middle of reasoning. Only what follows its last special token counts for that."""
    markers = markers_of(form)
    text = tokenizer.decode(prompt)
    _, opened, rest = text.rpartition(markers.opener)
    if opened and markers.closer not in rest and tokenizer.special_ids.isdisjoint(tokenizer.encode(rest, False)):
        return Reasoning.OPEN
    return markers.state_after(text)


class Thinking:
    """The reasoning of one choice. A shallow copy follows another choice from the same point."""

    def __init__(self, form: ReplyFormat, state: Reasoning, tokenizer: Tokenizer, budget: int | None = None) -> None:
        markers, calls = markers_of(form), form.tools
        self.count = 0  # the tokens between the markers
        self.owes_answer = False  # its reasoning was cut, and only blanks have followed
        self._tokenizer, self._budget = tokenizer, budget
        self._opener, self._reopens = markers.opener.encode(), markers.reopens or markers is ANALYSIS
        self._ends = [markers.closer.encode(), *([calls.opener.encode()] if calls and calls.ends_reasoning else [])]
        self._closer = () if budget is None else tuple(tokenizer.encode(markers.closer, False))
        self._is_open = state is Reasoning.OPEN
        self._may_open = state is Reasoning.MAY_OPEN or self._reopens
        self._recent: tuple[bytes, ...] = ()  # the last tokens, as many as a marker can span
        self._forcing: tuple[int, ...] = ()
        self._check_budget()

    @property
    def forced(self) -> int | None:
        """The token that has to come next, if any does."""
        return self._forcing[0] if self._forcing else None

    def room_for_drafts(self, most: int) -> int:
        """How many draft tokens may follow, so that the budget cannot run out among them."""
        if self.owes_answer:
            return 0
        if self._budget is None or not (self._is_open or self._may_open):
            return most
        return max(0, min(most, self._budget - self.count - 1))

    def accept(self, token: int) -> None:
        if self._forcing:
            self._forcing = self._forcing[1:]
            self._is_open, self._may_open, self._recent = bool(self._forcing), self._reopens, ()
            self.owes_answer = True
            return
        self.owes_answer = self.owes_answer and not self._tokenizer.piece(token).strip()
        if not (self._is_open or self._may_open):
            return
        self._recent = (*self._recent[-max(map(len, (self._opener, *self._ends))) :], self._tokenizer.piece(token))
        text = b"".join(self._recent)
        if self._is_open:
            self.count += 1
            if end := next((end for end in self._ends if end in text), None):
                self.count -= self._tokens_from(text.index(end))
                self._is_open, self._may_open, self._recent = False, self._reopens, ()
        elif self._opener in text if self._reopens else text.lstrip().startswith(self._opener):
            self._is_open, self._recent = True, ()
        else:
            self._may_open = self._reopens or self._opener.startswith(text.lstrip())
        self._check_budget()

    def _tokens_from(self, start: int) -> int:
        """How many of the recent tokens begin at this byte or later."""
        return sum(len(b"".join(self._recent[:place])) >= start for place in range(len(self._recent)))

    def _check_budget(self) -> None:
        if self._is_open and self._budget is not None and self.count >= self._budget:
            text = b"".join(self._recent).decode(errors="replace")
            is_midway = text.endswith("\ufffd") or partial_match(text, [self._ends[0].decode()])
            if not is_midway or self.count >= self._budget + GRACE_TOKENS:
                self._forcing = self._closer

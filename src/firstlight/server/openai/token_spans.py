"""Finds the tokens behind each piece of a parsed reply, so that its text gets its own logprobs and no others."""

import codecs
from collections import deque
from collections.abc import Iterator

from firstlight.engine.delta import Delta, Scored
from firstlight.frontend.tokenizer import Tokenizer


class TokenSpans:
    """Places are counted in characters of the reply's text, as the engine sends it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._decoder = tokenizer, codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tokens: deque[tuple[int, int, Scored]] = deque()  # unclaimed, each with its start and end
        self._spelled = 0  # by all tokens so far
        self._unclaimed, self._start = "", 0  # text that the parser has been given, and its place

    def slices(self, delta: Delta) -> Iterator[str]:
        """A delta's text, a token at a time. What the parser then gives out lies at the end of what it has had."""
        request, first, done = delta.request, self._start + len(self._unclaimed), 0
        for scored in delta.logprobs:
            token, start = scored.token, self._spelled
            is_hidden = token in self._tokenizer.special_ids and token not in request.visible
            if not (is_hidden and request.params.skip_special_tokens):
                self._spelled += len(self._decoder.decode(self._tokenizer.piece(token)))
            self._tokens.append((start, self._spelled, scored))
            if text := delta.text[done : max(done, self._spelled - first)]:
                self._unclaimed, done = self._unclaimed + text, done + len(text)
                yield text
        self._unclaimed += delta.text[done:]
        yield delta.text[done:]

    def claim(self, text: str) -> list[Scored]:
        """The tokens of a piece. Those before it were markup, or belong to pieces that nobody claimed."""
        at = self._unclaimed.rfind(text)
        stop = at + len(text) if at >= 0 else len(self._unclaimed)  # not found, if a marker was cut out of it
        start, end = self._start + (at if at >= 0 else max(0, stop - len(text))), self._start + stop
        self._unclaimed, self._start = self._unclaimed[stop:], end
        claimed = []
        while self._tokens and self._tokens[0][0] < end:
            first, last, scored = self._tokens.popleft()
            if last > start or first == start:  # a token that holds part of a character has no width
                claimed.append(scored)
        return claimed

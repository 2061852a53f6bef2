"""Tokenizes a long text window by window. In one call, it takes over 100 bytes a character and cannot be stopped."""

import bisect
from typing import Any, NamedTuple

from firstlight.errors import RequestError
from firstlight.frontend.turns import checkpoint

WINDOW = 1 << 16  # characters
MARGIN = 1024  # between a seam and the edge of either window
AGREEING = 3  # tokens on each side of a seam
# In a long run of one character, only some starts fall into step. A prime stride reaches each within this many tries.
STRIDE, TRIES = 131, 256


class _Window(NamedTuple):
    ids: list[int]
    starts: list[int]  # of each token in the whole text

    def place(self, position: int) -> int:
        return bisect.bisect_left(self.starts, position)

    def around(self, position: int) -> tuple[list[int], list[int]]:
        near = slice(max(0, self.place(position) - AGREEING), self.place(position) + AGREEING)
        return self.ids[near], self.starts[near]


def _window(backend: Any, text: str, start: int, size: int) -> _Window:
    checkpoint()
    (encoding,) = backend.encode_batch([text[start : start + size]], add_special_tokens=False)
    return _Window(encoding.ids, [start + first for first, _ in encoding.offsets])


def _next_start(backend: Any, text: str, window: _Window, end: int) -> int:
    """A place from which tokenizing soon gives the window's own tokens, so that the two can be joined."""
    for start in range(end - 2 * MARGIN, end - 2 * MARGIN - STRIDE * TRIES, -STRIDE):
        if _window(backend, text, start, 2 * MARGIN).around(start + MARGIN) == window.around(start + MARGIN):
            return start
    raise RequestError("The text has a run of over 30,000 characters that cannot be tokenized in parts.", "prompt")


def encode(backend: Any, text: str, most: float) -> list[int]:
    """It may stop early, once it has more than `most` tokens."""
    ids: list[int] = []
    start = seam = 0
    while len(ids) <= most:
        window = _window(backend, text, start, WINDOW)
        if start + WINDOW >= len(text):
            return ids + window.ids[window.place(seam) :]
        start = _next_start(backend, text, window, start + WINDOW)
        ids += window.ids[window.place(seam) : window.place(start + MARGIN)]
        seam = start + MARGIN
    return ids

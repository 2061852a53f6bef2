"""The pieces of an answer, on their way out of the engine."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from firstlight.engine.stats import Timeline
from firstlight.frontend.request import Request
from firstlight.ir.floats import Array


class Scored(NamedTuple):
    """A token's logprob and rank, and the likeliest tokens at its position with their logprobs."""

    token: int
    logprob: float
    rank: int
    packed_top: bytes  # tokens as int32, then logprobs as float32: a tenth of the size of Python's numbers
    is_listed: bool = False  # the request named the alternatives, so they need not be the likeliest

    @property
    def top(self) -> list[tuple[int, float]]:
        count = len(self.packed_top) // 8
        values = struct.unpack(f"{count}i{count}f", self.packed_top)
        return list(zip(values[:count], values[count:], strict=True))

    @property
    def top_arrays(self) -> tuple[Array, Array]:
        tokens, logprobs = np.frombuffer(self.packed_top, np.int32).reshape(2, -1)
        return tokens, logprobs.view(np.float32)

    @property
    def ranked(self) -> list[tuple[int, float, int | None]]:
        """Token, logprob and rank: its own first, then the alternatives'. A listed one's rank is not known."""
        others = ((*entry, None if self.is_listed else rank) for rank, entry in enumerate(self.top, 1))
        return [(self.token, self.logprob, self.rank), *(entry for entry in others if entry[0] != self.token)]


@dataclass
class Delta:
    """What one choice has gained since its last delta. A choice's first delta brings the prompt's logprobs."""

    request: Request
    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Scored] = field(default_factory=list)
    prompt_logprobs: list[Scored] = field(default_factory=list)  # from the second token on
    pooled: Array | None = None  # float32, for a request that pools
    cached_tokens: int = 0
    finish_reason: str | None = None  # stop, length, repetition or error
    stop_reason: int | str | None = None  # the stop string or token
    error: Exception | None = None
    timeline: Timeline | None = None  # on the last delta
    unfound: int = 0  # on a beam search's last: the choices that will not come, since its constraints allow no more

    @property
    def logprob_count(self) -> int:
        """With the alternatives."""
        return sum(len(own) * (1 + len(own[0].packed_top) // 8) for own in (self.logprobs, self.prompt_logprobs) if own)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.cached_tokens = later.cached_tokens
        self.finish_reason, self.stop_reason, self.timeline = later.finish_reason, later.stop_reason, later.timeline

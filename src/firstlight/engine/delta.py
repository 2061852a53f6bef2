"""The pieces of an answer, on their way out of the engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from firstlight.engine.stats import Timeline
from firstlight.frontend.request import Request


class Scored(NamedTuple):
    """A token's logprob and rank, and the likeliest tokens at its position with their logprobs."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]


@dataclass
class Delta:
    """What one choice has gained since its last delta. A choice's first delta brings the prompt's logprobs."""

    request: Request
    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Scored] = field(default_factory=list)
    prompt_logprobs: list[Scored] = field(default_factory=list)  # from the second token on
    cached_tokens: int = 0
    finish_reason: str | None = None  # stop, length or error
    stop_reason: int | str | None = None  # the stop string or token
    error: Exception | None = None
    timeline: Timeline | None = None  # on the last delta

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.cached_tokens = later.cached_tokens
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason

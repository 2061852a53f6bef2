"""A checked request on its way into the engine, and the pieces of its answer on their way out."""

import hashlib
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from firstlight.config.sampling import SamplingParams
from firstlight.engine.stats import Timeline
from firstlight.kernels.batch import Picture
from firstlight.kernels.floats import Array
from firstlight.kernels.ops import BLOCK_TOKENS
from firstlight.text.constraint import Rules


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None = None
    cache_salt: str | None = None
    pictures: tuple[Picture, ...] = ()

    @property
    def salts(self) -> dict[int, bytes]:
        """By block: what its cache depends on besides its tokens. Later blocks inherit it through their parents."""
        salts = {0: b"salt:" + hashlib.sha256(self.cache_salt.encode()).digest()} if self.cache_salt else {}
        for picture in self.pictures:
            block, offset = divmod(picture.start, BLOCK_TOKENS)
            salts[block] = salts.get(block, b"") + b"picture:" + bytes([offset]) + picture.key
        return salts


@dataclass(eq=False)
class Request:
    id: str
    prompt: Prompt
    params: SamplingParams
    max_tokens: int  # within the context
    stream: bool = False  # report every step, not only the end
    priority: int = 0
    allowed: Array | None = None  # a token mask
    bad_words: list[list[int]] = field(default_factory=list)
    rules: Rules | None = None
    visible: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser to find
    arrived: float = field(default_factory=time.monotonic)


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

"""What the engine needs of a model that guesses tokens."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from firstlight.ir.batch import Picture, Samples
from firstlight.runner.batching import Draw
from firstlight.scheduler.scheduler import Scheduler
from firstlight.scheduler.sequence import Chunk, Sequence

LIKELIEST = Draw(logprobs=0)
Ran = list[tuple[Chunk, tuple[Picture, ...]]]  # a step's chunks, with their prompts' pictures


class Guess(NamedTuple):
    token: int
    confidence: float  # the probability that the drafter gives it


Guesses = dict[Sequence, Guess]


def read_guesses(sequences: Iterable[Sequence], samples: Samples) -> Guesses:
    pairs = zip(sequences, samples.tokens.tolist(), samples.logprobs.tolist(), strict=True)
    return {sequence: Guess(token, math.exp(logprob)) for sequence, token, logprob in pairs if logprob <= 0}


class Drafter(Protocol):
    """Each call is one pass of its model. It may leave out any sequence for which it has no room."""

    rows: int  # in the last pass

    def begin(self, ran: Ran, scheduler: Scheduler, wanted: Mapping[Sequence, int]) -> Guesses:
        """The first of up to `wanted` tokens. It is called after every step, before the next one is scheduled."""

    def extend(self, drafts: Mapping[Sequence, list[int]]) -> Guesses:
        """The token that follows each draft. The last pass guessed its last token."""

    def forget(self, sequence: Sequence) -> None:
        """It has ended."""

    def forget_prefixes(self) -> None: ...

"""Between two steps, gives each sequence as many draft tokens as are likely to pay."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from firstlight.engine.drafting.drafter import Drafter, Guess, Guesses, Ran
from firstlight.engine.drafting.payoff import Payoff
from firstlight.scheduler.scheduler import Scheduler
from firstlight.scheduler.sequence import Sequence

TRIAL_SHARE = 0.015  # of the time goes to finding out whether drafts have begun to pay again
TRIAL_ROUNDS = 3


@dataclass(frozen=True)
class Drafting:
    new_drafter: Callable[[], Drafter]  # with an empty cache
    tokens: int  # the most in a draft
    sequences: int  # the most in a pass
    vocabulary: int  # of the model that is served


class Rounds:
    """While drafts do not pay, one sequence gets a single guess now and then, so that the evidence stays fresh."""

    def __init__(self, drafting: Drafting, scheduler: Scheduler) -> None:
        self._settings, self._scheduler = drafting, scheduler
        self.drafter, self._payoff = drafting.new_drafter(), Payoff()
        self._ran: Ran = []
        self._wanted: dict[Sequence, int] = {}
        self._guesses: dict[Sequence, list[Guess]] = {}  # also those that were not worth a row
        self._drafting_seconds = self._trial_seconds = 0.0
        self._step_seconds: float | None = None  # of the last step, if it only decoded
        self._trials = self._tokens = 0

    @property
    def is_due(self) -> bool:
        return bool(self._ran)

    def note_step(self, ran: Ran, seconds: float) -> None:
        """Call it before the step's tokens are taken in."""
        self._ran, self._tokens = ran, 0
        self._step_seconds = seconds if all(chunk.sequence.is_decoding for chunk, _ in ran) else None
        self._trial_seconds = min(0, self._trial_seconds + TRIAL_SHARE * seconds)

    def note_tokens(self, sequence: Sequence, known: int, room: int) -> None:
        """A step took the sequence beyond `known` tokens, and it can use a draft of up to `room`."""
        for guess, token in zip(self._guesses.pop(sequence, ()), sequence.tokens[known:], strict=False):
            self._payoff.observe_guess(guess.confidence, guess.token == token)
        self._tokens += len(sequence.tokens) - known
        if room > 0:
            self._wanted[sequence] = min(room, self._settings.tokens)

    def forget(self, sequence: Sequence) -> None:
        self._wanted.pop(sequence, None)
        self._guesses.pop(sequence, None)
        self.drafter.forget(sequence)

    def draft(self) -> None:
        began, payoff = time.monotonic(), self._payoff
        payoff.set_load(len(self._ran))
        if self._step_seconds and self._tokens:
            rows = sum(len(chunk.tokens) for chunk, _ in self._ran)
            payoff.observe_step(rows, self._step_seconds, self._drafting_seconds, self._tokens)
        wanted, is_trial = self._choose()
        ran, self._ran, self._wanted = self._ran, [], {}
        chances, passed = dict.fromkeys(wanted, 1.0), began
        guesses = self.drafter.begin(ran, self._scheduler, wanted)
        self._guesses = {sequence: [] for sequence in guesses}
        while guesses:
            now = time.monotonic()
            if self.drafter.rows <= len(ran) * (self._settings.tokens + 1):  # it was not catching up
                payoff.observe_pass(len(guesses), now - passed)
            kept, passed = self._keep(guesses, chances, is_trial), now
            going = {sequence: sequence.drafts for sequence in kept if len(sequence.drafts) < wanted[sequence]}
            is_worth_it = going and payoff.is_worth_a_pass(chances[sequence] for sequence in going)
            guesses = self.drafter.extend(going) if is_worth_it else {}
        self._drafting_seconds = time.monotonic() - began
        if is_trial:
            self._trial_seconds -= self._drafting_seconds + payoff.row_seconds

    def _choose(self) -> tuple[dict[Sequence, int], bool]:
        """The sequences that get drafts, and whether that is only a trial."""
        wanted = dict(list(self._wanted.items())[: self._settings.sequences])
        if not (wanted and self._payoff.is_measured):
            return {}, False
        if self._payoff.is_worth_a_pass([1.0] * len(wanted)):
            return wanted, False
        if not self._trials and self._trial_seconds < 0:
            return {}, False
        self._trials = (self._trials or TRIAL_ROUNDS) - 1
        return {next(iter(wanted)): 1}, True

    def _keep(self, guesses: Guesses, chances: dict[Sequence, float], is_trial: bool) -> list[Sequence]:
        """Adds the guesses that are worth checking to their drafts."""
        kept = []
        for sequence, guess in guesses.items():
            self._guesses[sequence].append(guess)
            chances[sequence] *= self._payoff.chance(guess.confidence)
            is_token = 0 <= guess.token < self._settings.vocabulary
            if is_token and (is_trial or self._payoff.is_worth_a_row(chances[sequence])):
                sequence.drafts.append(guess.token)
                kept.append(sequence)
        return kept

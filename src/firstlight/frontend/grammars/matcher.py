"""A checked grammar, and one choice's place in it."""

import itertools
import weakref
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from firstlight.config import limits
from firstlight.errors import RequestError
from firstlight.frontend.grammars.service import State
from firstlight.frontend.sandbox.queues import Owner, Sandbox, Tier
from firstlight.frontend.sandbox.worker import Worker, WorkerLostError

# A grammar is first tried away from the workers that make masks, since it may take seconds or crash.
TRIALS = Tier(0.2, 128 << 20, Tier(limits.GRAMMAR_SECONDS, limits.GRAMMAR_MEMORY), newest_first=True)
MASKS = Tier(0.3, 256 << 20, Tier(limits.GRAMMAR_SECONDS, limits.GRAMMAR_MEMORY))
SLOW_MASK_SECONDS = 0.05
_keys = itertools.count()
_ended: "weakref.WeakKeyDictionary[Worker, list[int]]" = weakref.WeakKeyDictionary()  # matchers that it may forget


@dataclass(frozen=True, eq=False)
class Grammar:
    text: str
    first: State
    sandbox: Sandbox
    owner: Owner


class Matcher:
    """It keeps its tokens, so that any worker can take over from one that was lost."""

    def __init__(self, grammar: Grammar, lead: list[int] | None = None) -> None:
        self._grammar, self._lead, self._key = grammar, lead or [], next(_keys)
        self._tokens: list[int] = []
        self._worker: Worker | None = None
        self._sent = 0
        self.next_state: Future[State] = Future()
        if lead:
            self._ask()
        else:
            self.next_state.set_result(grammar.first)

    @property
    def state(self) -> State:
        """It blocks until `next_state` is done."""
        try:
            return self.next_state.result()
        except WorkerLostError as error:
            return State(error=f"it {error}")
        except RequestError as error:
            return State(error=str(error))

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        self._ask()

    def close(self) -> None:
        self.next_state.cancel()
        self._leave_worker()

    def _ask(self) -> None:
        self.next_state = self._grammar.sandbox.submit(MASKS, self._grammar.owner, self._advance)

    def _leave_worker(self) -> None:
        if worker := self._worker:
            _ended.setdefault(worker, []).append(self._key)

    def _advance(self, worker: Worker) -> State:
        opening = None
        if worker is not self._worker:
            self._leave_worker()
            self._worker, self._sent, opening = worker, 0, (self._grammar.text, self._lead)
        waiting = _ended.setdefault(worker, [])
        ended = [waiting.pop() for _ in range(len(waiting))]
        tokens, self._sent = self._tokens[self._sent :], len(self._tokens)
        state: State = worker.call("advance", self._key, opening, tokens, ended)
        if not opening and worker.last_seconds > SLOW_MASK_SECONDS:
            self._grammar.owner.is_slow = True
        if self.next_state.cancelled():
            self._leave_worker()
        return state


class EitherMatcher:
    """Follows two grammars until a token fits only one. As one grammar, the lexer would have to choose too early."""

    def __init__(self, *grammars: Grammar) -> None:
        self._matchers = list(map(Matcher, grammars))

    @property
    def next_state(self) -> "Future[State]":
        futures = [matcher.next_state for matcher in self._matchers]
        return next((future for future in futures if not future.done()), futures[0])

    @property
    def state(self) -> State:
        states = [matcher.state for matcher in self._matchers]
        if len(states) == 1 or any(state.error for state in states):
            return max(states, key=lambda state: bool(state.error))
        mask = np.bitwise_or.reduce([np.frombuffer(state.mask, np.uint8) for state in states]).tobytes()
        return State(mask, any(state.is_accepting for state in states), all(state.is_stopped for state in states))

    def accept(self, token: int) -> None:
        fitting = [own for own in self._matchers if own.state.mask and own.state.mask[token // 8] >> token % 8 & 1]
        for matcher in self._matchers:
            if matcher in fitting or not fitting:
                matcher.accept(token)
            else:
                matcher.close()
        self._matchers = fitting or self._matchers

    def close(self) -> None:
        for matcher in self._matchers:
            matcher.close()

"""Runs the engines on the caller's own thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from firstlight.engine.core import Engine
from firstlight.engine.routing import Router
from firstlight.offline.answer import Answer


class Stepper:
    """`add`, `abort` and `step` belong inside `guarded`."""

    def __init__(self, engines: list[Engine]) -> None:
        self._engines, self._lock = engines, threading.Lock()
        self._open: dict[object, Answer] = {}  # by request
        self._router, self._is_torn = Router(len(engines)), False

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """One thread at a time. After an exception, such as Ctrl-C, all open requests count as aborted."""
        with self._lock, contextlib.ExitStack() as stack:
            self._mend()  # in case a second exception cut that short
            stack.callback(self._mend)
            self._is_torn = True
            for engine in self._engines:
                stack.enter_context(engine.interruptible())
            yield
            self._is_torn = False

    def _mend(self) -> None:
        if self._is_torn:
            for answer in self._open.values():
                answer.abort()
            self._open, self._router, self._is_torn = {}, Router(len(self._engines)), False

    def add(self, answer: Answer) -> None:
        self._open[answer.request] = answer
        self._engines[self._router.assign(answer.request)].add(answer.request)

    def abort(self, answer: Answer) -> None:
        if self._open.pop(answer.request, None):
            self._engines[self._router.release(answer.request)].abort(answer.request)
            answer.abort()

    def step(self) -> list[Answer]:
        """Returns those that ended. One choice's error ends its whole request."""
        busy, ended = [engine for engine in self._engines if engine.busy], []
        for engine in busy:
            engine.launch()
        for delta in [delta for engine in busy for delta in engine.step()]:
            if answer := self._open.get(delta.request):
                answer.put(delta)
                if not answer.unfinished:
                    del self._open[delta.request]
                    self._router.release(delta.request)
                elif answer.error:
                    self.abort(answer)
                ended += [] if answer.unfinished else [answer]
        return ended

    def finish(self, answers: Sequence[Answer], advance: Callable[[int], object]) -> None:
        """Run these to their ends, adding any that are new. One's error ends them all, and is raised."""
        with self.guarded():
            awaited = {answer for answer in answers if answer.unfinished}
            advance(len(answers) - len(awaited))
            for answer in answers:
                if answer.unfinished and answer.request not in self._open:
                    self.add(answer)
            while awaited or (not self._open and any(engine.busy for engine in self._engines)):
                ended = awaited.intersection(self.step())
                awaited -= ended
                advance(len(ended))
                while awaited and any(answer.error for answer in ended):
                    self.abort(awaited.pop())
        for answer in answers:  # outside the guard, since the engines and their caches are still sound
            if answer.error:
                raise answer.error

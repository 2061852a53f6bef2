"""Carries requests from the event loop to the engine's thread, and deltas back."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from firstlight.engine.core import Engine
from firstlight.engine.loop import EngineLoop
from firstlight.engine.request import Delta, Request
from firstlight.errors import EngineError

STOP_SECONDS = 5


class Answers:
    """The deltas of one HTTP request. Unread ones merge, so a slow reader holds up nobody and piles up nothing."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.unfinished = sum(request.params.n for request in requests)
        self._pending: dict[tuple[Request, int], Delta] = {}
        self._changed = asyncio.Event()
        self._error: Exception | None = None

    def put(self, delta: Delta) -> None:
        if (earlier := self._pending.setdefault((delta.request, delta.index), delta)) is not delta:
            earlier.extend(delta)
        if delta.finish_reason:
            self.unfinished -= 1
        if delta.finish_reason == "error":
            self._error = EngineError(str(delta.stop_reason))
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while self.unfinished or self._pending or self._error:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            deltas, self._pending = self._pending, {}
            for delta in deltas.values():
                yield delta


class Bridge:
    """Create and use it on the event loop's thread."""

    def __init__(self, engine: Engine) -> None:
        loop = asyncio.get_running_loop()
        self.engines = [engine]
        self.failure: BaseException | None = None
        self.failed = asyncio.Event()
        self._open: dict[Request, Answers] = {}

        def publish(deltas: list[Delta]) -> None:
            loop.call_soon_threadsafe(self._deliver, deltas)

        def fail(error: BaseException) -> None:
            loop.call_soon_threadsafe(self._fail, error)

        self._engine = EngineLoop(engine, publish, fail)

    @contextmanager
    def submit(self, requests: list[Request]) -> Iterator[Answers]:
        """Leaving the block aborts whatever has not finished."""
        if self.failure:
            raise self._stopped()
        answers = Answers(requests)
        for request in requests:
            self._open[request] = answers
            self._engine.add(request)
        try:
            yield answers
        finally:
            for request in requests:
                del self._open[request]
                if answers.unfinished:
                    self._engine.abort(request)

    def close(self) -> None:
        self._engine.stop(STOP_SECONDS)

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if answers := self._open.get(delta.request):
                answers.put(delta)

    def _stopped(self) -> EngineError:
        return EngineError("The engine has stopped. The server's log has the cause.")

    def _fail(self, error: BaseException) -> None:
        self.failure = error
        for answers in self._open.values():
            answers.fail(self._stopped())
        self.failed.set()

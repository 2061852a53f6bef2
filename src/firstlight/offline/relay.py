"""Carries requests from any event loop to the engines' threads, and their answers back."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from functools import partial

from firstlight.console import log
from firstlight.engine.core import Engine
from firstlight.engine.delta import Delta
from firstlight.engine.loop import EngineLoop
from firstlight.engine.routing import Router
from firstlight.errors import EngineError
from firstlight.offline.answer import Answer

STOP_SECONDS = 10  # for the step in progress
DRAIN_SECONDS = 0.01  # between looks at whether requests still run


class Reader:
    """One call's place in the relay, from before its request is checked. Make it on the call's event loop."""

    def __init__(self, request_id: str) -> None:
        self.request_id, self.loop, self.changed = request_id, asyncio.get_running_loop(), asyncio.Event()
        self.answer: Answer | None = None
        self.is_aborted = False


def _set_all(readers: list[Reader]) -> None:
    for reader in readers:
        reader.changed.set()


class Relay:
    """Safe on any thread. Hold `lock` to read an answer.

    Unlike the server's AsyncEngine, it belongs to no one event loop, and it queues without a limit.
    """

    def __init__(self, engines: list[Engine]) -> None:
        self.lock = threading.RLock()  # a generator that is collected aborts its request, on whichever thread
        self.failure: EngineError | None = None
        self.is_paused = False
        self._readers: dict[Reader, None] = {}
        self._held: list[Reader] = []  # during a pause
        self._running: dict[object, Reader] = {}  # by request
        self._calls: set[Future[None]] = set()
        self._router, self._pid = Router(len(engines)), os.getpid()
        self._loops = [(engine, EngineLoop(engine, self._deliver, self._fail)) for engine in engines]

    @property
    def open(self) -> int:
        return len(self._readers)

    def check(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("The engine's thread stayed in the parent process. Make the AsyncLLM after the fork.")
        if self.failure:
            raise EngineError(str(self.failure)) from self.failure.__cause__

    def enter(self, request_id: str) -> Reader:
        with self.lock:
            self.check()
            self._readers[reader := Reader(request_id)] = None
            return reader

    def submit(self, reader: Reader, answer: Answer) -> None:
        with self.lock:
            self.check()
            reader.answer = answer
            answer.request.call = object()  # calls share the engine fairly, and each request here is one
            if reader.is_aborted:
                answer.abort()
            elif self.is_paused:
                self._held.append(reader)
            else:
                self._running[answer.request] = reader
                self._loops[self._router.assign(answer.request)][1].add(answer.request)

    def end(self, reader: Reader) -> None:
        """Abort whatever is left of it."""
        with self.lock:
            reader.is_aborted = True
            self._readers.pop(reader, None)
            if (answer := reader.answer) and not self.failure:
                if self._running.pop(answer.request, None):
                    replica = self._router.release(answer.request)
                    if answer.unfinished:
                        self._loops[replica][1].abort(answer.request)
                answer.abort()

    def abort(self, request_ids: set[str] | None) -> None:
        """None stands for all."""
        with self.lock:
            chosen = [item for item in list(self._readers) if request_ids is None or item.request_id in request_ids]
            for reader in chosen:
                self.end(reader)
            self._wake(chosen)

    async def pause(self, mode: str) -> None:
        self.is_paused = True
        if mode == "abort":
            self.abort(None)
        elif mode == "wait":
            await self.on_engines(lambda _, loop: setattr(loop, "is_paused", False))  # if an earlier pause kept some
            while self._running and self.is_paused:
                await asyncio.sleep(DRAIN_SECONDS)
        await self.on_engines(self._follow_pause)

    async def resume(self) -> None:
        with self.lock:
            held, self._held, self.is_paused = self._held, [], False
            for reader in held:
                if reader.answer:
                    self.submit(reader, reader.answer)
        await self.on_engines(self._follow_pause)

    def _follow_pause(self, _: Engine, loop: EngineLoop) -> None:
        loop.is_paused = self.is_paused

    async def on_engines(self, work: Callable[[Engine, EngineLoop], object]) -> None:
        """Run it on each engine's thread, between two steps."""

        def run(engine: Engine, loop: EngineLoop, done: Future[None]) -> None:
            work(engine, loop)
            with contextlib.suppress(InvalidStateError):  # its caller has left
                done.set_result(None)

        for engine, loop in self._loops:
            with self.lock:
                self.check()
                self._calls.add(done := Future[None]())
                done.add_done_callback(self._calls.discard)
                loop.call(partial(run, engine, loop, done))
            await asyncio.wrap_future(done)
        self.check()

    def close(self) -> None:
        self._end_all(EngineError("The engine has been shut down."))
        loops, self._loops = self._loops, []
        for _, loop in loops:
            with contextlib.suppress(RuntimeError):  # the garbage collector calls this on the engine's own thread
                loop.stop(STOP_SECONDS)
        for engine, _ in loops:
            engine.workers.close()

    def _deliver(self, deltas: list[Delta]) -> None:
        with self.lock:
            due = {}
            for delta in deltas:
                if (reader := self._running.get(delta.request)) and (answer := reader.answer):
                    answer.put(delta)
                    if answer.error or not answer.unfinished:
                        self.end(reader)
                    due[reader] = answer.is_due
            self._wake(reader for reader, is_due in due.items() if is_due)

    def _wake(self, readers: Iterable[Reader]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[Reader]] = {}
        for reader in readers:
            by_loop.setdefault(reader.loop, []).append(reader)
        for loop, own in by_loop.items():
            try:
                loop.call_soon_threadsafe(_set_all, own)
            except RuntimeError:  # the loop has closed, so nobody will read them
                for reader in own:
                    self.end(reader)

    def _fail(self, cause: BaseException) -> None:
        detail = cause if isinstance(cause, EngineError) else f"{type(cause).__name__}: {cause}"
        error = EngineError(f"The engine has stopped. {detail}")
        error.__cause__ = cause
        if not self.failure:
            log.error("%s", error)
        self._end_all(error)

    def _end_all(self, error: EngineError) -> None:
        with self.lock:
            self.failure = self.failure or error
            readers, self._readers, self._running, self._held = list(self._readers), {}, {}, []
            self._wake(readers)
            for done in list(self._calls):
                with contextlib.suppress(InvalidStateError):
                    done.set_result(None)

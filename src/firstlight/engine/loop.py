"""Runs an engine on a thread of its own, for callers that come and go."""

import queue
import threading
from collections.abc import Callable
from functools import partial

from firstlight.engine.core import Engine
from firstlight.engine.delta import Delta
from firstlight.frontend.request import Request


def _throw(error: Exception) -> None:
    raise error


class EngineLoop:
    """`publish` gets each step's deltas, and `fail` the error that ended the loop, both on the loop's thread."""

    def __init__(
        self, engine: Engine, publish: Callable[[list[Delta]], None], fail: Callable[[BaseException], None]
    ) -> None:
        self._engine, self._publish, self._fail = engine, publish, fail
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="firstlight-engine", daemon=True)
        self._thread.start()
        engine.workers.watch(lambda error: self._inbox.put(partial(_throw, error)))

    def add(self, request: Request) -> None:
        self._inbox.put(partial(self._engine.add, request))

    def abort(self, request: Request) -> None:
        self._inbox.put(partial(self._engine.abort, request))

    def stop(self, timeout: float) -> None:
        self._inbox.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            while True:
                while not self._engine.busy or not self._inbox.empty():
                    if (order := self._inbox.get()) is None:
                        return
                    order()
                if deltas := self._engine.step():
                    self._publish(deltas)
        except BaseException as error:
            self._fail(error)

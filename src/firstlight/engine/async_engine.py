"""Carries requests from the event loop to the engines' threads, and deltas back."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress

from firstlight.config import limits
from firstlight.config.settings import Settings
from firstlight.engine.core import Engine
from firstlight.engine.delta import Delta
from firstlight.engine.loop import EngineLoop
from firstlight.engine.routing import Router
from firstlight.engine.stats import Timeline
from firstlight.errors import EngineError, RequestError
from firstlight.frontend.request import Request
from firstlight.hardware.heap import return_free_memory

STOP_SECONDS = 0.2  # for the step in progress; its thread does not keep the process alive
ROUTED_BY_PREFIX = 64  # of a call's prompts, since that reads all their tokens
QUIET_SECONDS = 1  # with no request, after which freed memory goes back to the system


class OutputStream:
    """The deltas of one HTTP request. Unread ones merge, so a slow reader holds up nobody and piles up nothing."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.unfinished = sum(request.params.n for request in requests)
        self.generated = 0
        self.timelines: list[Timeline] = []  # of the choices that have ended
        self.error: Exception | None = None
        self._pending: OrderedDict[tuple[Request, int], Delta] = OrderedDict()
        self._logprobs = 0  # that wait here or, where nothing is streamed, for the reply
        self._changed = asyncio.Event()

    @property
    def is_behind(self) -> bool:
        return bool(self._pending)

    def put(self, delta: Delta) -> None:
        self._logprobs += delta.logprob_count
        if self._logprobs > limits.LOGPROBS:
            held = f"The reply has more than {limits.LOGPROBS:,} logprobs waiting, which is the limit."
            self.fail(RequestError(f"{held} Ask for fewer, or stream it and read it as it comes.", "logprobs"))
            return
        if (earlier := self._pending.setdefault((delta.request, delta.index), delta)) is not delta:
            earlier.extend(delta)
        self.generated += len(delta.tokens)
        if delta.timeline:
            self.unfinished -= 1 + delta.unfound
            self.timelines.append(delta.timeline)
        self.error = self.error or delta.error
        self._changed.set()

    def fail(self, error: Exception) -> None:
        if self.unfinished:
            self.error = self.error or error
            self._changed.set()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while self.unfinished or self._pending or self.error:
            if self.error:
                raise self.error
            if not self._pending:
                self._changed.clear()
                await self._changed.wait()
                continue
            delta = self._pending.popitem(last=False)[1]
            self._logprobs -= delta.logprob_count * delta.request.stream
            yield delta


class AsyncEngine:
    """Create and use it on the event loop's thread. `on_failure` is called there if an engine dies."""

    def __init__(self, engines: list[Engine], settings: Settings, on_failure: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        self.engines = engines
        self.failure: BaseException | None = None
        self._settings, self._on_failure = settings, on_failure
        self._open: dict[Request, OutputStream] = {}
        self._sequences = self._tokens = self._picture_bytes = 0
        self._refusal: Exception | None = None
        self._router = Router(len(engines))
        self._tidying: asyncio.TimerHandle | None = None

        def publish(deltas: list[Delta]) -> None:
            with suppress(RuntimeError):  # the loop has closed during the step
                loop.call_soon_threadsafe(self._deliver, deltas)

        def fail(error: BaseException) -> None:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._fail, error)

        self._loops = [EngineLoop(engine, publish, fail) for engine in engines]

    @property
    def load(self) -> int:
        return len(self._open)

    @contextmanager
    def submit(self, requests: list[Request]) -> Iterator[OutputStream]:
        """Leaving the block aborts whatever has not finished."""
        outputs, call = OutputStream(requests), object()
        sequences, tokens = outputs.unfinished, sum(len(item.prompt.tokens) * item.params.n for item in requests)
        if requests[0].pools:
            sequences = -(-sequences // limits.INPUTS_A_SEQUENCE)
        picture_bytes = sum(picture.pixels.nbytes for item in requests for picture in item.prompt.pictures)
        if picture_bytes and self._picture_bytes and self._picture_bytes + picture_bytes > limits.QUEUED_PICTURE_BYTES:
            raise RequestError("The queue is full of pictures. Try again shortly.", status=429)
        self._admit(sequences, tokens)
        self._picture_bytes += picture_bytes
        if self._tidying:
            self._tidying.cancel()
        for place, request in enumerate(requests):
            self._open[request], request.call = outputs, call
            self._loops[self._router.assign(request, place < ROUTED_BY_PREFIX)].add(request)
        try:
            yield outputs
        finally:
            self._sequences, self._tokens = self._sequences - sequences, self._tokens - tokens
            self._picture_bytes -= picture_bytes
            for request in requests:
                del self._open[request]
                replica = self._router.release(request)
                if outputs.unfinished:
                    self._loops[replica].abort(request)
            if not self._open:
                self._tidying = asyncio.get_running_loop().call_later(QUIET_SECONDS, return_free_memory)

    def end_all(self, error: Exception) -> None:
        """Answer every open request, and every later one, with this error."""
        self._refusal = self._refusal or error
        for outputs in self._open.values():
            outputs.fail(error)

    def close(self) -> None:
        for loop in self._loops:
            loop.stop(STOP_SECONDS)
        for engine in self.engines:
            engine.workers.close()

    def _admit(self, sequences: int, tokens: int) -> None:
        if self._refusal:
            raise self._refusal.with_traceback(None)
        most_sequences, most_tokens = self._settings.max_num_queued_reqs, self._settings.max_num_queued_tokens
        limit = f"{most_sequences:,} sequences or {most_tokens:,} prompt tokens"
        if (too_many := self._sequences + sequences > most_sequences) or self._tokens + tokens > most_tokens:
            self.engines[0].stats.rejections["max_num_queued_reqs" if too_many else "max_num_queued_tokens"] += 1
            if sequences > most_sequences or tokens > most_tokens:
                raise RequestError(f"The request alone is above this server's limit of {limit}.", "n")
            raise RequestError(f"The queue is full: it holds {limit}. Try again shortly.", status=429)
        self._sequences, self._tokens = self._sequences + sequences, self._tokens + tokens

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if outputs := self._open.get(delta.request):
                outputs.put(delta)

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.end_all(
            error
            if isinstance(error, EngineError)
            else EngineError("The engine has stopped. The server's log has the cause.")
        )
        self._on_failure()

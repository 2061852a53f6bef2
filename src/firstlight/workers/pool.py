"""Every rank of an engine: calls to them, signs of life, and their failures as one message."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from firstlight.errors import Cause, EngineError, LinkError, StartError, explain_unforeseen
from firstlight.workers.base import Handle, RankLostError

PULSE_SECONDS = 1
SILENCE_SECONDS = 30  # after which a rank counts as frozen
ECHO_SECONDS = 3  # for the other ranks to say whether they failed too
Calls = dict[int, "Future[Any]"]  # by rank


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    if len(ordered) > 2 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"Ranks {ordered[0]}-{ordered[-1]}"
    return f"Rank{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered))}"


def _problem(call: "Future[Any]") -> BaseException | None:
    outcome = (call.exception() or call.result()) if call.done() else None
    return outcome if isinstance(outcome, BaseException) else None


def summarize(problems: dict[int, BaseException]) -> StartError:
    """Each distinct error once, with its ranks. A broken link is left out where something else explains it."""
    causes = {rank: error for rank, error in problems.items() if not isinstance(error, LinkError)}
    groups: dict[tuple[str, Cause, tuple[str, ...]], list[int]] = defaultdict(list)
    for rank, error in sorted((causes or dict([min(problems.items())])).items()):
        if isinstance(error, RankLostError):
            killed = "SIGKILL" in str(error)
            groups[f" {error}.", Cause.HOST_OUT_OF_MEMORY if killed else Cause.UNKNOWN, ()].append(rank)
        else:
            known = error if isinstance(error, StartError) else explain_unforeseen(error)
            groups[f": {known.message}", known.cause, known.fixes].append(rank)
    _, cause, fixes = next(iter(groups))
    lines = [name_ranks(ranks) + text for (text, _, _), ranks in groups.items()]
    return StartError(cause, "\n  ".join(lines[:8]), *fixes)


class RankPool:
    """Once anything fails, every rank is ended and every wait raises that failure."""

    def __init__(self, handles: list[Handle], step_seconds: float, on_close: Callable[[], None] = lambda: None) -> None:
        self.handles, self.step_seconds = handles, step_seconds
        self.loaded = 0  # bytes of weights, over all ranks
        self.serving = False
        self._on_close, self._closed, self._lock = on_close, threading.Event(), threading.Lock()
        self._failure: Future[StartError] = Future()
        threading.Thread(target=self._keep_watch, name="firstlight-watch", daemon=True).start()

    def call(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> Calls:
        return {rank: self.handles[rank].call(method, *own) for rank, own in arguments.items()}

    def results(self, calls: Calls, seconds: float | None = None, tick: Callable[[], Any] = lambda: None) -> list[Any]:
        began, pending = time.monotonic(), set(calls.values())
        while pending and not self._failure.done():
            done, _ = futures.wait([*pending, self._failure], PULSE_SECONDS, futures.FIRST_COMPLETED)
            pending -= done
            tick()
            if any(_problem(call) for call in done - {self._failure}):
                futures.wait(pending, ECHO_SECONDS)
                self._fail(summarize({rank: error for rank, call in calls.items() if (error := _problem(call))}))
            elif pending and seconds and time.monotonic() - began > seconds:
                late = name_ranks(rank for rank, call in calls.items() if call in pending)
                fix = "if a step really takes that long, raise --distributed-timeout-seconds"
                self._fail(StartError(Cause.NCCL_COMMUNICATION, f"{late} hung: no answer in {seconds:g} seconds.", fix))
        if self._failure.done():
            raise self._explained()
        return [call.result() for call in calls.values()]

    def watch(self, alarm: Callable[[Exception], None]) -> None:
        self._failure.add_done_callback(lambda _: alarm(self._explained()))

    def close(self) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._closed.set()
                for handle in self.handles:
                    handle.close()
                self._on_close()

    def _explained(self) -> Exception:
        failure = self._failure.result()
        return EngineError(failure.message) if self.serving else failure

    def _fail(self, error: StartError) -> None:
        with self._lock:
            if not self._failure.done():
                self._failure.set_result(error)
        self.close()

    def _keep_watch(self) -> None:
        heard = False  # a rank's first answer waits for its imports
        while not self._closed.wait(PULSE_SECONDS):
            pulses, seconds = [handle.pulse() for handle in self.handles], min(SILENCE_SECONDS, self.step_seconds)
            futures.wait(pulses, seconds if heard else 10 * SILENCE_SECONDS, futures.FIRST_EXCEPTION)
            lost = {rank: error for rank, pulse in enumerate(pulses) if (error := _problem(pulse))}
            frozen = RankLostError(f"hung: no sign of life in {seconds:g} seconds")
            lost = lost or {rank: frozen for rank, pulse in enumerate(pulses) if not pulse.done()}
            if lost and not self._closed.is_set():
                self._fail(summarize(lost))
            elif not lost:
                heard, self.loaded = True, sum(pulse.result() for pulse in pulses)

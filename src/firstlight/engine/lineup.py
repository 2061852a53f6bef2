"""Keeps one call's many choices from crowding out other calls."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from firstlight.engine.generation import Generation
from firstlight.frontend.request import Request
from firstlight.scheduler.scheduler import Scheduler
from firstlight.scheduler.sequence import Order

TIER_SIZE = 8
BURST_SECONDS = 0.25
STEP_EDITS = 2_000_000  # to logits, from one call


@dataclass
class _Call:
    arrived: float
    is_small: bool = True  # it has one tier, of prompts that each fit in a step
    live: list[Generation] = field(default_factory=list)
    backlog: dict[Request, deque[int]] = field(default_factory=dict)  # the choices that have not started


class Lineup:
    """A call's choices stand in tiers, and every call's first tier goes before any call's second.

    A choice is built only when it could run, and moves up as those before it end.
    """

    def __init__(self, scheduler: Scheduler, build: Callable[[Request, int, Order], Generation]) -> None:
        self._scheduler, self._build = scheduler, build
        self._tier_size = max(1, min(TIER_SIZE, scheduler.limits.sequences // 4))
        self._calls: dict[object, _Call] = {}
        self._changed: dict[object, None] = {}
        self._arrivals = itertools.count()
        self.unstarted = 0

    @property
    def calls(self) -> int:
        return len(self._calls)

    @property
    def has_rivals(self) -> bool:
        """Small calls that came together count as one batch: all of them end sooner if their prompts are read first."""
        if len(calls := self._calls.values()) < 2:
            return False
        came_together = next(reversed(calls)).arrived - next(iter(calls)).arrived < BURST_SECONDS
        return not (came_together and all(call.is_small for call in calls))

    def add(self, request: Request) -> None:
        call = self._call_of(request)
        call.backlog[request] = deque(range(request.params.n))
        is_short = len(request.prompt.tokens) <= self._scheduler.limits.tokens
        call.is_small &= is_short and (len(call.live) + len(call.backlog)) * request.params.n <= self._tier_size
        self.unstarted += request.params.n

    def withdraw(self, request: Request) -> tuple[int, list[Generation]]:
        """Drops the request's unstarted choices. Returns their number, and its live ones."""
        call = self._call_of(request)
        dropped = len(call.backlog.pop(request, ()))
        self.unstarted -= dropped
        return dropped, [generation for generation in call.live if generation.request is request]

    def remove(self, generation: Generation) -> None:
        self._call_of(generation.request).live.remove(generation)
        self._scheduler.remove(generation.sequence)

    def refresh(self) -> None:
        """Call it after changes, before scheduling."""
        for key in self._changed:
            call = self._calls[key]
            for place, generation in enumerate(call.live):
                if (order := self._order(generation.request, place)).tier != generation.sequence.order.tier:
                    self._scheduler.reorder(generation.sequence, order)
            self._start_more(call)
            if not call.live:
                del self._calls[key]
        self._changed.clear()

    def _call_of(self, request: Request) -> _Call:
        self._changed[key := request.call or request] = None
        return self._calls.setdefault(key, _Call(request.arrived))

    def _order(self, request: Request, place: int) -> Order:
        return Order(request.priority, place // self._tier_size if request.call else 0, next(self._arrivals))

    def _start_more(self, call: _Call) -> None:
        while call.backlog:
            request, indices = next(iter(call.backlog.items()))
            weight = request.rules.weight + len(request.repeated) if request.rules else 0
            if len(call.live) >= max(1, min(self._scheduler.limits.sequences, STEP_EDITS // (weight + 1))):
                return
            call.live.append(self._build(request, indices.popleft(), self._order(request, len(call.live))))
            self._scheduler.add(call.live[-1].sequence)
            self.unstarted -= 1
            if not indices:
                del call.backlog[request]

"""Gives adapters the runners' slots. A request waits here until its adapter is in one."""

import math
import time
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field

from firstlight.frontend.request import Request
from firstlight.ir.adapters import Adapter, AdapterOrder
from firstlight.workers.base import Workers


@dataclass
class _Wanted:
    """An adapter that requests wait for."""

    adapter: Adapter
    priority: int  # the best of its requests'
    requests: dict[Request, None] = field(default_factory=dict)
    slot: int = 0  # once it has one to load into
    orders: deque[AdapterOrder] = field(default_factory=deque)  # those that are left


class AdapterSlots:
    """Adapters are known by their keys, and loaded a layer at a time between steps, so that streams go on.

    If every slot is in use, the least used one takes no more requests until it is free. So nobody waits for ever.
    """

    def __init__(self, workers: Workers, count: int) -> None:
        self.count, self._workers, self._free = count, workers, list(range(count, 0, -1))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the one that was used last comes last
        self._choices: Counter[bytes] = Counter()  # admitted and unfinished, by adapter; a request has `n`
        self._wanted: dict[bytes, _Wanted] = {}
        self._draining: bytes | None = None  # the adapter that takes no new requests, so that its slot comes free
        self.waiting = 0  # choices

    @property
    def waiting_requests(self) -> list[Request]:
        """Safe on any thread."""
        return [request for wanted in list(self._wanted.values()) for request in list(wanted.requests)]

    def slot_of(self, request: Request) -> int:
        return self._slots[request.prompt.adapter.key] if request.prompt.adapter else 0

    def admits(self, request: Request) -> bool:
        """Whether it may run now. If not, it waits here, and `load` returns it later."""
        if not (adapter := request.prompt.adapter):
            return True
        if adapter.key in self._slots and adapter.key != self._draining:
            self._choices[adapter.key] += request.params.n
            self._slots.move_to_end(adapter.key)
            return True
        wanted = self._wanted.setdefault(adapter.key, _Wanted(adapter, request.priority))
        wanted.requests[request], wanted.priority = None, min(wanted.priority, request.priority)
        self.waiting += request.params.n
        return False

    def withdraw(self, request: Request) -> bool:
        """Drops a request that waits here. False if it does not."""
        wanted = self._wanted.get(request.prompt.adapter.key) if request.prompt.adapter else None
        if not wanted or request not in wanted.requests:
            return False
        del wanted.requests[request]
        self.waiting -= request.params.n
        if not wanted.requests:
            del self._wanted[wanted.adapter.key]
            if wanted.slot:
                self._free.append(wanted.slot)
        return True

    def release(self, request: Request, choices: int) -> None:
        if (adapter := request.prompt.adapter) and choices:
            self._choices[adapter.key] -= choices

    def preload(self, adapters: list[Adapter]) -> None:
        """Fills the free slots, at the start."""
        self._wanted |= {adapter.key: _Wanted(adapter, 0) for adapter in adapters[: len(self._free)]}
        self.load(math.inf)

    def load(self, seconds: float) -> list[Request]:
        """Works for about that long, and returns the requests that are let in."""
        deadline, admitted = time.monotonic() + seconds, list[Request]()
        while wanted := self._next():
            if wanted.orders:
                self._workers.load_adapter(wanted.orders.popleft())
            if not wanted.orders:
                admitted += self._let_in(wanted)
            if time.monotonic() > deadline:
                break
        return admitted

    def _next(self) -> _Wanted | None:
        """The one to work on: one that is in a slot already, then one that is half loaded, then by priority."""
        lacking = [wanted for key, wanted in self._wanted.items() if key not in self._slots]
        if not lacking:
            self._draining = None
        for key, own in self._wanted.items():
            if key in self._slots and key != self._draining:
                return own
        wanted = min(lacking, key=lambda own: (not own.slot, own.priority), default=None)
        if wanted and not wanted.slot:
            if not (slot := self._vacate()):
                return None
            wanted.slot, wanted.orders = slot, deque(wanted.adapter.orders(slot))
        return wanted

    def _vacate(self) -> int:
        """Takes a slot that no request uses. If there is none, it starts to drain one and returns 0."""
        if self._free:
            self._draining = None
            return self._free.pop()
        least_used = min(self._slots, key=lambda key: (self._choices[key] > 0, key in self._wanted, self._choices[key]))
        if self._choices[least_used]:
            self._draining = self._draining or least_used
            return 0
        self._draining = None
        del self._choices[least_used]
        return self._slots.pop(least_used)

    def _let_in(self, wanted: _Wanted) -> list[Request]:
        key = wanted.adapter.key
        del self._wanted[key]
        self._slots.setdefault(key, wanted.slot)
        self.waiting -= sum(request.params.n for request in wanted.requests)
        return list(filter(self.admits, wanted.requests))

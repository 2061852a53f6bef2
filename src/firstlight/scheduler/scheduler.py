"""Continuous batching under a token budget, with chunked prefill, prefix caching and preemption."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from firstlight.scheduler.cache import Cache
from firstlight.scheduler.sequence import Chunk, Sequence

_ORDER = attrgetter("order")


@dataclass(frozen=True)
class Limits:
    tokens: int  # in one step
    sequences: int  # running at once
    logit_rows: int  # in one step
    blocks: Mapping[int, int]  # the size of each group's pool, by its window in tokens; 0 is full attention
    state_slots: int = 0  # for a model with recurrent state
    prefix_caching: bool = True
    chunked_prefill: bool = True


@dataclass
class _Budget:
    tokens: int
    logit_rows: int


class Scheduler:
    """Every sequence must fit in the cache alone. Steps must run in the order in which they are scheduled.

    A chunk counts as computed once it is scheduled, so several steps can be in flight, and a sequence can share
    blocks that another fills in the same step.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._cache = Cache(limits.blocks, limits.state_slots, limits.tokens, limits.prefix_caching)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = self.prefix_queries = self.prefix_hits = 0

    @property
    def usage(self) -> float:
        """The share of the fullest pool that running sequences hold."""
        return self._cache.usage

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_ORDER)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, whether it finished or was aborted."""
        queue = self.running if sequence.running else self.waiting
        del queue[bisect.bisect_left(queue, sequence.order, key=_ORDER)]
        if sequence.running:
            self._release(sequence)

    def schedule(self, most_sequences: int | None = None) -> list[Chunk]:
        budget = _Budget(self.limits.tokens, self.limits.logit_rows)
        room, preemptions = most_sequences or self.limits.sequences, self.preemptions
        chunks: list[Chunk] = []
        self._cache.begin_step(self.running)
        for sequence in self.running:  # _grow may shorten the list from its end
            if budget.tokens == 0 or len(chunks) == room:
                break
            if sequence.computed < len(sequence.tokens) and self._grow(sequence):
                chunks += self._take(sequence, budget)
        while self.waiting and self.preemptions == preemptions and len(chunks) < room and self._admit(budget, chunks):
            sequence = self.waiting.pop(0)
            bisect.insort(self.running, sequence, key=_ORDER)
            chunks += self._take(sequence, budget)
        self._cache.end_step(chunks, self.waiting)
        return chunks

    def forget_all(self) -> None:
        """Empty the prefix cache."""
        self._cache.forget_all()

    def audit(self) -> None:
        self._cache.audit(self.running)

    def _grow(self, sequence: Sequence) -> bool:
        """Find blocks for a running sequence, preempting from the back. False if it had to go itself."""
        while not self._cache.grow(sequence):
            victim = self.running.pop()
            self._release(victim)
            self.add(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self, budget: _Budget, chunks: list[Chunk]) -> bool:
        """Give the first waiting sequence its place in the cache, if there is room for it."""
        if not budget.tokens or not budget.logit_rows or len(self.running) >= self.limits.sequences:
            return False
        sequence = self.waiting[0]
        known, cached = len(sequence.tokens), self._cache.prefix_hit(sequence)
        if not self._cache.has_room(sequence, cached) or self._cache.snapshot_is_coming(sequence, cached, chunks):
            return False
        if not self.limits.chunked_prefill and budget.tokens < min(known - cached, self.limits.tokens):
            return False
        sequence.running, sequence.drafts = True, []
        self._cache.admit(sequence, cached)
        if sequence.cached is None:
            sequence.cached = cached
            self.prefix_queries += known if self.limits.prefix_caching else 0
            self.prefix_hits += cached
        return True

    def _take(self, sequence: Sequence, budget: _Budget) -> list[Chunk]:
        start, known = sequence.computed, len(sequence.tokens)
        end = min(known + len(sequence.drafts), start + budget.tokens, sequence.wanted + budget.logit_rows)
        if end <= start:
            return []
        end, state = self._cache.take(sequence, end)
        tokens = sequence.tokens[start:end] + sequence.drafts[: max(0, end - known)]
        chunk = Chunk(sequence, start, tokens, max(0, end - sequence.wanted), sequence.tables, state)
        budget.tokens -= len(tokens)
        budget.logit_rows -= chunk.wanted
        sequence.computed, sequence.wanted = end, max(end, sequence.wanted)
        return [chunk]

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        sequence.running = False

"""Continuous batching under a token budget, with chunked prefill, prefix caching and preemption."""

import bisect
from dataclasses import dataclass
from operator import attrgetter

from firstlight.ir.ops import BLOCK_TOKENS
from firstlight.scheduler.blocks import BlockPool
from firstlight.scheduler.sequence import Chunk, Sequence

_ORDER = attrgetter("order")


@dataclass(frozen=True)
class Limits:
    tokens: int  # in one step
    sequences: int  # running at once
    logit_rows: int  # in one step
    blocks: int
    prefix_caching: bool = True
    chunked_prefill: bool = True


@dataclass
class _Budget:
    tokens: int
    logit_rows: int


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Scheduler:
    """Every sequence must fit in the cache alone. Steps must run in the order in which they are scheduled.

    A chunk counts as computed once it is scheduled, so several steps can be in flight, and a sequence can share
    blocks that another fills in the same step.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = self.prefix_queries = self.prefix_hits = 0

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_ORDER)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, whether it finished or was aborted."""
        queue = self.running if sequence.blocks else self.waiting
        del queue[bisect.bisect_left(queue, sequence.order, key=_ORDER)]
        self._release(sequence)

    def schedule(self, most_sequences: int | None = None) -> list[Chunk]:
        budget = _Budget(self.limits.tokens, self.limits.logit_rows)
        room, preemptions = most_sequences or self.limits.sequences, self.preemptions
        chunks: list[Chunk] = []
        for sequence in self.running:  # _grow may shorten the list from its end
            if budget.tokens == 0 or len(chunks) == room:
                break
            if sequence.computed < len(sequence.tokens) and self._grow(sequence):
                chunks += self._take(sequence, budget)
        while self.waiting and self.preemptions == preemptions and len(chunks) < room and self._admit(budget):
            sequence = self.waiting.pop(0)
            bisect.insort(self.running, sequence, key=_ORDER)
            chunks += self._take(sequence, budget)
        return chunks

    def audit(self) -> None:
        self.pool.audit(block for sequence in self.running for block in sequence.blocks)

    def _grow(self, sequence: Sequence) -> bool:
        """Find blocks for a running sequence, preempting from the back. False if it had to go itself."""
        if blocks_for(len(sequence.tokens) + len(sequence.drafts)) - len(sequence.blocks) > self.pool.free:
            sequence.drafts = []
        while len(sequence.blocks) < blocks_for(len(sequence.tokens) + len(sequence.drafts)):
            if self.pool.free:
                sequence.blocks.append(self.pool.allocate())
                continue
            victim = self.running.pop()
            self._release(victim)
            self.add(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self, budget: _Budget) -> bool:
        """Give the first waiting sequence blocks for all its tokens, if there is room for it."""
        if not budget.tokens or not budget.logit_rows or len(self.running) >= self.limits.sequences:
            return False
        sequence = self.waiting[0]
        hits = self._prefix_hits(sequence)
        known, cached = len(sequence.tokens), len(hits) * BLOCK_TOKENS
        if blocks_for(known) - sum(map(self.pool.is_held, hits)) > self.pool.free:
            return False
        if not self.limits.chunked_prefill and budget.tokens < min(known - cached, self.limits.tokens):
            return False
        for block in hits:
            self.pool.hold(block)
        sequence.blocks.extend(hits + [self.pool.allocate() for _ in range(blocks_for(known) - len(hits))])
        sequence.computed, sequence.published, sequence.drafts = cached, len(hits), []
        if sequence.cached is None:
            sequence.cached = cached
            self.prefix_queries += known if self.limits.prefix_caching else 0
            self.prefix_hits += cached
        return True

    def _prefix_hits(self, sequence: Sequence) -> list[int]:
        hits: list[int] = []
        usable = min(sequence.wanted, len(sequence.tokens) - 1) if self.limits.prefix_caching else 0
        for index in range(usable // BLOCK_TOKENS):
            if (block := self.pool.find(sequence.block_key(index))) is None:
                break
            hits.append(block)
        return hits

    def _take(self, sequence: Sequence, budget: _Budget) -> list[Chunk]:
        start, known = sequence.computed, len(sequence.tokens)
        end = min(known + len(sequence.drafts), start + budget.tokens, sequence.wanted + budget.logit_rows)
        if end <= start:
            return []
        tokens = sequence.tokens[start:end] + sequence.drafts[: max(0, end - known)]
        chunk = Chunk(sequence, start, tokens, max(0, end - sequence.wanted))
        budget.tokens -= len(tokens)
        budget.logit_rows -= chunk.wanted
        sequence.computed, sequence.wanted = end, max(end, sequence.wanted)
        while self.limits.prefix_caching and sequence.published < min(end, known) // BLOCK_TOKENS:
            self.pool.publish(sequence.blocks[sequence.published], sequence.block_key(sequence.published))
            sequence.published += 1
        return [chunk]

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = sequence.published = 0

"""Guesses with a smaller model of the same tokenizer."""

import itertools
from collections.abc import Mapping

from firstlight.engine.drafting.drafter import LIKELIEST, Guesses, Ran, read_guesses
from firstlight.ir.batch import StateSlots
from firstlight.runner.batching import BatchBuilder
from firstlight.runner.runner import Runner
from firstlight.scheduler.scheduler import Limits, Scheduler
from firstlight.scheduler.sequence import Chunk, Order, Sequence


class ModelDrafter:
    """It has a cache and a scheduler of its own, in which a shadow follows each sequence.

    A shadow catches up only when a draft is wanted, so the model costs nothing while it is not asked. It is
    scheduled once a round, with blanks for drafts, and the passes fill that chunk in. It sees no pictures.
    """

    def __init__(self, runner: Runner, limits: Limits, context: int) -> None:
        self._runner, self._scheduler, self._context = runner, Scheduler(limits), context
        self._shadows: dict[Sequence, Sequence] = {}
        self._chunks: dict[Sequence, Chunk] = {}  # of this round
        self._arrivals = itertools.count()
        self.rows = 0

    def begin(self, ran: Ran, scheduler: Scheduler, wanted: Mapping[Sequence, int]) -> Guesses:
        self._chunks, self.rows = {}, 0
        asked = {shadow: item for item, count in wanted.items() if (shadow := self._follow(item, count))}
        if not asked:
            return {}
        builder = BatchBuilder()
        for chunk in self._scheduler.schedule():
            shadow = chunk.sequence
            if draws := [LIKELIEST] * (shadow in asked and chunk.end >= len(shadow.tokens)):
                self._chunks[asked[shadow]] = chunk
            known = shadow.tokens[chunk.start : chunk.end]
            builder.add(known, chunk.start, chunk.tables, draws, state=chunk.state)
            shadow.computed = chunk.start + len(known)  # drafts that stand are read again, in one pass with the rest
        for shadow, sequence in asked.items():
            shadow.drafts = []
            if not shadow.running:
                self.forget(sequence)
        return self._run(builder, list(self._chunks))

    def extend(self, drafts: Mapping[Sequence, list[int]]) -> Guesses:
        builder, going = BatchBuilder(), []
        for sequence, draft in drafts.items():
            chunk, position = self._chunks[sequence], len(sequence.tokens) + len(draft) - 1
            if position < chunk.end:
                state = StateSlots(chunk.state.slot, chunk.state.slot) if chunk.state else None
                builder.add(draft[-1:], position, chunk.tables, [LIKELIEST], state=state)
                going.append(sequence)
        return self._run(builder, going)

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._scheduler.remove(shadow)

    def forget_prefixes(self) -> None:
        self._scheduler.forget_all()

    def _follow(self, sequence: Sequence, count: int) -> Sequence | None:
        """Its shadow, with the same tokens, unless those have outgrown the context."""
        if len(sequence.tokens) + count > self._context:
            self.forget(sequence)
            return None
        if sequence not in self._shadows:
            self._shadows[sequence] = Sequence([], Order(0, 0, next(self._arrivals)), 0, sequence.extra_keys)
            self._scheduler.add(self._shadows[sequence])
        shadow = self._shadows[sequence]
        shadow.tokens += sequence.tokens[len(shadow.tokens) :]
        shadow.wanted, shadow.drafts = len(shadow.tokens) - 1, [0] * (count - 1)
        return shadow

    def _run(self, builder: BatchBuilder, drawing: list[Sequence]) -> Guesses:
        batch = builder.build()
        self.rows = len(batch.tokens)
        return read_guesses(drawing, self._runner.step(batch).samples) if self.rows else {}

"""Guesses with the checkpoint's own multi-token-prediction layer."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from firstlight.engine.drafting.drafter import LIKELIEST, Guesses, Ran, read_guesses
from firstlight.ir.batch import Picture
from firstlight.ir.floats import Array
from firstlight.ir.state import FULL
from firstlight.ir.weights import Matrix
from firstlight.models.layers.family import HIDDEN
from firstlight.models.prediction import EMBEDDED
from firstlight.runner.batching import BatchBuilder
from firstlight.runner.runner import Runner
from firstlight.scheduler.scheduler import Scheduler
from firstlight.scheduler.sequence import Sequence
from firstlight.workers.local import LocalWorker


class LayerDrafter:
    """Its cache has the model's block numbers, and it reads every row that the model has read.

    So preemption and the prefix cache need nothing more. A position's entry depends on the next token too, so the last
    one of a shared prefix may come from another continuation, which can only spoil a guess.
    """

    def __init__(self, runner: Runner, table: Matrix, worker: LocalWorker) -> None:
        stored = table.read()  # mapped once; only the rows that are used are ever read
        self._runner, self._table, self._worker = runner, dataclasses.replace(table, read=lambda: stored), worker
        self._hidden: dict[Sequence, Array] = {}  # from the last pass
        self._pictures: dict[Sequence, tuple[Picture, ...]] = {}
        self._with_room: set[Sequence] = set()
        self.rows = 0

    def begin(self, ran: Ran, scheduler: Scheduler, wanted: Mapping[Sequence, int]) -> Guesses:
        builder, rows, first = BatchBuilder(), list[int](), 0
        self._pictures = {}
        for chunk, pictures in ran:
            sequence = chunk.sequence
            if following := sequence.tokens[chunk.start + 1 : chunk.end + 1]:  # which leaves out rejected drafts
                draws = [LIKELIEST] * (sequence in wanted)
                builder.add(following, chunk.start, {FULL: chunk.tables[FULL]}, draws, pictures)
                rows += range(first, first + len(following))
                if draws:
                    self._pictures[sequence] = pictures
            first += len(chunk.tokens)
        guesses = self._run(builder, self._worker.outputs[HIDDEN][rows], list(self._pictures))
        # Only now, since the pass also wrote to blocks that finished sequences have given up.
        self._with_room = {sequence for sequence in guesses if scheduler.make_room(sequence, wanted[sequence])}
        return guesses

    def extend(self, drafts: Mapping[Sequence, list[int]]) -> Guesses:
        builder, going = BatchBuilder(), [sequence for sequence in drafts if sequence in self._with_room]
        for sequence in going:
            draft, tables = drafts[sequence], {FULL: sequence.tables[FULL]}
            position = len(sequence.tokens) + len(draft) - 2
            builder.add(draft[-1:], position, tables, [LIKELIEST], self._pictures[sequence])
        return self._run(builder, np.array([self._hidden[sequence] for sequence in going]), going)

    def forget(self, sequence: Sequence) -> None:
        """Its blocks are the model's."""

    def forget_prefixes(self) -> None:
        """Those are the model's too."""

    def _run(self, builder: BatchBuilder, hidden: Array, drawing: list[Sequence]) -> Guesses:
        self.rows = len(hidden)
        if not self.rows:
            return {}
        batch = builder.build()
        embedded = self._table.rows(batch.tokens).dequantize()
        batch.inputs = {EMBEDDED: embedded, HIDDEN: hidden}
        result = self._runner.step(batch)
        self._hidden = dict(zip(drawing, result.outputs[HIDDEN], strict=True))
        return read_guesses(drawing, result.samples)

"""The loop's body: schedule, run, update. One thread at a time may use an Engine."""

import itertools
import random
from collections import deque

from firstlight.engine.generation import Generation
from firstlight.engine.request import Delta, Request
from firstlight.engine.text_kit import TextKit
from firstlight.kernels.batch import Samples
from firstlight.runner.batching import BatchBuilder
from firstlight.scheduler.scheduler import Limits, Scheduler
from firstlight.scheduler.sequence import Chunk, Sequence
from firstlight.workers.base import Workers


class Engine:
    def __init__(self, workers: Workers, limits: Limits, text: TextKit, seed: int = 0) -> None:
        self.workers = workers
        self.scheduler = Scheduler(limits)
        self._text = text
        self._seeds = random.Random(seed)
        self._arrivals = itertools.count()
        self._generations: dict[Sequence, Generation] = {}
        self._choices: dict[Request, list[Generation]] = {}
        self._in_flight: deque[list[Chunk]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._generations or self._in_flight)

    def add(self, request: Request) -> None:
        seed = self._seeds.getrandbits(63) if request.params.seed is None else request.params.seed
        self._choices[request] = [
            Generation(request, index, next(self._arrivals), seed + index, self._text)
            for index in range(request.params.n)
        ]
        for generation in self._choices[request]:
            self._generations[generation.sequence] = generation
            self.scheduler.add(generation.sequence)

    def abort(self, request: Request) -> None:
        """Free whatever is left of a request. It is no mistake if that is nothing."""
        for generation in list(self._choices.get(request, ())):
            self._retire(generation)

    def step(self) -> list[Delta]:
        while len(self._in_flight) < self.workers.depth and (chunks := self._schedule()):
            builder = BatchBuilder()
            for chunk in chunks:
                draws = self._generations[chunk.sequence].draws(chunk)
                builder.add(chunk.tokens, chunk.start, chunk.sequence.blocks, draws)
            self.workers.submit(builder.build())
            self._in_flight.append(chunks)
        return self._update(self._in_flight.popleft(), self.workers.collect()) if self._in_flight else []

    def _schedule(self) -> list[Chunk]:
        """With a pipeline, each batch takes its share of the sequences, so that every stage has one to work on."""
        active = min(len(self._generations), self.scheduler.limits.sequences)
        return self.scheduler.schedule(-(-active // self.workers.depth))

    def _update(self, chunks: list[Chunk], samples: Samples) -> list[Delta]:
        deltas, row = [], 0
        for chunk in chunks:
            generation = self._generations.get(chunk.sequence)  # none if it ended while the step was in flight
            if generation and chunk.wanted:
                generation.absorb(chunk, samples, row)
                if delta := generation.take_delta():
                    deltas.append(delta)
                if generation.finish_reason:
                    self._retire(generation)
            row += chunk.wanted
        return deltas

    def _retire(self, generation: Generation) -> None:
        self.scheduler.remove(generation.sequence)
        del self._generations[generation.sequence]
        self._choices[generation.request].remove(generation)
        if not self._choices[generation.request]:
            del self._choices[generation.request]

"""The loop's body: schedule, run, update. One thread at a time may use an Engine."""

import itertools
import random
import time
from collections import deque

from firstlight.config.settings import Settings
from firstlight.engine.delta import Delta
from firstlight.engine.generation import Generation
from firstlight.engine.stats import Stats
from firstlight.frontend.request import Request
from firstlight.frontend.text_kit import TextKit
from firstlight.ir.batch import Samples
from firstlight.runner.batching import BatchBuilder
from firstlight.scheduler.scheduler import Limits, Scheduler
from firstlight.scheduler.sequence import Chunk, Sequence
from firstlight.workers.base import Workers


class Engine:
    def __init__(self, workers: Workers, limits: Limits, text: TextKit, settings: Settings) -> None:
        self.workers = workers
        self.scheduler = Scheduler(limits)
        self.stats = Stats()
        self._text, self._speculation = text, settings.speculative_config
        self._seeds = random.Random(settings.seed)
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
            Generation(request, index, next(self._arrivals), seed + index, self._text, self._speculation)
            for index in range(request.params.n)
        ]
        for generation in self._choices[request]:
            self._generations[generation.sequence] = generation
            self.scheduler.add(generation.sequence)

    def abort(self, request: Request) -> None:
        """Free whatever is left of a request. It is no mistake if that is nothing."""
        for generation in list(self._choices.get(request, ())):
            self._retire(generation)

    def launch(self) -> None:
        """Give the workers as many batches as they take, without waiting for any."""
        while len(self._in_flight) < self.workers.depth and (chunks := self._schedule()):
            builder = BatchBuilder()
            for chunk in chunks:
                generation = self._generations[chunk.sequence]
                generation.timeline.scheduled = generation.timeline.scheduled or time.monotonic()
                pictures = generation.request.prompt.pictures
                builder.add(chunk.tokens, chunk.start, chunk.tables, generation.draws(chunk), pictures, chunk.state)
            self.workers.submit(builder.build())
            self._in_flight.append(chunks)

    def step(self) -> list[Delta]:
        self.launch()
        return self._update(self._in_flight.popleft(), self.workers.collect()) if self._in_flight else []

    def _schedule(self) -> list[Chunk]:
        """With a pipeline, each batch takes its share of the sequences, so that every stage has one to work on."""
        active = min(len(self._generations), self.scheduler.limits.sequences)
        return self.scheduler.schedule(-(-active // self.workers.depth))

    def _update(self, chunks: list[Chunk], samples: Samples) -> list[Delta]:
        deltas, row, now = [], 0, time.monotonic()
        self.stats.histograms["iteration_tokens_total"].observe(sum(len(chunk.tokens) for chunk in chunks))
        for chunk in chunks:
            generation = self._generations.get(chunk.sequence)  # none if it ended while the step was in flight
            if generation and chunk.wanted:
                known = len(chunk.sequence.tokens)
                generation.absorb(chunk, samples, row)
                self._count(generation, chunk, known, now)
                if delta := generation.take_delta():
                    deltas.append(delta)
                if generation.finish_reason:
                    self._retire(generation)
            row += chunk.wanted
        return deltas

    def _count(self, generation: Generation, chunk: Chunk, known: int, now: float) -> None:
        new, drafted = len(chunk.sequence.tokens) - known, chunk.start + len(chunk.tokens) - known
        if new or generation.finish_reason:
            self.stats.count_tokens(generation.timeline, now, len(generation.request.prompt.tokens), new)
        if drafted > 0:
            self.stats.drafts += 1
            self.stats.draft_tokens += drafted
            self.stats.accepted_tokens += max(0, new - 1)

    def _retire(self, generation: Generation) -> None:
        prompt = len(generation.request.prompt.tokens)
        self.stats.count_end(generation.timeline, generation.finish_reason or "abort", prompt, generation.generated)
        self.scheduler.remove(generation.sequence)
        del self._generations[generation.sequence]
        self._choices[generation.request].remove(generation)
        if not self._choices[generation.request]:
            del self._choices[generation.request]

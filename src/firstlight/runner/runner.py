"""A loaded model that turns batches into samples. It keeps no state between steps but the cache."""

import dataclasses
import os

from firstlight.backends import backend
from firstlight.backends.backend import Advance, Capacity, Footprint, ProcessGroup, Resizable, Target
from firstlight.ir.batch import Batch, Result
from firstlight.models.model import Model
from firstlight.models.sharding import Shard
from firstlight.runner import trials
from firstlight.runner.pictures import PictureEncoder


class Runner:
    """On a GPU it starts with a small cache: call `profile`, and then `settle` with the size that follows."""

    def __init__(
        self,
        model: Model,
        shard: Shard,
        target: Target,
        kernels: dict[str, str],
        capacity: Capacity,
        advance: Advance,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self._rotary, self._capacity = model.spec.rotary, capacity
        if target.cpus:
            os.sched_setaffinity(0, target.cpus)
        if target.device != "cpu":
            capacity = dataclasses.replace(capacity, blocks=trials.trial_blocks(capacity))
        self.executable = backend.load(model.program_of(shard), target, kernels, capacity, advance, process_group)
        tower = model.tower_of(shard)  # after the decoder, whose footprint then counts it
        self._encoder = PictureEncoder(tower, target, kernels, capacity.context, advance) if tower else None

    def step(self, batch: Batch) -> Result:
        batch.inputs["rotary"] = self._rotary.table(batch.positions if batch.places is None else batch.places)
        return self.executable.run(self._encoder.supply(batch) if self._encoder and batch.pictures else batch)

    def profile(self, with_pictures: bool) -> Footprint:
        if self._encoder and with_pictures:
            self._encoder.run_largest()
        self.step(trials.largest_batch(self._capacity))
        return self._resizable.footprint()

    def settle(self, capacity: Capacity) -> None:
        """Allocate the cache, and compile and record all that the first requests would otherwise wait for."""
        self._resizable.resize_cache(capacity)
        for batch in trials.warming_batches(capacity):
            self.step(batch)

    @property
    def _resizable(self) -> Resizable:
        if not isinstance(self.executable, Resizable):
            raise TypeError("this back end's cache has a fixed size")
        return self.executable

"""A loaded model that turns batches into samples. It keeps no state between steps but the cache."""

from firstlight.console import progress
from firstlight.kernels import backend
from firstlight.kernels.backend import Capacity, Target
from firstlight.kernels.batch import Batch, Result
from firstlight.models.model import Model
from firstlight.models.sharding import Shard


class Runner:
    def __init__(self, model: Model, shard: Shard, target: Target, kernels: dict[str, str], capacity: Capacity) -> None:
        self._rotary, program = model.spec.rotary, model.program_of(shard)
        with progress("Loading weights", program.weight_bytes(target.float_bytes), "B", delay=1) as advance:
            self.executable = backend.load(program, target, kernels, capacity, advance)

    def step(self, batch: Batch) -> Result:
        batch.inputs["rotary"] = self._rotary.table(batch.positions)
        return self.executable.run(batch)

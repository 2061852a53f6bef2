"""One runner, in this process."""

from collections.abc import Callable

from firstlight.backends.backend import Capacity, Footprint
from firstlight.ir.batch import Batch, EncoderOrder, Samples
from firstlight.ir.floats import Array
from firstlight.runner.runner import Runner


class LocalWorker:
    depth = 1

    def __init__(self, runner: Runner, encodes_in_slices: bool) -> None:
        self.runner, self.encodes_in_slices = runner, encodes_in_slices
        self._batches: list[Batch] = []
        self.outputs: dict[str, Array] = {}  # of the last step

    def submit(self, batch: Batch) -> None:
        self._batches.append(batch)

    def collect(self) -> Samples:
        result = self.runner.step(self._batches.pop())
        self.outputs = result.outputs
        return result.samples

    def encode(self, order: EncoderOrder) -> bool:
        return self.runner.encode(order)

    def discard(self) -> None:
        self._batches.clear()
        self.runner.encode(EncoderOrder())

    def profile(self, with_pictures: bool) -> list[Footprint]:
        return [self.runner.profile(with_pictures)]

    def settle(self, capacity: Capacity) -> None:
        self.runner.settle(capacity)

    def watch(self, alarm: Callable[[Exception], None]) -> None:
        """This runner cannot be lost between steps."""

    def close(self) -> None:
        """The runner's memory goes with the last reference to it."""

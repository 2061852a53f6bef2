"""One runner, in this process."""

from collections.abc import Callable, Collection

from firstlight.backends.backend import Capacity, Footprint
from firstlight.ir.adapters import AdapterOrder
from firstlight.ir.batch import Batch, EncoderOrder, Samples
from firstlight.ir.floats import Array
from firstlight.workers.runners import AnyRunner


class LocalWorker:
    depth = 1

    def __init__(self, runner: AnyRunner, encodes_in_slices: bool, holds_sequences: bool = False) -> None:
        self.runner, self.encodes_in_slices, self.holds_sequences = runner, encodes_in_slices, holds_sequences
        self._batches: list[Batch] = []
        self.outputs: dict[str, Array] = {}  # of the last step

    def submit(self, batch: Batch) -> None:
        self._batches.append(batch)

    def collect(self) -> Samples:
        result = self.runner.step(self._batches.pop())
        self.outputs = result.outputs
        return result.samples

    def keep_only(self, sequences: Collection[int]) -> None:
        self.runner.keep_only(sequences)

    def load_adapter(self, order: AdapterOrder) -> None:
        self.runner.load_adapter(order)

    def encode(self, order: EncoderOrder) -> bool:
        return self.runner.encode(order)

    def discard(self) -> None:
        self._batches.clear()
        self.runner.keep_only(())
        self.runner.encode(EncoderOrder())

    def profile(self, with_pictures: bool) -> list[Footprint]:
        return [self.runner.profile(with_pictures)]

    def settle(self, capacity: Capacity) -> None:
        self.runner.settle(capacity)

    def watch(self, alarm: Callable[[Exception], None]) -> None:
        """This runner cannot be lost between steps."""

    def close(self) -> None:
        """The runner's memory goes with the last reference to it."""

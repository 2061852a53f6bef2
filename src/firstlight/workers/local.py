"""One runner, in this process."""

from firstlight.kernels.batch import Batch, Samples
from firstlight.runner.runner import Runner


class LocalWorker:
    depth = 1

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._batches: list[Batch] = []

    def submit(self, batch: Batch) -> None:
        self._batches.append(batch)

    def collect(self) -> Samples:
        return self.runner.step(self._batches.pop()).samples

    def close(self) -> None:
        """The runner's memory goes with the last reference to it."""

"""What the engine needs of its runners, wherever they are."""

from typing import Protocol

from firstlight.kernels.batch import Batch, Samples


class Workers(Protocol):
    depth: int  # how many batches may be in flight

    def submit(self, batch: Batch) -> None:
        """Queue a step. Steps run in the order in which they were submitted."""

    def collect(self) -> Samples:
        """Wait for the oldest step that has not been collected."""

    def close(self) -> None: ...

"""One replica's ranks, in other processes, as the engine's workers."""

import weakref
from collections import deque
from collections.abc import Callable

from firstlight.backends.backend import Capacity, Footprint, Target
from firstlight.hardware.network import LOOPBACK
from firstlight.ir.batch import Batch, Samples
from firstlight.models.layers.sharding import Shard
from firstlight.workers.pool import Calls, RankPool

LINK_SECONDS = 60


class Replica:
    def __init__(self, pool: RankPool, first_rank: int, shards: list[Shard]) -> None:
        self.depth = shards[0].stages
        self._pool, self._shards = pool, dict(enumerate(shards, first_rank))
        self._steps: deque[Calls] = deque()
        weakref.finalize(self, pool.close)

    def connect(self, targets: list[Target]) -> None:
        """`targets` are those of the whole pool."""
        pool, first = self._pool, min(self._shards)
        pool.results(pool.call("prepare", {rank: (targets[rank],) for rank in self._shards}))
        together = len({pool.handles[rank].node for rank in self._shards}) == 1
        addresses = {rank: LOOPBACK if together else pool.handles[rank].address for rank in self._shards}
        (rendezvous,) = pool.results(pool.call("open_rendezvous", {first: (None if together else addresses[first],)}))
        arguments = {rank: (rendezvous, addresses[rank], shard, targets[rank]) for rank, shard in self._shards.items()}
        pool.results(pool.call("connect", arguments), min(LINK_SECONDS, pool.step_seconds))

    def submit(self, batch: Batch) -> None:
        self._steps.append(self._pool.call("step", {rank: (batch, own.samples) for rank, own in self._shards.items()}))

    def collect(self) -> Samples:
        samples: Samples = next(filter(None, self._pool.results(self._steps.popleft(), self._pool.step_seconds)))
        return samples

    def profile(self, with_pictures: bool) -> list[Footprint]:
        return self._pool.results(self._pool.call("profile", dict.fromkeys(self._shards, (with_pictures,))))

    def settle(self, capacity: Capacity) -> None:
        self._pool.results(self._pool.call("settle", dict.fromkeys(self._shards, (capacity,))))

    def watch(self, alarm: Callable[[Exception], None]) -> None:
        self._pool.watch(alarm)

    def close(self) -> None:
        self._pool.close()

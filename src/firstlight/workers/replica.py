"""One replica's ranks, in other processes, as the engine's workers."""

import weakref
from collections import deque
from collections.abc import Callable

from firstlight.hardware.network import LOOPBACK
from firstlight.kernels.backend import Capacity, Footprint, Target
from firstlight.kernels.batch import Batch, Samples
from firstlight.models.sharding import Shard
from firstlight.workers.team import Calls, Team

LINK_SECONDS = 60


class Replica:
    def __init__(self, team: Team, first_rank: int, shards: list[Shard]) -> None:
        self.depth = shards[0].stages
        self._team, self._shards = team, dict(enumerate(shards, first_rank))
        self._steps: deque[Calls] = deque()
        weakref.finalize(self, team.close)

    def connect(self, targets: list[Target]) -> None:
        """`targets` are those of the whole team."""
        team, first = self._team, min(self._shards)
        team.results(team.call("prepare", {rank: (targets[rank],) for rank in self._shards}))
        together = len({team.handles[rank].node for rank in self._shards}) == 1
        addresses = {rank: LOOPBACK if together else team.handles[rank].address for rank in self._shards}
        (meeting,) = team.results(team.call("open_meeting", {first: (None if together else addresses[first],)}))
        arguments = {rank: (meeting, addresses[rank], shard, targets[rank]) for rank, shard in self._shards.items()}
        team.results(team.call("connect", arguments), min(LINK_SECONDS, team.step_seconds))

    def submit(self, batch: Batch) -> None:
        self._steps.append(self._team.call("step", {rank: (batch, own.samples) for rank, own in self._shards.items()}))

    def collect(self) -> Samples:
        samples: Samples = next(filter(None, self._team.results(self._steps.popleft(), self._team.step_seconds)))
        return samples

    def profile(self, with_pictures: bool) -> list[Footprint]:
        return self._team.results(self._team.call("profile", dict.fromkeys(self._shards, (with_pictures,))))

    def settle(self, capacity: Capacity) -> None:
        self._team.results(self._team.call("settle", dict.fromkeys(self._shards, (capacity,))))

    def watch(self, alarm: Callable[[Exception], None]) -> None:
        self._team.watch(alarm)

    def close(self) -> None:
        self._team.close()

"""Which core each thread of the native kernels runs on, and so which NUMA node reads which share of the weights."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from firstlight.hardware import host


@dataclass(frozen=True)
class Placement:
    """The CPU of each thread, node by node. Empty where the system is left to place the threads."""

    nodes: tuple[tuple[int, ...], ...] = ()

    @property
    def cpus(self) -> list[int]:
        return [cpu for node in self.nodes for cpu in node]

    def shares(self, size: int) -> list[slice]:
        """The part of an array that each node's threads start on: thread t takes the t-th equal share of a job."""
        threads = list(itertools.accumulate(map(len, self.nodes), initial=0))
        return [slice(*edges) for edges in itertools.pairwise(size * count // threads[-1] for count in threads)]


def place_threads(threads: int, cpus: list[int], root: Path = host.ROOT) -> Placement:
    """A core for each thread, if the threads are to have all the cores of `cpus`. Fewer may be sharing the machine.

    With one node and one CPU a core, the system can make no bad choice, and is better left free to dodge other work.
    """
    nodes = host.cores_by_node(cpus, root)
    if threads != sum(map(len, nodes)) or (len(nodes) == 1 and threads == len(cpus)):
        return Placement()
    return Placement(tuple(tuple(core[0] for core in node) for node in nodes))

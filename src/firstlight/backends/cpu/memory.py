"""Zeroed memory in huge pages, which the system provides only as it is touched."""

import contextlib
import math
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import DTypeLike

from firstlight.hardware.placement import Placement
from firstlight.ir.floats import Array

HUGE_PAGE = 2 << 20
REGION = 64 << 20
CACHE_LINE = 64
LEAST_SPREAD = 256 << 10  # anything smaller mostly lands in a huge page that has its node already


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _map(size: int) -> Array:
    try:
        region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"the system refused {size:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(region, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:size]


class Arena:
    """Hands out arrays that live as long as it does. Small ones share huge pages."""

    def __init__(self) -> None:
        self._regions: list[Array] = []
        self._free: Array = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = _map(round_up(max(size, REGION), HUGE_PAGE))
            self._regions.append(self._free)
        taken, self._free = self._free[:size], self._free[round_up(size, CACHE_LINE) :]
        return taken.view(dtype).reshape(shape)

    def keep(self, content: bytes) -> int:
        """The address of a copy."""
        array = self.zeros((len(content),), np.uint8)
        array[:] = np.frombuffer(content, np.uint8)
        return int(array.ctypes.data)


def _touch_from(cpus: tuple[int, ...], memory: Array) -> None:
    with contextlib.suppress(OSError):  # the cpuset may have shrunk, which costs only speed
        os.sched_setaffinity(0, cpus)
    memory[:: mmap.PAGESIZE] = 0


class SpreadArena(Arena):
    """For weights on several NUMA nodes: each part of an array lies on the node whose threads will read it.

    Linux puts a page on the node that touches it first. That needs no privilege, which mbind does in a container.
    """

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._placement = placement

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = super().zeros(shape, dtype)
        if array.nbytes >= LEAST_SPREAD:
            memory, nodes = array.reshape(-1).view(np.uint8), self._placement.nodes
            with ThreadPoolExecutor(len(nodes)) as threads:
                list(threads.map(_touch_from, nodes, [memory[share] for share in self._placement.shares(len(memory))]))
        return array

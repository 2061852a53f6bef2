"""Measures how fast this machine can read memory and multiply, with one kernel set's instructions."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from firstlight.backends.cpu import abi
from firstlight.backends.cpu.memory import Arena
from firstlight.hardware import host
from firstlight.threads import on_release

STREAMED_BYTES = 1 << 30  # well beyond any cache
PREFETCH_LEADS = 0, 5 << 10  # some CPUs read fastest when left to their own prefetcher
SPIN_ROUNDS = 3_000_000


@dataclass(frozen=True)
class MachineLimits:
    bytes_per_second: float
    flops_per_second: float
    int8_ops_per_second: float


def _rate(work: Callable[[], float]) -> float:
    began = time.perf_counter()
    return work() / (time.perf_counter() - began)


class LimitMeter:
    """On a shared machine the limits drift by the second, so take readings right beside what they are to judge."""

    def __init__(self, threads: int, kernel: str | None = None) -> None:
        names = [kernel.removeprefix("cpu.")] if kernel else abi.INSTRUCTION_SETS
        self._library, self._kernels = abi.library(), next(filter(None, map(abi.kernel_set, names)))
        self._memory = Arena().zeros((min(STREAMED_BYTES, host.available_memory()[0] // 4),), np.uint8)
        self._memory[:] = 1
        self._pool = self._library.fl_pool_create(threads)
        on_release(self, self._library.fl_pool_destroy, self._pool)

    def read(self, repeats: int = 1) -> MachineLimits:
        def rate(loop: Callable[..., float], *arguments: int) -> float:
            return statistics.median(
                _rate(partial(loop, self._pool, self._kernels, *arguments)) for _ in range(repeats)
            )

        memory = self._memory.ctypes.data, len(self._memory)
        bandwidth = max(rate(self._library.fl_stream, *memory, lead) for lead in PREFETCH_LEADS)
        return MachineLimits(bandwidth, *(rate(self._library.fl_spin, SPIN_ROUNDS, kind) for kind in (0, 1)))

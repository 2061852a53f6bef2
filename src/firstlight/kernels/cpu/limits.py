"""Measures how fast this machine can read memory and multiply, with one kernel set's instructions."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from firstlight.hardware import host
from firstlight.kernels.cpu import abi
from firstlight.kernels.cpu.memory import Arena

STREAMED_BYTES = 1 << 30  # well beyond any cache
SPIN_ROUNDS = 3_000_000
REPEATS = 11


@dataclass(frozen=True)
class MachineLimits:
    bytes_per_second: float
    flops_per_second: float


def _rate(work: Callable[[], float]) -> float:
    def once() -> float:
        began = time.perf_counter()
        return work() / (time.perf_counter() - began)

    return statistics.median(once() for _ in range(REPEATS))


def measure_limits(threads: int, kernel: str | None = None) -> MachineLimits:
    names = [kernel.removeprefix("cpu.")] if kernel else abi.INSTRUCTION_SETS
    library, kernels = abi.library(), next(filter(None, map(abi.kernel_set, names)))
    memory = Arena().zeros((min(STREAMED_BYTES, host.available_memory()[0] // 4),), np.uint8)
    memory[:] = 1
    pool = library.fl_pool_create(threads)
    try:
        return MachineLimits(
            _rate(lambda: library.fl_stream(pool, kernels, memory.ctypes.data, len(memory))),
            _rate(lambda: library.fl_spin(pool, kernels, SPIN_ROUNDS)),
        )
    finally:
        library.fl_pool_destroy(pool)

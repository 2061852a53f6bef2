"""What a back end offers, and how to open one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from firstlight.kernels.batch import Batch, Result
from firstlight.kernels.ops import BLOCK_TOKENS, Program

Advance = Callable[[int], Any]


@dataclass(frozen=True)
class Target:
    """Where and in which type a program runs."""

    backend: str = "cpu"
    device: str = "cpu"
    dtype: str = "bfloat16"
    threads: int = 1
    only: str | None = None  # the one kernel set that --kernels allows
    capability: tuple[int, int] | None = None  # of the GPU
    hardware: str = ""  # the GPU and its driver, by name
    grouped_scales: bool = True  # whether the model's quantized weights have several scales an output

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_json(text: str) -> "Target":
        return msgspec.json.decode(text, type=Target)

    @property
    def float_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def block_bytes(self, program: Program) -> int:
        """The size of one cache block, over all layers."""
        if self.backend == "cpu":
            from firstlight.kernels.cpu.cache import block_bytes

            return block_bytes(program)
        values = sum(2 * heads.keys * heads.dim for heads in program.cache_layers.values())
        return values * BLOCK_TOKENS * self.float_bytes


@dataclass(frozen=True)
class Capacity:
    """The most that one step, and the cache, must hold."""

    tokens: int
    selected: int
    blocks: int


class Executable(Protocol):
    def run(self, batch: Batch) -> Result:
        """Run one step, which updates the cache. The result stays valid after later steps."""


def load(
    program: Program, target: Target, kernels: dict[str, str], capacity: Capacity, advance: Advance = lambda _: None
) -> Executable:
    """Read the program's weights for the kernels chosen for its slots, telling `advance` of the bytes done."""
    if target.backend == "cpu":
        from firstlight.kernels.cpu.tape import Tape

        return Tape(program, target.threads, kernels, capacity, advance)
    from firstlight.kernels.torch.executable import TorchExecutable

    return TorchExecutable(program, target, kernels, capacity, advance)

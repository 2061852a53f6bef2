"""Launches a kernel, or only notes the launch where the tensors have no memory."""

from dataclasses import dataclass
from typing import Any

from firstlight.backends.torch.runtime import Runtime
from firstlight.hardware.gpu_catalogue import shared_memory

SHARED_MARGIN = 8 << 10  # for barriers and layout changes


@dataclass(frozen=True)
class Call:
    kernel: Any
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    warps: int
    stages: int


def launch(
    runtime: Runtime,
    kernel: Any,
    grid: tuple[int, ...],
    *arguments: Any,
    warps: int = 4,
    stages: int = 1,
    **constants: Any,
) -> None:
    if runtime.device.type == "meta":
        runtime.noted.append(Call(kernel, arguments, constants, warps, stages))
    elif all(grid):
        kernel[grid](*arguments, **constants, num_warps=warps, num_stages=stages, enable_fp_fusion=True)


def shared_room(runtime: Runtime) -> int:
    return shared_memory(runtime.target.capability) - SHARED_MARGIN

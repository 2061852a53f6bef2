"""Launches a kernel, or only notes the launch where the tensors have no memory."""

from dataclasses import dataclass
from typing import Any

from firstlight.backends.torch.state import State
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
    state: State, kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 1, **constants: Any
) -> None:
    if state.device.type == "meta":
        state.noted.append(Call(kernel, arguments, constants, warps, stages))
    elif all(grid):
        kernel[grid](*arguments, **constants, num_warps=warps, num_stages=stages, enable_fp_fusion=True)


def shared_room(state: State) -> int:
    return shared_memory(state.target.capability) - SHARED_MARGIN


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

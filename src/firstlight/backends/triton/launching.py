"""Launches a kernel, or only notes the launch where the tensors have no memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from firstlight.backends.torch.runtime import Runtime, Step
from firstlight.hardware.gpu_catalogue import shared_memory

SHARED_MARGIN = 8 << 10  # for barriers and layout changes
OVERLAPPING_GPUS = (9, 0)


@dataclass(frozen=True)
class Call:
    kernel: Any
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    options: dict[str, int]


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Every kernel calls this before it touches a buffer, since it may start while the one before it still runs."""
    if OVERLAP:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


def _overlaps(runtime: Runtime) -> bool:
    """Whether to use CUDA's programmatic dependent launch, which Triton has from 3.4."""
    is_recent = (runtime.target.capability or (0, 0)) >= OVERLAPPING_GPUS and hasattr(cuda, "gdc_wait")
    return is_recent and runtime.device.type != "cpu"


def launch(
    runtime: Runtime,
    kernel: Any,
    grid: tuple[int, ...],
    *arguments: Any,
    warps: int = 4,
    stages: int = 1,
    **constants: Any,
) -> None:
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    constants["OVERLAP"] = _overlaps(runtime)
    if constants["OVERLAP"]:
        options["launch_pdl"] = True
    if runtime.device.type == "meta":
        runtime.noted.append(Call(kernel, arguments, constants, options))
    elif all(grid):
        kernel[grid](*arguments, **constants, **options)


def shared_room(runtime: Runtime) -> int:
    return shared_memory(runtime.target.capability) - SHARED_MARGIN


def token_tiles(runtime: Runtime, step: Step, tokens: int) -> Tensor | None:
    """Each tile's sequence and first token, the latest first. None if every sequence has one token."""
    if len(step.tokens) == len(step.computed):
        return None
    if (token_tiles, tokens) not in step.shared:
        counts = np.diff(step.batch.starts).tolist()
        pairs = [(sequence, first) for sequence, count in enumerate(counts) for first in range(0, count, tokens)]
        step.shared[token_tiles, tokens] = runtime.upload(np.array(pairs[::-1], np.int32))
    tiles: Tensor = step.shared[token_tiles, tokens]
    return tiles


@triton.jit
def own_tile(tiles):
    """This program's entry of `token_tiles`."""
    if tiles is None:
        sequence, first = tl.program_id(0), 0
    else:
        sequence, first = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    return sequence, first

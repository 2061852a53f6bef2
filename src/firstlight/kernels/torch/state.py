"""What the kernels of PyTorch-based back ends work on: buffers, weights, the cache, and one step's indices."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firstlight.kernels.backend import Advance, Capacity, Target
from firstlight.kernels.batch import Batch, Samples
from firstlight.kernels.floats import BFLOAT16, FLOAT8, Array
from firstlight.kernels.ops import BLOCK_TOKENS, Buffer, Program
from firstlight.kernels.weights import Encoding, Matrix, Vector


def from_numpy(array: Array) -> Tensor:
    """A tensor over the same memory. FP8 becomes bytes, which every GPU can hold."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array.view(np.uint8) if array.dtype == FLOAT8 else array)


@dataclass(frozen=True)
class DeviceMatrix:
    values: Tensor  # [outputs, inputs]
    scales: Tensor | None  # [outputs, groups]
    group: int


@dataclass
class Step:
    """One batch on the device. `samples` is for the sampling kernel to fill in."""

    batch: Batch
    tokens: Tensor
    slots: Tensor  # each token's place in the cache
    selected: Tensor
    starts: Tensor
    computed: Tensor
    tables: Tensor  # [sequences, blocks], padded with 0
    samples: Samples | None = None

    def rows(self, buffer: Buffer) -> int:
        return len(self.selected if buffer.selected else self.tokens)


def step_indices(batch: Batch) -> list[Array]:
    """The arrays of a Step, in its order."""
    counts = np.diff(batch.table_starts)
    tables = np.zeros((len(counts), counts.max()), np.int32)
    tables[np.arange(counts.max()) < counts[:, None]] = batch.tables
    blocks, offsets = np.divmod(batch.positions, BLOCK_TOKENS)
    slots = tables[np.repeat(np.arange(len(counts)), np.diff(batch.starts)), blocks] * BLOCK_TOKENS + offsets
    return [batch.tokens, slots.astype(np.int32), batch.selected, batch.starts, batch.computed, tables]


class State:
    def __init__(self, program: Program, target: Target, capacity: Capacity, advance: Advance) -> None:
        self.target = target
        self.device = torch.device(target.device)
        self.dtype: torch.dtype = getattr(torch, target.dtype)
        self._advance = advance
        self._matrices: dict[tuple[Matrix, ...], DeviceMatrix] = {}
        self._buffers = {
            buffer: self._empty(
                (capacity.selected if buffer.selected else capacity.tokens, buffer.width),
                torch.float32 if buffer.wide else self.dtype,
            )
            for buffer in program.buffers
        }
        # Keys and values, [2, slots, heads, dim]. Unwritten slots hold anything, so kernels must not read them.
        self.cache = {
            layer: self._empty((2, capacity.blocks * BLOCK_TOKENS, heads.keys, heads.dim), self.dtype)
            for layer, heads in program.cache_layers.items()
        }

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def rows(self, buffer: Buffer, step: Step) -> Tensor:
        return self._buffers[buffer][: step.rows(buffer)]

    def upload(self, array: Array) -> Tensor:
        return from_numpy(np.ascontiguousarray(array)).to(self.device, non_blocking=True)

    def vector(self, *parts: Vector | None) -> Tensor | None:
        vectors = [part for part in parts if part is not None]
        self._advance(sum(vector.length * 4 for vector in vectors))
        return self.upload(np.concatenate([vector.read() for vector in vectors])) if vectors else None

    def matrix(self, parts: tuple[Matrix, ...]) -> DeviceMatrix:
        if parts not in self._matrices:
            self._matrices[parts] = self._load(parts)
        return self._matrices[parts]

    def _load(self, parts: tuple[Matrix, ...]) -> DeviceMatrix:
        first, outputs = parts[0], [part.outputs for part in parts]
        is_float = first.encoding is Encoding.FLOAT
        values = self._empty((sum(outputs), first.inputs), self.dtype if is_float else torch.uint8)
        scales = self._empty((sum(outputs), first.groups), torch.float32)
        for part, own_values, own_scales in zip(parts, values.split(outputs), scales.split(outputs), strict=True):
            codes = part.read()
            own_values.copy_(from_numpy(codes.values))
            if codes.scales is not None:
                own_scales.copy_(from_numpy(codes.scales))
            self._advance(part.size(self.target.float_bytes))
        return DeviceMatrix(values, None if is_float else scales, first.group)


Launch = Callable[[Step], Any]
# Loads an op's weights and returns the function that runs it. A kernel's module lists these as KERNELS, by op name.
Kernel = Callable[[Any, State], Launch]

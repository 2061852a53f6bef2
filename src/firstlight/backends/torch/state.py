"""What the kernels of PyTorch-based back ends work on: buffers, weights, the cache, and one step's indices."""

import dataclasses
import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from firstlight.backends.backend import Advance, Capacity, Target
from firstlight.backends.chains import LAST_RESORT, MODULES
from firstlight.ir.batch import Batch, Samples
from firstlight.ir.floats import BFLOAT16, FLOAT8, Array
from firstlight.ir.ops import BLOCK_TOKENS, Buffer, Program
from firstlight.ir.weights import Encoding, Matrix, Vector


def from_numpy(array: Array) -> Tensor:
    """A tensor over the same memory. FP8 becomes bytes, which every GPU can hold."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array.view(np.uint8) if array.dtype == FLOAT8 else array)


@dataclass(frozen=True)
class DeviceMatrix:
    values: Tensor  # [outputs, stored columns]
    scales: Tensor | None  # [outputs, groups]
    zeros: Tensor | None
    encoding: Encoding
    group: int
    groups: int

    def rows(self, first: int, count: int) -> "DeviceMatrix":
        values, scales, zeros = (
            None if item is None else item[first : first + count] for item in (self.values, self.scales, self.zeros)
        )
        return dataclasses.replace(self, values=cast(Tensor, values), scales=scales, zeros=zeros)


@dataclass
class Step:
    """One batch on the device. `samples` is for the sampling kernel to fill in."""

    batch: Batch
    tokens: Tensor
    slots: Tensor  # each token's place in the cache
    selected: Tensor
    starts: Tensor
    computed: Tensor
    table_starts: Tensor
    tables: Tensor
    samples: Samples | None = None
    shared: dict[Any, Any] = field(default_factory=dict)  # what one layer works out for the rest

    def rows(self, buffer: Buffer) -> int:
        return len(self.selected if buffer.selected else self.tokens)


def step_indices(batch: Batch) -> list[Array]:
    """The arrays of a Step, in its order."""
    blocks, offsets = np.divmod(batch.positions, BLOCK_TOKENS)
    slots = batch.tables[np.repeat(batch.table_starts[:-1], np.diff(batch.starts)) + blocks] * BLOCK_TOKENS + offsets
    indices = batch.selected, batch.starts, batch.computed, batch.table_starts, batch.tables
    return [batch.tokens, slots.astype(np.int32), *indices]


class State:
    def __init__(
        self, program: Program, target: Target, kernels: dict[str, str], capacity: Capacity, advance: Advance
    ) -> None:
        self.target = target
        self.device = torch.device(target.device)
        self.dtype: torch.dtype = getattr(torch, target.dtype)
        self.cache: dict[int, Tensor] = {}
        self.kept: dict[Any, Any] = {}  # what a kernel's layers share for good
        self.noted: list[Any] = []  # the Triton launches on the meta device
        self._kernels, self._advance, self._layers = kernels, advance, program.cache_layers
        self._matrices: dict[tuple[Matrix, ...], DeviceMatrix] = {}
        self._buffers = {
            buffer: self.empty(
                (capacity.selected if buffer.selected else capacity.tokens, buffer.width),
                torch.float32 if buffer.wide else self.dtype,
            )
            for buffer in program.buffers
        }

    def kernel(self, slot: str, name: str) -> Any:
        chosen = self._kernels.get(slot, LAST_RESORT)
        return importlib.import_module(f"firstlight.backends.{MODULES.get(chosen, chosen)}").KERNELS[name]

    def allocate_cache(self, blocks: int) -> None:
        """Keys and values, [2, slots, heads, dim], FP8 as bytes. Unwritten slots hold anything, so none may be read."""
        dtype = torch.uint8 if self.target.fp8_cache else self.dtype
        for layer, heads in self._layers.items():
            self.cache[layer] = self.empty((2, blocks * BLOCK_TOKENS, heads.keys, heads.dim), dtype)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def rows(self, buffer: Buffer, step: Step) -> Tensor:
        return self._buffers[buffer][: step.rows(buffer)]

    def staged(self, array: Array) -> Tensor:
        """A host tensor that the device can copy without waiting for its queue."""
        tensor = from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def upload(self, array: Array) -> Tensor:
        return self.staged(array).to(self.device, non_blocking=True)

    def vector(self, *parts: Vector | None) -> Tensor | None:
        vectors = [part for part in parts if part is not None]
        self._advance(sum(vector.length * 4 for vector in vectors))
        if vectors and self.device.type == "meta":
            return self.empty((sum(vector.length for vector in vectors),), torch.float32)
        return self.upload(np.concatenate([vector.read() for vector in vectors])) if vectors else None

    def matrix(self, parts: tuple[Matrix, ...]) -> DeviceMatrix:
        if parts not in self._matrices:
            self._matrices[parts] = self._load(parts)
        return self._matrices[parts]

    def _load(self, parts: tuple[Matrix, ...]) -> DeviceMatrix:
        first, outputs = parts[0], sum(part.outputs for part in parts)
        dtype = {Encoding.FLOAT: self.dtype, Encoding.INT8: torch.int8}.get(first.encoding, torch.uint8)
        grids = (
            self.empty((outputs, first.groups), torch.float32) if wanted else None
            for wanted in (first.group, first.has_zeros)
        )
        values = self.empty((outputs, first.stored_columns(first.inputs)), dtype)
        matrix, row = DeviceMatrix(values, next(grids), next(grids), first.encoding, first.group, first.groups), 0
        for part in () if self.device.type == "meta" else parts:
            codes, own = part.read(), matrix.rows(row, part.outputs)
            for to, source in ((own.values, codes.values), (own.scales, codes.scales), (own.zeros, codes.zeros)):
                if to is not None and source is not None:
                    to.copy_(from_numpy(source))
            self._advance(part.size(self.target.float_bytes))
            row += part.outputs
        return matrix


Launch = Callable[[Step], Any]
# Loads an op's weights and returns the function that runs it. A kernel's module lists these as KERNELS, by op name.
Kernel = Callable[[Any, State], Launch]


@dataclass(frozen=True)
class Eager:
    """A launch that looks at the batch on the host, so that no graph can replay it."""

    launch: Launch

    def __call__(self, step: Step) -> None:
        self.launch(step)

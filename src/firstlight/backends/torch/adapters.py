"""LoRA adapters in ordinary PyTorch calls.

Every row is multiplied by every slot's factors, and keeps only its own. So shapes depend on no row, and a CUDA graph
can replay it. A step outside a graph takes only the slots that it uses.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from firstlight.backends.torch.products import finishing
from firstlight.backends.torch.runtime import Launch, Runtime, Step, from_numpy
from firstlight.ir import ops
from firstlight.ir.adapters import SLOTS, AdapterOrder, Adapters
from firstlight.ir.values import Value


class DeviceFactors:
    """One op's slots, from the first on, padded with zeros to the largest rank."""

    def __init__(self, spec: Adapters, runtime: Runtime) -> None:
        zeros, parts = partial(torch.zeros, dtype=runtime.dtype, device=runtime.device), len(spec.parts)
        self._spec, self._runtime = spec, runtime
        self._down = zeros(spec.count, parts, spec.rank, spec.inputs)
        self._ups = [zeros(spec.count, spec.rank, len(part.rows)) for part in spec.parts]
        self._scales = zeros(spec.count, parts, 1, dtype=torch.float32)
        self._numbers = torch.arange(1, spec.count + 1, dtype=torch.float32, device=runtime.device)
        for order in spec.preloaded:
            self.follow(order)

    def follow(self, order: AdapterOrder) -> None:
        at = order.slot - 1
        if order.is_first:
            for tensor in (self._down, *self._ups):
                tensor[at] = 0
        for part, own in enumerate(self._spec.own(order.factors)):
            if own:
                self._down[at, part, : own.rank] = from_numpy(own.down).to(self._runtime.device)
                self._ups[part][at, : own.rank] = from_numpy(own.up).to(self._runtime.device).T
                self._scales[at, part] = own.scale

    def add(self, sums: Tensor, shrink: Callable[[Tensor], Tensor], slots: Value, step: Step) -> None:
        """`shrink` multiplies the rows' inputs by a matrix of [ranks, inputs]."""
        used = slice(None)
        if not step.is_replayed and (given := step.batch.inputs.get(SLOTS)) is not None:
            if not given.any():
                return
            used = slice(int(given[given > 0].min()) - 1, int(given.max()))
        down, is_own = self._down[used], self._runtime.rows(slots, step) == self._numbers[used]
        shrunk = shrink(down.flatten(0, 2)).unflatten(1, down.shape[:3]) * self._scales[used]
        shrunk = torch.where(is_own[:, :, None, None], shrunk, 0).to(down.dtype)
        for part, (up, own) in enumerate(zip(self._ups, sums.split([up.shape[2] for up in self._ups], 1), strict=True)):
            own += shrunk[:, :, part].flatten(1) @ up[used].flatten(0, 1)


def adapted_linear(op: ops.Linear, runtime: Runtime, factors: DeviceFactors) -> Launch:
    """The product keeps its own kernel, and leaves its sums where the adapters can add to them."""
    slots = op.slots
    assert op.adapters
    assert slots
    bare = dataclasses.replace(op, adapters=None, slots=None)
    if op.activation:
        sums = runtime.borrowed(op.adapters.outputs, op.out.selected)
        bare = ops.Linear(op.x, dataclasses.replace(op.projection, gated=False), sums)
    multiply, finish = runtime.kernel(op.slot, op.name)(bare, runtime), finishing(op, runtime)

    def launch(step: Step) -> None:
        if not step.rows(op.x):
            return
        multiply(step)
        sums = runtime.rows(bare.out, step)
        factors.add(sums, partial(functional.linear, runtime.rows(op.x, step)), slots, step)
        if op.activation:
            finish(sums, step)

    return launch


def adapted_embed(op: ops.Embed, runtime: Runtime, factors: DeviceFactors) -> Launch:
    slots = op.slots
    assert slots
    look_up = runtime.kernel(op.slot, op.name)(op, runtime)

    def launch(step: Step) -> None:
        look_up(step)
        rows = step.tokens - op.first_token
        inside = (rows >= 0) & (rows < op.tokens)
        factors.add(runtime.rows(op.out, step), lambda down: down.T[rows * inside] * inside[:, None], slots, step)

    return launch

"""The ops that only move numbers, in ordinary PyTorch calls."""

from typing import cast

import torch
from torch import Tensor

from firstlight.backends.torch import blocks
from firstlight.backends.torch.runtime import Launch, Runtime, Step
from firstlight.ir import ops


def embed(op: ops.Embed, runtime: Runtime) -> Launch:
    table = runtime.matrix((op.table,))

    def launch(step: Step) -> None:
        rows = step.tokens - op.first_token
        inside = (rows >= 0) & (rows < op.tokens)
        stored = table.values[rows * inside]
        values = blocks.decode(table.blocks, stored, op.out.width) if table.blocks else stored
        runtime.rows(op.out, step).copy_(torch.where(inside[:, None], values, 0))

    return launch


def reorder(op: ops.Reorder, runtime: Runtime) -> Launch:
    order = cast(Tensor, runtime.vector(op.order)).long()
    return lambda step: torch.index_select(runtime.rows(op.x, step), 1, order, out=runtime.rows(op.out, step))


def select(op: ops.Select, runtime: Runtime) -> Launch:
    def launch(step: Step) -> None:
        for offset, part in enumerate(runtime.rows(op.out, step).split(op.x.width, 1)):
            part.copy_(runtime.rows(op.x, step)[offset:][step.selected])

    return launch

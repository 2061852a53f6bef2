"""Products of float weights through cuBLAS, written in float32 straight to their buffer where PyTorch can."""

import torch

from firstlight.backends.torch import plain
from firstlight.backends.torch.state import Kernel, Launch, State, Step
from firstlight.ir import ops


def linear(op: ops.Linear, state: State) -> Launch:
    writes_float32 = state.device.type == "cuda" and "dtype_out" in torch.ops.aten.mm.overloads()  # from PyTorch 2.8
    if op.activation or op.biases or op.accumulate or state.dtype == torch.float32 or not writes_float32:
        return plain.linear(op, state)
    weights = state.matrix(op.matrices).values.t()

    def launch(step: Step) -> None:
        if step.rows(op.x):
            torch.mm(state.rows(op.x, step), weights, torch.float32, out=state.rows(op.out, step))

    return launch


KERNELS: dict[str, Kernel] = {"linear": linear}

"""Products of float weights through cuBLAS, written in float32 straight to their buffer where PyTorch can."""

import torch

from firstlight.backends.torch import products
from firstlight.backends.torch.runtime import Kernel, Launch, Runtime, Step
from firstlight.ir import ops


def linear(op: ops.Linear, runtime: Runtime) -> Launch:
    writes_float32 = runtime.device.type == "cuda" and "dtype_out" in torch.ops.aten.mm.overloads()  # from PyTorch 2.8
    if op.activation or op.projection.biases or op.residual or runtime.dtype == torch.float32 or not writes_float32:
        return products.linear(op, runtime)
    weights = runtime.matrix(op.projection.matrices).values.t()

    def launch(step: Step) -> None:
        if step.rows(op.x):
            torch.mm(runtime.rows(op.x, step), weights, torch.float32, out=runtime.rows(op.out, step))

    return launch


KERNELS: dict[str, Kernel] = {"linear": linear}

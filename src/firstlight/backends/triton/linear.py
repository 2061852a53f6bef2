"""Products whose inputs stay in the compute type. Quantized weights are decoded, exactly, inside the tile."""

from torch import Tensor

from firstlight.backends.torch.runtime import Kernel, Launch, Runtime, Step
from firstlight.backends.triton.product import load_weights, product
from firstlight.ir import ops


def residual_of(op: ops.Linear, runtime: Runtime, step: Step) -> Tensor | None:
    return runtime.rows(op.residual, step).contiguous() if op.residual else None


def linear(op: ops.Linear, runtime: Runtime) -> Launch:
    matrix, bias = load_weights(runtime, op.projection)

    def run(step: Step) -> None:
        x, out = runtime.rows(op.x, step), runtime.rows(op.out, step)
        product(runtime, x, None, matrix, bias, out, op.activation, op.projection.gated, residual_of(op, runtime, step))

    return run


KERNELS: dict[str, Kernel] = {"linear": linear}

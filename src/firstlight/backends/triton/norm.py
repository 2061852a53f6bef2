"""RMS norm and layer norm, from float32 to the compute type."""

import triton
import triton.language as tl

from firstlight.backends.torch.state import Kernel, Launch, State, Step
from firstlight.backends.triton.launching import launch, power_of_two
from firstlight.ir import ops


@triton.jit
def norm_rows(x, weight, bias, out, width, eps, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    places, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(x + places, inside, 0.0)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    tl.store(out + places, values.to(out.dtype.element_ty), inside)


def norm(op: ops.Norm, state: State) -> Launch:
    weight, bias, padded = state.vector(op.weight), state.vector(op.bias), power_of_two(op.x.width)
    warps = min(16, max(1, padded // 512))

    def run(step: Step) -> None:
        x, out = state.rows(op.x, step), state.rows(op.out, step)
        launch(state, norm_rows, (len(x),), x, weight, bias, out, op.x.width, op.eps, warps=warps, WIDTH=padded)

    return run


KERNELS: dict[str, Kernel] = {"norm": norm}

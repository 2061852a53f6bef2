"""RMS norm and layer norm, of a whole row or of each head."""

import triton
import triton.language as tl

from firstlight.backends.torch.runtime import Kernel, Launch, Runtime, Step
from firstlight.backends.triton.launching import await_inputs, launch
from firstlight.ir import ops


@triton.jit
def norm_rows(x, weight, bias, out, stride, width, eps, WIDTH: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    columns = tl.arange(0, WIDTH)
    row, first, inside = tl.program_id(0).to(tl.int64), tl.program_id(1) * width, columns < width
    values = tl.load(x + row * stride + first + columns, inside, 0.0)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    if weight is not None:
        values *= tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    tl.store(out + row * tl.num_programs(1) * width + first + columns, values.to(out.dtype.element_ty), inside)


def norm(op: ops.Norm, runtime: Runtime) -> Launch:
    weight, bias, padded = runtime.vector(op.weight), runtime.vector(op.bias), triton.next_power_of_2(op.size)
    warps = min(16, max(1, padded // 512))

    def run(step: Step) -> None:
        x, out = runtime.rows(op.x, step), runtime.rows(op.out, step)
        grid = len(x), op.x.width // op.size
        launch(runtime, norm_rows, grid, x, weight, bias, out, x.stride(0), op.size, op.eps, warps=warps, WIDTH=padded)

    return run


KERNELS: dict[str, Kernel] = {"norm": norm}

"""FP8 products on FP8 tensor cores. Inputs are rounded with a scale for each token and group."""

import torch
import triton
import triton.language as tl

from firstlight.backends.torch.runtime import Kernel, Launch, Runtime, Step
from firstlight.backends.triton import linear as unrounded
from firstlight.backends.triton.fp8 import encode
from firstlight.backends.triton.launching import launch
from firstlight.backends.triton.product import LEAST_DEPTH, product
from firstlight.ir import ops
from firstlight.ir.floats import FLOAT8_MAX, LEAST_FLOAT8_SCALE

MOST_AT_ONCE = 4096


@triton.jit(do_not_specialize=["groups"])
def quantize(x, codes, scales, inputs, group, groups, largest, least_scale, WIDTH: tl.constexpr):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * group
    end, peaks = tl.minimum(inputs, first + group), tl.zeros([WIDTH], tl.float32)
    for start in range(first, end, WIDTH):
        at = start + tl.arange(0, WIDTH)
        peaks = tl.maximum(peaks, tl.abs(tl.load(x + row * inputs + at, at < end, 0.0).to(tl.float32)))
    scale = tl.maximum(tl.div_rn(tl.max(peaks), largest), least_scale)
    tl.store(scales + row * groups + tl.program_id(1), scale)
    for start in range(first, end, WIDTH):
        at = start + tl.arange(0, WIDTH)
        values = tl.load(x + row * inputs + at, at < end, 0.0).to(tl.float32)
        tl.store(codes + row * inputs + at, encode(tl.div_rn(values, scale)), at < end)


def linear(op: ops.Linear, runtime: Runtime) -> Launch:
    first = op.projection.matrices[0]
    if first.groups > 1 and first.group % LEAST_DEPTH:  # a shard's edge cut the groups too fine
        return unrounded.linear(op, runtime)
    matrix, bias = runtime.projections(op.projection)
    width = min(MOST_AT_ONCE, triton.next_power_of_2(matrix.group))
    scalars = op.x.width, matrix.group, matrix.groups, FLOAT8_MAX, LEAST_FLOAT8_SCALE

    def run(step: Step) -> None:
        x, out = runtime.rows(op.x, step), runtime.rows(op.out, step)
        codes, scales = runtime.empty(x.shape, torch.uint8), runtime.empty((len(x), matrix.groups), torch.float32)
        launch(runtime, quantize, scales.shape, x, codes, scales, *scalars, warps=max(1, width // 1024), WIDTH=width)
        residual = unrounded.residual_of(op, runtime, step)
        product(runtime, codes, scales, matrix, bias, out, op.activation, op.projection.gated, residual)

    return run


KERNELS: dict[str, Kernel] = {"linear": linear}

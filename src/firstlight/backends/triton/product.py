"""One matrix product for every encoding, with the bias, the activation and the residual applied in registers."""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from firstlight.backends.torch.runtime import DeviceMatrix, Runtime
from firstlight.backends.triton.fp8 import decode
from firstlight.backends.triton.launching import launch, shared_room
from firstlight.ir.activations import IDENTITY, Activation

FEW_ROWS, MANY_ROWS = 16, 64
LEAST_DEPTH = 32  # of a product on FP8 tensor cores


@triton.jit
def _weights(
    weights, column, in_columns, start, stored, x, DEPTH: tl.constexpr, ENCODING: tl.constexpr, NATIVE: tl.constexpr
):
    """A [columns, depth] tile of codes, exactly, in the type of the inputs."""
    if ENCODING == "int4":
        at = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
    else:
        at = start + tl.arange(0, DEPTH)[None, :]
    values = tl.load(weights + column[:, None] * stored + at, in_columns[:, None] & (at < stored), 0)
    if x.dtype == tl.uint8:
        values = values.to(tl.float8e4nv, bitcast=True)
    elif ENCODING == "fp8":
        values = decode(values, x.dtype, NATIVE)
    elif ENCODING == "int4":
        values = tl.interleave(values & 15, values >> 4).to(x.dtype) - 8
    else:
        values = values.to(x.dtype)
    return values


@triton.jit
def _expert_rows(pairs, ends, experts, tile, ROWS: tl.constexpr, EXPERTS: tl.constexpr):
    """The expert that a tile belongs to, its rows, and which of them are real. A tile past the last has none."""
    each = tl.arange(0, EXPERTS)
    end, begin = tl.load(ends + each, each < experts, 0), tl.load(ends + each - 1, (each > 0) & (each < experts), 0)
    tiles = tl.cdiv(end - begin, ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    own = (within >= 0) & (within < tiles)
    place = tl.sum(tl.where(own, begin + within * ROWS, 0)) + tl.arange(0, ROWS)
    real = place < tl.sum(tl.where(own, end, 0))
    return tl.sum(tl.where(own, each, 0)), tl.load(pairs + place, real, 0), real


@triton.jit(do_not_specialize=["down", "rows", "groups", "group", "experts", "sharing"])
def multiply(
    x, x_scales, weights, scales, zeros, bias, residual, out, pairs, ends,
    down, rows, outputs, inputs, stored, groups, group, experts, sharing, limit, alpha,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EXPERTS: tl.constexpr,
    ENCODING: tl.constexpr, SCALING: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    NATIVE: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = 2 if GATED else 1
    WRITTEN: tl.constexpr = COLUMNS // PARTS
    # Bands of eight row tiles, so that neighbouring programs find each other's tiles in L2.
    across = tl.cdiv(outputs, WRITTEN)
    band, within = tl.program_id(0) // (8 * across) * 8, tl.program_id(0) % (8 * across)
    height = tl.minimum(down - band, 8)
    tile, first, lane = band + within % height, within // height * WRITTEN, tl.arange(0, COLUMNS)
    in_columns = first + lane // PARTS < outputs
    column = (first + lane // PARTS + lane % PARTS * outputs).to(tl.int64)  # gate and up take turns
    if pairs is None:
        row = tile * ROWS + tl.arange(0, ROWS)
        source, in_rows = row.to(tl.int64), row < rows
    else:
        expert, row, in_rows = _expert_rows(pairs, ends, experts, tile, ROWS, EXPERTS)
        if tl.max(in_rows.to(tl.int32)) == 0:
            return
        source = (row // sharing).to(tl.int64)
        column += expert.to(tl.int64) * PARTS * outputs

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, inputs, DEPTH):
        at = start + tl.arange(0, DEPTH)[None, :]
        left = tl.load(x + source[:, None] * inputs + at, in_rows[:, None] & (at < inputs), 0)
        right = _weights(weights, column, in_columns, start, stored, left, DEPTH, ENCODING, NATIVE)
        if x_scales is not None:
            left = left.to(tl.float8e4nv, bitcast=True)
        if SCALING == "element":
            cell, known = column[:, None] * groups + at // group, in_columns[:, None] & (at < inputs)
        else:
            cell, known = (column * groups + start // tl.maximum(group, 1))[:, None], in_columns[:, None]
        if zeros is not None:
            right -= tl.load(zeros + cell, known, 0.0).to(right.dtype)
        if SCALING == "element":
            right = (right * tl.load(scales + cell, known, 0.0)).to(left.dtype)
        if SCALING == "tile":
            part = tl.dot(left, tl.trans(right), input_precision="ieee")
            if x_scales is not None:
                part *= tl.load(x_scales + source * groups + start // group, in_rows, 0.0)[:, None]
            sums += part * tl.load(scales + column * groups + start // group, in_columns, 0.0)[None, :]
        else:
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    if SCALING == "output":
        sums *= tl.load(scales + column, in_columns, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + column, in_columns, 0.0)[None, :]
    if GATED:
        sums, up = tl.split(tl.reshape(sums, [ROWS, WRITTEN, 2]))
    if ACTIVATION == "silu":
        sums *= tl.sigmoid(sums)
    elif ACTIVATION == "clamped_swiglu":
        sums, up = tl.minimum(sums, limit), tl.maximum(tl.minimum(up, limit), -limit) + 1
        sums *= tl.sigmoid(alpha * sums)
    elif ACTIVATION == "gelu":
        sums *= 0.5 + 0.5 * tl.erf(sums * 0.70710678)
    elif ACTIVATION == "gelu_tanh":
        sums *= tl.sigmoid(1.5957691 * (sums + 0.044715 * sums * sums * sums))
    if GATED:
        sums *= up

    written = first + tl.arange(0, WRITTEN)[None, :]
    places, inside = row.to(tl.int64)[:, None] * outputs + written, in_rows[:, None] & (written < outputs)
    if residual is not None:
        sums += tl.load(residual + places, inside, 0.0)
    tl.store(out + places, sums.to(out.dtype.element_ty), inside)


@dataclass(frozen=True)
class Routing:
    """Rows of the output, sorted by expert. The matrix holds every expert's outputs, one after another."""

    pairs: Tensor
    ends: Tensor  # of each expert's share of `pairs`
    sharing: int  # consecutive rows of the output that read one row of the input


def _tile_depth(matrix: DeviceMatrix) -> int:
    """The deepest tile that lies within one group of scales."""
    return math.gcd(128, matrix.group) if matrix.groups > 1 else 128


def _scaling(matrix: DeviceMatrix, quantized_inputs: bool) -> str:
    """FP8 tensor cores sum coarsely, so their sums move to float32 after each tile even under a single scale."""
    if matrix.groups == 0:
        return "none"
    if matrix.groups == 1 and not quantized_inputs:
        return "output"
    return "tile" if _tile_depth(matrix) >= LEAST_DEPTH else "element"


def _tile(runtime: Runtime, x: Tensor, matrix: DeviceMatrix, usual_rows: float) -> tuple[int, int, int, int]:
    """Rows, columns, depth and pipeline stages. With few rows, narrow tiles keep every multiprocessor reading."""
    depth = max(LEAST_DEPTH, _tile_depth(matrix))
    if runtime.target.capability is None:
        return MANY_ROWS, 256, depth, 1  # the interpreter's time goes by the number of tiles
    if usual_rows <= FEW_ROWS:
        rows, columns, stages = FEW_ROWS, 32, 6
    else:
        rows, columns, stages, depth = MANY_ROWS, 128, 4, min(depth, 128 // x.element_size())
    decoded = 0 if matrix.values.dtype == x.dtype else columns * depth * x.element_size()
    stage = depth * (rows * x.element_size() + columns * matrix.values.element_size())
    return rows, columns, depth, max(1, min(stages, (shared_room(runtime) - decoded) // stage))


def product(
    runtime: Runtime,
    x: Tensor,
    x_scales: Tensor | None,
    matrix: DeviceMatrix,
    bias: Tensor | None,
    out: Tensor,
    activation: Activation = IDENTITY,
    gated: bool = False,
    residual: Tensor | None = None,
    routing: Routing | None = None,
) -> None:
    """With `x_scales`, x holds FP8 codes, in the matrix's own groups."""
    experts, count = len(routing.ends) if routing else 1, len(out)
    rows, columns, depth, stages = _tile(runtime, x, matrix, count / experts)
    down = min(count, triton.cdiv(count, rows) + experts - 1)  # each expert may leave a tile unfilled
    across = triton.cdiv(out.shape[1], columns // 2 if gated else columns)
    tensors = (
        x,
        x_scales,
        matrix.values,
        matrix.scales,
        matrix.zeros,
        bias,
        residual,
        out,
        routing and routing.pairs,
        routing and routing.ends,
    )
    sizes = down, count, out.shape[1], x.shape[1], matrix.values.shape[1], matrix.groups, matrix.group
    constants: dict[str, Any] = {
        "ROWS": rows,
        "COLUMNS": columns,
        "DEPTH": depth,
        "EXPERTS": routing and triton.next_power_of_2(experts),
    }
    constants |= {"ENCODING": matrix.encoding.value, "SCALING": _scaling(matrix, x_scales is not None)}
    constants |= {"ACTIVATION": activation.name, "GATED": gated, "NATIVE": runtime.target.has_fp8}
    options = experts, routing.sharing if routing else 1, float(activation.limit), float(activation.alpha)
    launch(runtime, multiply, (down * across,), *tensors, *sizes, *options, stages=stages, **constants)

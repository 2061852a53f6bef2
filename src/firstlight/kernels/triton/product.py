"""One matrix product for every encoding, with the bias, the SiLU gate and the residual applied in registers."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from firstlight.kernels.torch.state import DeviceMatrix, State
from firstlight.kernels.triton.fp8 import decode
from firstlight.kernels.triton.launching import launch, shared_room

FEW_ROWS = 16
LEAST_DEPTH = 32  # of a product on FP8 tensor cores


@triton.jit
def _weights(weights, column, at, inputs, mask, x, ENCODING: tl.constexpr, NATIVE: tl.constexpr):
    """A [columns, depth] tile, exactly, in the type of the inputs."""
    values = tl.load(weights + column[:, None] * inputs + at[None, :], mask, 0)
    if x.dtype == tl.uint8:
        values = values.to(tl.float8e4nv, bitcast=True)
    elif ENCODING == "fp8":
        values = decode(values, x.dtype, NATIVE)
    return values


@triton.jit(do_not_specialize=["rows", "groups", "group", "accumulate"])
def multiply(
    x, x_scales, weights, scales, bias, out, rows, outputs, inputs, groups, group, accumulate,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    ENCODING: tl.constexpr, SCALING: tl.constexpr, GATED: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    WRITTEN: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    # Bands of eight row tiles, so that neighbouring programs find each other's tiles in L2.
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(outputs, WRITTEN)
    band, within = tl.program_id(0) // (8 * across) * 8, tl.program_id(0) % (8 * across)
    height = tl.minimum(down - band, 8)
    row, first = ((band + within % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64), within // height * WRITTEN
    in_rows, lane = row < rows, tl.arange(0, COLUMNS)
    if GATED:  # gate and up take turns
        column, in_columns = first + lane // 2 + lane % 2 * outputs, first + lane // 2 < outputs
    else:
        column, in_columns = first + lane, first + lane < outputs
    column = column.to(tl.int64)

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, inputs, DEPTH):
        at = start + tl.arange(0, DEPTH)
        mask = in_columns[:, None] & (at < inputs)[None, :]
        left = tl.load(x + row[:, None] * inputs + at[None, :], in_rows[:, None] & (at < inputs)[None, :], 0)
        right = _weights(weights, column, at, inputs, mask, left, ENCODING, NATIVE)
        if x_scales is not None:
            left = left.to(tl.float8e4nv, bitcast=True)
        if SCALING == "element":
            right = (right * tl.load(scales + column[:, None] * groups + at[None, :] // group, mask, 0.0)).to(
                left.dtype
            )
        if SCALING == "tile":
            part = tl.dot(left, tl.trans(right), input_precision="ieee")
            if x_scales is not None:
                part *= tl.load(x_scales + row * groups + start // group, in_rows, 0.0)[:, None]
            sums += part * tl.load(scales + column * groups + start // group, in_columns, 0.0)[None, :]
        else:
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    if SCALING == "output":
        sums *= tl.load(scales + column, in_columns, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + column, in_columns, 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [ROWS, WRITTEN, 2]))
        sums = gate * tl.sigmoid(gate) * up

    written = first + tl.arange(0, WRITTEN)
    places, inside = out + row[:, None] * outputs + written[None, :], in_rows[:, None] & (written < outputs)[None, :]
    if accumulate:
        sums += tl.load(places, inside, 0.0)
    tl.store(places, sums.to(out.dtype.element_ty), inside)


def tile_depth(matrix: DeviceMatrix) -> int:
    """The deepest tile that lies within one group of scales."""
    return math.gcd(128, matrix.group) if matrix.groups > 1 else 128


def _scaling(matrix: DeviceMatrix, quantized_inputs: bool) -> str:
    """FP8 tensor cores sum coarsely, so their sums move to float32 after each tile even under a single scale."""
    if matrix.groups == 0:
        return "none"
    if matrix.groups == 1 and not quantized_inputs:
        return "output"
    return "tile" if tile_depth(matrix) >= LEAST_DEPTH else "element"


def _tile(state: State, x: Tensor, matrix: DeviceMatrix) -> tuple[int, int, int, int]:
    """Rows, columns, depth and pipeline stages. With few rows, narrow tiles keep every multiprocessor reading."""
    depth = max(LEAST_DEPTH, tile_depth(matrix))
    if state.target.capability is None:
        return 64, 256, depth, 1  # the interpreter's time goes by the number of tiles
    if len(x) <= FEW_ROWS:
        rows, columns, stages = FEW_ROWS, 32, 6
    else:
        rows, columns, stages, depth = 64, 128, 4, min(depth, 128 // x.element_size())
    decoded = 0 if matrix.values.dtype == x.dtype else columns * depth * x.element_size()
    stage = depth * (rows * x.element_size() + columns * matrix.values.element_size())
    return rows, columns, depth, max(1, min(stages, (shared_room(state) - decoded) // stage))


def product(
    state: State,
    x: Tensor,
    x_scales: Tensor | None,
    matrix: DeviceMatrix,
    bias: Tensor | None,
    out: Tensor,
    *,
    gated: bool = False,
    accumulate: bool = False,
) -> None:
    """With `x_scales`, x holds FP8 codes, in the matrix's own groups."""
    rows, columns, depth, stages = _tile(state, x, matrix)
    programs = triton.cdiv(len(x), rows) * triton.cdiv(out.shape[1], columns // 2 if gated else columns)
    tensors = x, x_scales, matrix.values, matrix.scales, bias, out
    sizes = len(x), out.shape[1], x.shape[1], matrix.groups, matrix.group, int(accumulate)
    kind: dict[str, Any] = {
        "ENCODING": matrix.encoding.value,
        "SCALING": _scaling(matrix, x_scales is not None),
        "GATED": gated,
    }
    shape = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "NATIVE": state.target.has_fp8}
    launch(state, multiply, (programs,), *tensors, *sizes, stages=stages, **kind, **shape)

"""Every op in ordinary PyTorch calls. These run wherever PyTorch does, and end each op's chain."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from firstlight.kernels import ops
from firstlight.kernels.chains import SILU
from firstlight.kernels.floats import FLOAT8_MAX
from firstlight.kernels.torch.attention import attention
from firstlight.kernels.torch.sampling import sample
from firstlight.kernels.torch.state import DeviceMatrix, Launch, State, Step

DEQUANTIZED_AT_ONCE = 1 << 24  # weights; bounds the memory that a quantized product borrows


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def embed(op: ops.Embed, state: State) -> Launch:
    table = state.matrix((op.table,)).values

    def launch(step: Step) -> None:
        rows = step.tokens - op.first_token
        inside = (rows >= 0) & (rows < len(table))
        state.rows(op.out, step).copy_(torch.where(inside[:, None], table[rows * inside], 0))

    return launch


def norm(op: ops.Norm, state: State) -> Launch:
    weight = state.vector(op.weight)
    return lambda step: state.rows(op.out, step).copy_(rms_norm(state.rows(op.x, step), weight, op.eps))


def product(x: Tensor, matrix: DeviceMatrix) -> Tensor:
    if matrix.scales is None:
        return functional.linear(x, matrix.values)
    inputs, parts = x.shape[1], []
    rows = max(1, DEQUANTIZED_AT_ONCE // inputs)
    for values, scales in zip(matrix.values.split(rows), matrix.scales.split(rows), strict=True):
        weights = values.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(matrix.group, 1)[:, :inputs]
        parts.append(functional.linear(x, weights.to(x.dtype)))
    return torch.cat(parts, dim=1)


def silu(state: State, sums: Tensor, out: Tensor) -> None:
    gate, up = sums.float().chunk(2, dim=1)
    out.copy_(functional.silu(gate) * up)


def linear_from(op: ops.Linear, state: State, multiply: Callable[[Tensor, DeviceMatrix], Tensor]) -> Launch:
    """The op, from a bare product: this adds the bias, the gate and the residual."""
    matrix, bias, gate = state.matrix(op.matrices), state.vector(*op.biases), state.kernel(SILU, SILU)

    def launch(step: Step) -> None:
        if not step.rows(op.x):
            return
        sums, out = multiply(state.rows(op.x, step), matrix), state.rows(op.out, step)
        sums = sums if bias is None else sums + bias
        if op.gated:
            gate(state, sums, out)
        elif op.accumulate:
            out.add_(sums)
        else:
            out.copy_(sums)

    return launch


def linear(op: ops.Linear, state: State) -> Launch:
    return linear_from(op, state, product)


def to_fp8_bytes(values: Tensor) -> Tensor:
    return values.clamp(-FLOAT8_MAX, FLOAT8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def rope(op: ops.Rope, state: State) -> Launch:
    query_norm, key_norm = state.vector(op.query_norm), state.vector(op.key_norm)

    def launch(step: Step) -> None:
        heads = state.rows(op.qkv, step).unflatten(1, (-1, op.heads.dim))
        queries, keys, values = heads.split([op.heads.queries, op.heads.keys, op.heads.keys], dim=1)
        cos, sin = state.rows(op.rotary, step)[:, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        state.rows(op.queries, step).copy_(rotate(rms_norm(queries, query_norm, op.eps)).flatten(1))
        pairs = torch.stack([rotate(rms_norm(keys, key_norm, op.eps)), values])
        state.cache[op.layer][:, step.slots] = to_fp8_bytes(pairs) if state.target.fp8_cache else pairs.to(state.dtype)

    return launch


def select(op: ops.Select, state: State) -> Launch:
    return lambda step: state.rows(op.out, step).copy_(state.rows(op.x, step)[step.selected])


KERNELS = {kernel.__name__: kernel for kernel in (embed, norm, linear, silu, rope, attention, select, sample)}

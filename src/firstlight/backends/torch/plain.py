"""Every op in ordinary PyTorch calls. These run wherever PyTorch does, and end each op's chain."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from firstlight.backends.chains import SILU
from firstlight.backends.torch.attention import attention
from firstlight.backends.torch.sampling import sample
from firstlight.backends.torch.state import DeviceMatrix, Eager, Launch, State, Step
from firstlight.ir import ops
from firstlight.ir.floats import FLOAT8_MAX
from firstlight.ir.weights import Encoding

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
    weight, bias = state.vector(op.weight), state.vector(op.bias)

    def launch(step: Step) -> None:
        x = state.rows(op.x, step)
        normed = (
            rms_norm(x, weight, op.eps) if bias is None else functional.layer_norm(x, bias.shape, weight, bias, op.eps)
        )
        state.rows(op.out, step).copy_(normed)

    return launch


def _dequantized(matrix: DeviceMatrix, inputs: int) -> Tensor:
    values = matrix.values.view(torch.float8_e4m3fn) if matrix.encoding is Encoding.FP8 else matrix.values
    if matrix.encoding is Encoding.INT4:
        values = torch.stack([values & 15, values >> 4], dim=-1).flatten(1)[:, :inputs].float() - 8
    weights = values.float()
    for grid, apply in ((matrix.zeros, weights.sub_), (matrix.scales, weights.mul_)):
        if grid is not None:
            apply(grid.repeat_interleave(matrix.group, 1)[:, :inputs])
    return weights


def product(x: Tensor, matrix: DeviceMatrix) -> Tensor:
    if matrix.scales is None:
        return functional.linear(x, matrix.values)
    rows = max(1, DEQUANTIZED_AT_ONCE // x.shape[1])
    parts = (_dequantized(matrix.rows(first, rows), x.shape[1]) for first in range(0, len(matrix.values), rows))
    return torch.cat([functional.linear(x, weights.to(x.dtype)) for weights in parts], dim=1)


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
        elif op.activation:
            out.copy_(
                functional.gelu(sums.float(), approximate="none" if op.activation is ops.Activation.GELU else "tanh")
            )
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


def route(op: ops.Experts, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's weights, and its experts."""
    weights, choices = logits.softmax(1).topk(op.chosen, dim=1)
    return (weights / weights.sum(1, keepdim=True) if op.normalize else weights), choices


def expert_matrices(op: ops.Experts, state: State) -> tuple[DeviceMatrix, DeviceMatrix]:
    """Every expert's gate and up as one matrix, and every down as another."""
    return state.matrix(tuple(part for pair in zip(op.gates, op.ups, strict=True) for part in pair)), state.matrix(
        op.downs
    )


def experts(op: ops.Experts, state: State) -> Launch:
    """This waits for the device once a layer, to learn which experts are in use."""
    (ups, downs), width, inner = expert_matrices(op, state), op.x.width, op.gates[0].outputs

    def launch(step: Step) -> None:
        x, out = state.rows(op.x, step), state.rows(op.out, step)
        weights, choices = route(op, state.rows(op.logits, step))
        counts = choices.flatten().bincount(minlength=len(op.downs)).tolist()
        if not op.accumulate:
            out.zero_()
        for expert, pairs in enumerate(choices.flatten().argsort().split(counts)):
            if len(pairs):
                rows, gated = pairs // op.chosen, state.empty((len(pairs), inner), x.dtype)
                silu(state, product(x[rows], ups.rows(expert * 2 * inner, 2 * inner)), gated)
                out.index_add_(
                    0, rows, product(gated, downs.rows(expert * width, width)) * weights.flatten()[pairs, None]
                )

    return Eager(launch)


def reorder(op: ops.Reorder, state: State) -> Launch:
    order = cast(Tensor, state.vector(op.order)).long()
    return lambda step: torch.index_select(state.rows(op.x, step), 1, order, out=state.rows(op.out, step))


def select(op: ops.Select, state: State) -> Launch:
    def launch(step: Step) -> None:
        for offset, part in enumerate(state.rows(op.out, step).split(op.x.width, 1)):
            part.copy_(state.rows(op.x, step)[offset:][step.selected])

    return launch


KERNELS = {
    kernel.__name__: kernel for kernel in (embed, norm, linear, silu, experts, reorder, rope, attention, select, sample)
}

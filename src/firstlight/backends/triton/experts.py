"""A mixture of experts as two grouped products. Routing stays on the device, so a graph can replay it."""

import torch
import triton
import triton.language as tl

from firstlight.backends.torch.runtime import Kernel, Launch, Runtime, Step
from firstlight.backends.triton.launching import await_inputs, launch
from firstlight.backends.triton.product import Routing, load_weights, product
from firstlight.ir import ops

PAIRS_AT_ONCE = 1024
COLUMNS = 256


@triton.jit
def route_rows(
    logits, scales, out, stride, experts,
    CHOSEN: tl.constexpr, EXPERTS: tl.constexpr, NORMALIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    scores = tl.load(logits + row * stride + each, each < experts, -float("inf"))
    weights = tl.exp(scores - tl.max(scores))
    # A NaN counts as low, so that such a row still names different experts that exist.
    left, ranks = tl.where(weights >= 0, weights, -1.0), tl.full([EXPERTS], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        is_best = each == tl.argmax(left, 0)
        left, ranks = tl.where(is_best, -2.0, left), tl.where(is_best, rank, ranks)
    weights /= tl.sum(tl.where(ranks < CHOSEN, weights, 0.0) if NORMALIZE else weights)
    if scales is not None:
        weights *= tl.load(scales + each, each < experts, 0.0)
    tl.store(out + row * 2 * CHOSEN + ranks, weights, ranks < CHOSEN)
    tl.store(out + (row * 2 + 1) * CHOSEN + ranks, each.to(tl.float32), ranks < CHOSEN)


def route(op: ops.Route, runtime: Runtime) -> Launch:
    scales, experts = runtime.vector(op.scales), op.logits.width
    constants = {"CHOSEN": op.chosen, "EXPERTS": triton.next_power_of_2(experts), "NORMALIZE": op.normalize}

    def run(step: Step) -> None:
        logits, out = runtime.rows(op.logits, step), runtime.rows(op.out, step)
        launch(runtime, route_rows, (len(out),), logits, scales, out, logits.stride(0), experts, warps=1, **constants)

    return run


@triton.jit
def _choices(routes, pair, count, CHOSEN: tl.constexpr):
    return tl.load(routes + (pair // CHOSEN * 2 + 1) * CHOSEN + pair % CHOSEN, pair < count, 1e9).to(tl.int32)


@triton.jit(do_not_specialize=["count"])
def sort_pairs(routes, pairs, ends, count, CHOSEN: tl.constexpr, PAIRS: tl.constexpr, OVERLAP: tl.constexpr):
    """Each expert's program lists its pairs of a row and a choice, after those of the experts before it."""
    await_inputs(OVERLAP)
    expert, at, earlier = tl.program_id(0), tl.arange(0, PAIRS), tl.zeros([PAIRS], tl.int32)
    for first in range(0, count, PAIRS):
        earlier += (_choices(routes, first + at, count, CHOSEN) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, count, PAIRS):
        own = (_choices(routes, first + at, count, CHOSEN) == expert).to(tl.int32)
        tl.store(pairs + end + tl.cumsum(own, 0) - 1, first + at, own > 0)
        end += tl.sum(own)
    tl.store(ends + expert, end)


@triton.jit
def mix_results(
    results, routes, residual, out, stride, width, CHOSEN: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr
):
    await_inputs(OVERLAP)
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(CHOSEN):
        weight = tl.load(routes + row * 2 * CHOSEN + choice)
        total += weight * tl.load(results + (row * CHOSEN + choice) * width + at, at < width, 0.0)
    if residual is not None:
        total += tl.load(residual + row * stride + at, at < width, 0.0)
    tl.store(out + row * width + at, total, at < width)


def experts(op: ops.Experts, runtime: Runtime) -> Launch:
    ups, downs = load_weights(runtime, *op.ups), load_weights(runtime, *op.downs)
    width, inner_width = op.x.width, op.ups.first.outputs

    def run(step: Step) -> None:
        x, routes, out = (runtime.rows(value, step) for value in (op.x, op.routes, op.out))
        count, residual = len(x) * op.chosen, runtime.rows(op.residual, step) if op.residual else None
        pairs, ends = (runtime.empty((size,), torch.int32) for size in (count, op.ups.count))
        launch(runtime, sort_pairs, ends.shape, routes, pairs, ends, count, CHOSEN=op.chosen, PAIRS=PAIRS_AT_ONCE)
        inner, results = runtime.empty((count, inner_width), x.dtype), runtime.empty((count, width), torch.float32)
        product(runtime, x, None, *ups, inner, op.activation, gated=True, routing=Routing(pairs, ends, op.chosen))
        product(runtime, inner, None, *downs, results, routing=Routing(pairs, ends, 1))
        arguments = results, routes, residual, out, 0 if residual is None else residual.stride(0), width
        launch(runtime, mix_results, (len(x), -(-width // COLUMNS)), *arguments, CHOSEN=op.chosen, COLUMNS=COLUMNS)

    return run


KERNELS: dict[str, Kernel] = {"route": route, "experts": experts}

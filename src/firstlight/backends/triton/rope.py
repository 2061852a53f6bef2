"""Head norms, rotation and the write to the cache, in one pass."""

import triton
import triton.language as tl

from firstlight.backends.torch.runtime import Kernel, Launch, Runtime, Step
from firstlight.backends.triton.fp8 import encode
from firstlight.backends.triton.launching import await_inputs, launch
from firstlight.ir import ops

HEADS = 8


@triton.jit
def _store(places, values, mask):
    if places.dtype.element_ty == tl.uint8:
        tl.store(places, encode(values), mask)
    else:
        tl.store(places, values.to(places.dtype.element_ty), mask)


@triton.jit
def rope_heads(
    new_queries, new_keys, new_values, angles, norms, queries, keys, values, places,
    query_stride, key_stride, value_stride, query_heads, key_heads, eps,
    DIM: tl.constexpr, TURNED: tl.constexpr, PADDED: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    key_head, value_head = head - query_heads, head - query_heads - key_heads
    inside, is_lower = (value_head < key_heads) & (at < DIM), at < TURNED // 2
    source = tl.where(
        key_head < 0, new_queries + row * query_stride + head * DIM, new_keys + row * key_stride + key_head * DIM
    )
    source = tl.where(value_head < 0, source, new_values + row * value_stride + value_head * DIM)
    partner_at, turns = tl.where(is_lower, at + TURNED // 2, at - TURNED // 2), at < TURNED
    own, partner = tl.load(source + at, inside, 0.0), tl.load(source + partner_at, inside & turns, 0.0)
    cached = tl.load(places + row).to(tl.int64) * key_heads * DIM + at
    _store(values + cached + value_head * DIM, own, inside & (value_head >= 0))

    if norms is not None:
        scale, weights = tl.rsqrt(tl.sum(own * own, 1)[:, None] / DIM + eps), norms + tl.where(key_head < 0, 0, DIM)
        own *= scale * tl.load(weights + at, inside, 0.0)
        partner *= scale * tl.load(weights + partner_at, inside & turns, 0.0)
    angles += row * TURNED + at % (TURNED // 2)
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + TURNED // 2, turns, 0.0)
    own = own * cos + partner * tl.where(is_lower, -sin, sin)
    _store(queries + (row * query_heads + head) * DIM + at, own, inside & (key_head < 0))
    _store(keys + cached + key_head * DIM, own, inside & (key_head >= 0) & (value_head < 0))


def rope(op: ops.Rope, runtime: Runtime) -> Launch:
    norms, cache, heads = runtime.vector(op.query_norm, op.key_norm), op.cache, op.queries.width // op.cache.dim
    sizes = {"DIM": cache.dim, "TURNED": op.angles.width, "PADDED": triton.next_power_of_2(cache.dim), "HEADS": HEADS}

    def run(step: Step) -> None:
        *sources, angles, out = (
            runtime.rows(item, step) for item in (op.queries, op.keys, op.values, op.angles, op.out)
        )
        tensors = *sources, angles, norms, out, *runtime.caches[cache], step.places[cache.window]
        grid, strides = (len(out), triton.cdiv(heads + 2 * cache.heads, HEADS)), [item.stride(0) for item in sources]
        launch(runtime, rope_heads, grid, *tensors, *strides, heads, cache.heads, op.eps, **sizes)

    return run


KERNELS: dict[str, Kernel] = {"rope": rope}

"""Head norms, rotation and the write to the cache, in one pass."""

import triton
import triton.language as tl

from firstlight.backends.torch.runtime import Kernel, Launch, Runtime, Step
from firstlight.backends.triton.fp8 import encode
from firstlight.backends.triton.launching import launch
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
    DIM: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    key_head, value_head, in_half = head - query_heads, head - query_heads - key_heads, at < DIM // 2
    inside = (value_head < key_heads) & in_half
    source = tl.where(
        key_head < 0, new_queries + row * query_stride + head * DIM, new_keys + row * key_stride + key_head * DIM
    )
    source = tl.where(value_head < 0, source, new_values + row * value_stride + value_head * DIM) + at
    first, second = tl.load(source, inside, 0.0), tl.load(source + DIM // 2, inside, 0.0)
    cached = tl.load(places + row).to(tl.int64) * key_heads * DIM + at
    _store(values + cached + value_head * DIM, first, inside & (value_head >= 0))
    _store(values + cached + value_head * DIM + DIM // 2, second, inside & (value_head >= 0))

    if norms is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + eps)
        weight = norms + tl.where(key_head < 0, 0, DIM) + at
        first *= scale * tl.load(weight, inside, 0.0)
        second *= scale * tl.load(weight + DIM // 2, inside, 0.0)
    cos, sin = tl.load(angles + row * DIM + at, in_half, 0.0), tl.load(angles + row * DIM + DIM // 2 + at, in_half, 0.0)
    first, second = first * cos - second * sin, second * cos + first * sin
    is_query, is_key = inside & (key_head < 0), inside & (key_head >= 0) & (value_head < 0)
    _store(queries + (row * query_heads + head) * DIM + at, first, is_query)
    _store(queries + (row * query_heads + head) * DIM + at + DIM // 2, second, is_query)
    _store(keys + cached + key_head * DIM, first, is_key)
    _store(keys + cached + key_head * DIM + DIM // 2, second, is_key)


def rope(op: ops.Rope, runtime: Runtime) -> Launch:
    norms, cache, heads = runtime.vector(op.query_norm, op.key_norm), op.cache, op.queries.width // op.cache.dim
    sizes = {"DIM": cache.dim, "HALF": triton.next_power_of_2(cache.dim // 2), "HEADS": HEADS}

    def run(step: Step) -> None:
        *sources, angles, out = (
            runtime.rows(item, step) for item in (op.queries, op.keys, op.values, op.angles, op.out)
        )
        tensors = *sources, angles, norms, out, *runtime.caches[cache], step.places[cache.window]
        grid, strides = (len(out), triton.cdiv(heads + 2 * cache.heads, HEADS)), [item.stride(0) for item in sources]
        launch(runtime, rope_heads, grid, *tensors, *strides, heads, cache.heads, op.eps, **sizes)

    return run


KERNELS: dict[str, Kernel] = {"rope": rope}

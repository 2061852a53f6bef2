"""Paged attention through FlashInfer, where it is installed."""

from typing import Any

import flashinfer
import numpy as np
import torch

from firstlight.backends.torch.state import Eager, Kernel, Launch, State, Step
from firstlight.ir import ops

WORKSPACE_BYTES = 256 << 20


def _planned(op: ops.Attention, state: State, step: Step) -> Any:
    """Layers of one shape share a wrapper, and a step's plan."""
    key, batch = (flashinfer, op.heads, op.window), step.batch
    if key not in state.kept:
        workspace = state.empty((WORKSPACE_BYTES,), torch.uint8).zero_()
        state.kept[key] = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
    if key not in step.shared:
        in_last_block = (batch.computed + np.diff(batch.starts) - 1) % ops.BLOCK_TOKENS + 1
        state.kept[key].plan(
            *map(state.staged, (batch.starts, batch.table_starts)),
            step.tables[: len(batch.tables)],
            state.staged(in_last_block.astype(np.int32)),
            op.heads.queries,
            op.heads.keys,
            op.heads.dim,
            ops.BLOCK_TOKENS,
            causal=True,
            window_left=op.window - 1,
            q_data_type=state.dtype,
            kv_data_type=torch.float8_e4m3fn if state.target.fp8_cache else state.dtype,
        )
        step.shared[key] = state.kept[key]
    return step.shared[key]


def attention(op: ops.Attention, state: State) -> Launch:
    def launch(step: Step) -> None:
        cache = state.cache[op.layer].unflatten(1, (-1, ops.BLOCK_TOKENS))
        cache = cache.view(torch.float8_e4m3fn) if state.target.fp8_cache else cache
        queries = state.rows(op.queries, step).unflatten(1, (-1, op.heads.dim))
        state.rows(op.out, step).copy_(_planned(op, state, step).run(queries, tuple(cache)).flatten(1))

    return Eager(launch)


KERNELS: dict[str, Kernel] = {"attention": attention}

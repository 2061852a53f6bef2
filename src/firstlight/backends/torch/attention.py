"""Paged attention through PyTorch's own: gather each sequence's cache, and batch sequences of one run length."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from firstlight.backends.torch.state import Eager, Launch, State, Step
from firstlight.ir import ops
from firstlight.ir.batch import Batch

GATHERED_TOKENS = 1 << 15  # bounds the padded copy of the cache
SCORES_AT_ONCE = 1 << 26


def _groups(batch: Batch) -> Iterator[tuple[list[int], int, int]]:
    """Sequences to run together, with their run length and their longest context."""
    counts = np.diff(batch.starts)
    lengths = batch.computed + counts
    for count in np.unique(counts).tolist():
        waiting = sorted(np.flatnonzero(counts == count).tolist(), key=lambda sequence: -lengths[sequence])
        while waiting:
            longest = int(lengths[waiting[0]])
            size = max(1, GATHERED_TOKENS // longest)
            yield waiting[:size], count, longest
            waiting = waiting[size:]


def attention(op: ops.Attention, state: State) -> Launch:
    heads, group = op.heads, op.heads.queries // op.heads.keys

    def launch(step: Step) -> None:
        queries, out = state.rows(op.queries, step), state.rows(op.out, step)
        for members, count, longest in _groups(step.batch):
            sequences = state.upload(np.array(members))
            computed, key_positions = step.computed[sequences, None], torch.arange(longest, device=state.device)
            # Padding repeats a written slot: an unwritten one could hold a NaN, which a mask does not hide.
            written = torch.minimum(key_positions, computed + count - 1)
            blocks = step.tables[step.table_starts[sequences, None] + written // ops.BLOCK_TOKENS]
            slots = blocks * ops.BLOCK_TOKENS + written % ops.BLOCK_TOKENS
            cached = state.cache[op.layer][:, slots]
            cached = cached.view(torch.float8_e4m3fn) if state.target.fp8_cache else cached
            keys, values = cached.to(state.dtype).transpose(2, 3)
            at_once = max(1, SCORES_AT_ONCE // (len(members) * heads.queries * longest))
            for offsets in torch.arange(count, device=state.device).split(at_once):
                rows = step.starts[sequences, None] + offsets
                last = computed + (offsets if op.causal else torch.full_like(offsets, count - 1))
                distance = last.repeat_interleave(group, 1)[:, None, :, None] - key_positions
                visible = (distance >= 0) & (distance < (op.window or longest))
                # The heads that share a key head become extra query rows, so the keys need no repeating.
                stacked = queries[rows].unflatten(2, (heads.keys, group, heads.dim)).transpose(1, 2).flatten(2, 3)
                mixed = functional.scaled_dot_product_attention(stacked, keys, values, visible)
                out[rows] = mixed.unflatten(2, (-1, group)).transpose(1, 2).flatten(2)

    return Eager(launch)

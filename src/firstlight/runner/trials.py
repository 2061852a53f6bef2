"""Made-up batches that load a model as real ones would, to measure its memory and to compile its kernels."""

from array import array
from collections.abc import Iterator

from firstlight.backends.backend import Capacity, graph_sizes
from firstlight.ir.batch import Batch
from firstlight.ir.ops import BLOCK_TOKENS
from firstlight.runner.batching import BatchBuilder, Draw

COSTLIEST_DRAW = Draw(temperature=1, top_p=0.9, logprobs=1)


def trial_blocks(capacity: Capacity) -> int:
    return -(-min(capacity.tokens, capacity.context) // BLOCK_TOKENS)


def trial_batch(counts: list[int], cached: int = 0, draws: int | None = None) -> Batch:
    """The sequences all write to the first blocks. The first `draws` of them, or all, draw a token."""
    builder = BatchBuilder()
    for index, count in enumerate(counts):
        blocks = array("i", range(-(-(cached + count) // BLOCK_TOKENS)))
        builder.add([0] * count, cached, blocks, [COSTLIEST_DRAW] * (draws is None or index < draws))
    return builder.build()


def largest_batch(capacity: Capacity) -> Batch:
    """Every token and every row of logits in use, with sequences as long as they can be."""
    spare, counts = capacity.tokens - capacity.selected, list[int]()
    while len(counts) < capacity.selected or spare:
        more = len(counts) >= capacity.selected
        counts.append(min(capacity.context, spare + (not more)))
        spare -= counts[-1] - (not more)
    return trial_batch(counts, draws=capacity.selected)


def warming_batches(capacity: Capacity) -> Iterator[Batch]:
    """A short prefill, and a decode of each size that has a graph, the largest first so that the rest fit its pool."""
    yield trial_batch([min(3, capacity.tokens, capacity.context)])
    for rows in reversed(graph_sizes(capacity.graph_rows) or [1]):
        yield trial_batch([1] * rows)

"""What a layer keeps between steps. The memory plan and the scheduler read these, and know no family."""

from dataclasses import dataclass

BLOCK_TOKENS = 16
FULL = 0  # the window of a cache that keeps every token
MAX_HEAD_DIM = 512


@dataclass(frozen=True, eq=False)
class KvCache:
    """Paged keys and values. Layers that hold the same object share one cache.

    Caches with one window share a pool of blocks. A token sees the last `window` tokens, its own included.
    """

    heads: int
    dim: int
    window: int = FULL


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """Float32 numbers of a fixed size for each sequence, which start as zeros. They live in the sequence's slot."""

    shape: tuple[int, ...]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)

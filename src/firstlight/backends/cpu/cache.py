"""The layout of the native KV cache. A block holds every layer, so memory is touched a block at a time."""

import numpy as np

from firstlight.backends.cpu import abi
from firstlight.backends.cpu.memory import Arena, round_up
from firstlight.ir.ops import BLOCK_TOKENS, Heads, Program


def _head_bytes(heads: Heads) -> int:
    return 2 * BLOCK_TOKENS * round_up(heads.dim, abi.STRIP) * 2


def block_bytes(program: Program) -> int:
    """An odd number of heads: with an even stride, one head's blocks crowd into the same sets of the L2 cache."""
    layers = list(program.cache_layers.values())
    if not layers:
        return 0
    spare = sum(heads.keys for heads in layers) % 2 == 0
    return sum(heads.keys * _head_bytes(heads) for heads in layers) + spare * _head_bytes(layers[0])


def allocate_cache(program: Program, blocks: int, arena: Arena) -> dict[int, abi.Cache]:
    stride = block_bytes(program)
    address = arena.zeros((blocks, stride), np.uint8).ctypes.data
    layers = {}
    for layer, heads in program.cache_layers.items():
        layers[layer] = abi.Cache(address, stride, heads.queries, heads.keys, heads.dim)
        address += heads.keys * _head_bytes(heads)
    return layers

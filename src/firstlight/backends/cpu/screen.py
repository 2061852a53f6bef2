"""Memory for the int8 copy of the output layer, with which csrc/ops/screen.h rules out most logits unread."""

import numpy as np

from firstlight.backends.cpu import abi
from firstlight.backends.cpu.memory import Arena, round_up
from firstlight.ir import ops
from firstlight.ir.weights import GROUP_UNIT, Encoding

SCREENED_ROWS = 4


def screened_layer(program: ops.Program) -> ops.Linear | None:
    """The product of float weights that nothing but the sampler reads."""
    match program.ops[-2:]:
        case [ops.Linear(matrices=(matrix,), biases=(), accumulate=False) as layer, ops.Sample(logits)]:
            private = layer.out is logits and logits not in program.outputs.values()
            return layer if private and matrix.encoding is Encoding.FLOAT else None
    return None


def screen_bytes(layer: ops.Linear | None) -> int:
    return round_up(layer.out.width, abi.PANEL) * round_up(layer.x.width, GROUP_UNIT) if layer else 0


def allocate_screen(layer: ops.Linear, arena: Arena) -> abi.Screen:
    codes = arena.zeros((screen_bytes(layer),), np.int8)
    facts = arena.zeros((3 * round_up(layer.out.width, abi.PANEL),), np.float32)
    return abi.Screen(codes.ctypes.data, facts.ctypes.data, arena.zeros((1,), np.int64).ctypes.data)

"""Memory for the int8 copy of the output layer, with which csrc/ops/screen.h rules out most logits unread."""

from typing import Any

import numpy as np

from firstlight.backends.cpu import layouts
from firstlight.backends.cpu.memory import Arena, round_up
from firstlight.ir.weights import GROUP_UNIT, Projection


def screen_bytes(head: Projection) -> int:
    return round_up(head.outputs, layouts.PANEL) * round_up(head.matrices[0].inputs, GROUP_UNIT) * head.screened


def allocate_screen(head: Projection, arena: Arena) -> Any:
    if not head.screened:
        return layouts.FlScreen()
    codes = arena.zeros((screen_bytes(head),), np.int8)
    facts = arena.zeros((3 * round_up(head.outputs, layouts.PANEL),), np.float32)
    return layouts.FlScreen(codes.ctypes.data, facts.ctypes.data, arena.zeros((1,), np.int64).ctypes.data)

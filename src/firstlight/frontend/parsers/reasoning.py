"""Whether a reply starts with reasoning, as Qwen3 writes it."""

from enum import Enum, auto

OPEN, CLOSE = "<think>", "</think>"


class Reasoning(Enum):
    OFF = auto()
    MAY_OPEN = auto()
    OPEN = auto()


def reasoning_after(prompt: str, continued: str = "") -> Reasoning:
    """Read from the prompt's end, since a template may open the reasoning, or close it to switch it off.

    `continued` is the start of the reply, where the request supplies one.
    """
    if continued.strip():
        return Reasoning.OPEN if continued.rfind(OPEN) > continued.rfind(CLOSE) else Reasoning.OFF
    ending = prompt[-64:].rstrip()
    return Reasoning.OPEN if ending.endswith(OPEN) else Reasoning.OFF if ending.endswith(CLOSE) else Reasoning.MAY_OPEN

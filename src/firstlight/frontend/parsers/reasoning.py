"""How reasoning is marked, and whether a reply starts inside it."""

from dataclasses import dataclass
from enum import Enum, auto


class Reasoning(Enum):
    OFF = auto()
    MAY_OPEN = auto()
    OPEN = auto()


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    label: str = ""  # a word that follows the opener, on a line of its own
    reopens: bool = False  # it may come anywhere in a reply, and not only at the start

    def state_after(self, prompt: str, continued: str = "") -> Reasoning:
        """Read from the prompt's end, since a template may open the reasoning, or close it to switch it off.

        `continued` is the start of the reply, where the request supplies one.
        """
        if continued.strip():
            return Reasoning.OPEN if continued.rfind(self.opener) > continued.rfind(self.closer) else Reasoning.OFF
        ending = prompt[-64:].rstrip()
        if ending.endswith((self.opener, self.opener + self.label)):
            return Reasoning.OPEN
        return Reasoning.OFF if ending.endswith(self.closer) else Reasoning.MAY_OPEN


THINK = ReasoningFormat("<think>", "</think>")

"""The form of a catalogue entry."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum

from firstlight.doctor.catalogue.values import Values
from firstlight.doctor.finding import Text
from firstlight.errors import Cause

TIP = 6  # lines of a stack that count as the failing call
# Warnings of these failures matter: vLLM goes on, and breaks later with an error that hides them.
_VITAL = re.compile(r"vllm\._C\b|CUDA initialization|CUDA platform|initialize NVML|NCCL WARN")


class Weight(IntEnum):
    GUESS = 1
    SYMPTOM = 2  # usually this cause, unless the log proves another
    PROOF = 3


@dataclass(frozen=True, eq=False)
class Sign:
    """Phrases that point to a cause. Case is ignored, and ` * ` is any text. The conditions are regular expressions."""

    phrases: tuple[str, ...]
    weight: Weight
    line: str = ""  # must be in the line
    unless: str = ""  # must be in neither the line nor its traceback
    stack: str = ""  # must be in the line or its traceback
    tip: str = ""  # must be in the line or the innermost frames
    warning: bool = False  # printed as a warning, though few starts survive it
    secondary: bool = False  # also printed in the wake of any other failure

    @property
    def conditions(self) -> int:
        return sum(map(bool, (self.line, self.stack, self.tip)))

    def fits(self, line: str, stack: list[str]) -> bool:
        whole = "\n".join([line, *stack])
        wanted = ((self.line, line), (self.stack, whole), (self.tip, "\n".join([line, *stack[:TIP]])))
        return all(re.search(pattern, text) for pattern, text in wanted) and not (
            self.unless and re.search(self.unless, whole)
        )

    def foretells(self, line: str) -> bool:
        return self.warning or bool(_VITAL.search(line))


def proof(*phrases: str, line: str = "", unless: str = "", stack: str = "", tip: str = "") -> Sign:
    return Sign(phrases, Weight.PROOF, line, unless, stack, tip)


def symptom(*phrases: str, line: str = "", unless: str = "", stack: str = "", tip: str = "") -> Sign:
    return Sign(phrases, Weight.SYMPTOM, line, unless, stack, tip)


def omen(*phrases: str) -> Sign:
    return Sign(phrases, Weight.PROOF, warning=True)


@dataclass(frozen=True)
class Fix:
    """`{name}` is a value from the log. A fix is left out when a value is missing, or `when` is false."""

    text: Text
    when: Callable[[Values], object]
    change: Mapping[str, str | None]  # flags and variables that correct the log's command


def fix(
    en: str, zh: str, when: Callable[[Values], object] = bool, change: Mapping[str, str | None] | None = None
) -> Fix:
    return Fix(Text(en, zh), when, change or {})


@dataclass(frozen=True)
class Entry:
    cause: Cause
    summary: Text
    signs: tuple[Sign, ...]
    fixes: tuple[Fix, ...]
    source: str  # of the fixes
    details: tuple[Fix, ...] = ()  # further sentences of the summary
    captures: tuple[str, ...] = ()  # regular expressions whose named groups become values
    explains: tuple[Cause, ...] = ()  # causes whose signs this one produces as well

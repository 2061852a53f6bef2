"""What the doctor reports."""

from dataclasses import dataclass
from typing import Literal

from firstlight.errors import Cause

Language = Literal["en", "zh"]


@dataclass(frozen=True)
class Text:
    en: str
    zh: str

    def in_language(self, language: Language) -> str:
        return self.zh if language == "zh" else self.en


@dataclass(frozen=True)
class Evidence:
    line: int | None  # in the log, from 1; None for something seen on the machine
    text: str


@dataclass(frozen=True)
class Finding:
    cause: Cause
    summary: Text
    confidence: Literal["high", "medium", "low"]
    evidence: tuple[Evidence, ...]
    fixes: tuple[Text, ...]  # in the order to try them


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]
    facts: dict[str, str]  # versions, GPUs and the like, by a short English key
    notes: tuple[Text, ...] = ()  # worth knowing, but no failure

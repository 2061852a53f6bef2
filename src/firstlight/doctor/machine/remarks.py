"""What a check yields: findings, and notes that are no failure."""

from collections.abc import Iterable, Iterator
from typing import Literal

from firstlight.doctor.finding import Evidence, Finding, Text
from firstlight.errors import Cause

Remarks = Iterator[Finding | Text]
_MOST_EVIDENCE = 6


def finding(
    cause: Cause,
    summary: Text,
    seen: Iterable[str],
    *fixes: Text,
    confidence: Literal["high", "medium", "low"] = "high",
) -> Finding:
    lines = [line for line in dict.fromkeys(seen) if line][:_MOST_EVIDENCE]
    return Finding(cause, summary, confidence, tuple(Evidence(None, line) for line in lines), fixes)

"""Decides which of an attempt's sightings is the root cause."""

import re
from dataclasses import dataclass
from typing import Literal

from firstlight.doctor.catalogue import AREA_OF, ENTRIES
from firstlight.doctor.catalogue.entry import Weight
from firstlight.doctor.logs.facts import Facts
from firstlight.doctor.logs.observing import Attempt, Sighting
from firstlight.errors import Cause

# Exceptions that a failed import or a failed look for the GPU leads to, some way further on.
_DOWNSTREAM = re.compile(r"NameError|_C\b|ops\b|CUDA|NVML|[Dd]evice|[Pp]latform|NotImplementedError|triton|ImportError")


@dataclass(frozen=True)
class Verdict:
    root: Sighting
    support: tuple[Sighting, ...]
    confidence: Literal["high", "medium", "low"]
    facts: Facts
    independent: bool  # enough to count as another failure, when the log has shown one already


def _weight(sighting: Sighting) -> Weight:
    return sighting.sign.weight if sighting.sign else Weight.PROOF


def _survived(sighting: Sighting, attempt: Attempt) -> bool:
    """Whether the server came up, or stayed up, in spite of it."""
    if sighting.serving:
        fatal = attempt.aftermath or sighting.own_fixes is not None or sighting.cause is Cause.PORT_IN_USE
        crash = sighting.line.raised and AREA_OF.get(sighting.cause) in ("Kernels", "Memory", "Install")
        return sighting.handled or not (fatal or crash)
    stands_alone = not attempt.begun and not sighting.line.level and _weight(sighting) is Weight.PROOF
    return bool(attempt.ready) and (sighting.handled or not (stands_alone or sighting.own_fixes is not None))


def _deepest(root: Sighting, sightings: list[Sighting]) -> Sighting:
    """An earlier warning may be the reason for the error that ended the start."""
    for other in sightings:
        if root.cause in ENTRIES[other.cause].explains and _weight(other) >= _weight(root):
            foretold = not other.handled or (other.sign and other.sign.foretells(other.line.body))
            if foretold and (_weight(root) < Weight.PROOF or other.number < root.number):
                return other
    return root


def _verdict(root: Sighting, attempt: Attempt, sightings: list[Sighting]) -> Verdict:
    symptom, root = root, _deepest(root, sightings)
    support = (symptom, *(other for other in sightings if other.cause is root.cause))
    confidence: Literal["high", "medium", "low"] = "medium"
    if root.quoted or _weight(root) is Weight.GUESS:
        confidence = "low"
    elif not symptom.handled and any(_weight(sighting) is Weight.PROOF for sighting in support):
        confidence = "high"
    independent = not symptom.quoted and (attempt.begun or confidence == "high")
    return Verdict(root, support, confidence, attempt.facts, independent)


def _separate_failures(first: Sighting, errors: list[Sighting]) -> list[Sighting]:
    """Pasted errors with no start between them: each has to be proved, unchained, and of another area."""
    roots = {AREA_OF.get(first.cause): first}
    for error in errors:
        alone = error.line.raised and not error.chained and error.line.process == first.line.process
        if alone and _weight(error) is Weight.PROOF and error.cause not in ENTRIES[first.cause].explains:
            roots.setdefault(AREA_OF.get(error.cause), error)
    return list(roots.values())


def judge(attempt: Attempt) -> list[Verdict]:
    sightings = [sighting for sighting in attempt.sightings if not _survived(sighting, attempt)]
    printed = [sighting for sighting in sightings if not sighting.quoted]
    # A server logs the exceptions of bad requests too, and lives.
    aftermath = [sighting for sighting in attempt.aftermath if sighting.serving or not attempt.ready]
    unexplained = [s for s in attempt.unexplained if not attempt.ready or (s.serving and aftermath)]
    if errors := [sighting for sighting in printed if not sighting.handled]:
        best = max(errors, key=_weight)  # the earliest of equals
        came_first = unexplained and unexplained[0].number < best.number
        if not (best.sign and best.sign.secondary and came_first and unexplained[0].line.process != best.line.process):
            return [_verdict(root, attempt, printed) for root in _separate_failures(best, errors)]
    omens = [s for s in printed if s.handled and s.sign and s.sign.foretells(s.line.body)]
    if omens and (not unexplained or any(_DOWNSTREAM.search(sighting.line.body) for sighting in unexplained)):
        return [_verdict(max(omens, key=_weight), attempt, printed)]
    if failures := unexplained[:1] + aftermath[:1]:
        independent = bool(attempt.begun and attempt.broken and unexplained)
        return [Verdict(failures[0], tuple(failures), "low", attempt.facts, independent)]
    if quotes := [sighting for sighting in sightings if sighting.quoted and not sighting.handled]:
        return [_verdict(max(quotes, key=_weight), attempt, quotes)]
    if attempt.broken and not attempt.ready:
        return [Verdict(attempt.broken, (), "low", attempt.facts, False)]
    return []

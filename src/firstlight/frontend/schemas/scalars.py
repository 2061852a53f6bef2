"""A case's strings and numbers, as llguidance takes them."""

import math
from collections.abc import Iterator
from fractions import Fraction

from firstlight.frontend.patterns import automata, terms
from firstlight.frontend.patterns.terms import Term, UnsupportedError
from firstlight.frontend.schemas.cases import Bound, Case, are_disjoint, exact
from firstlight.frontend.schemas.document import Document
from firstlight.frontend.schemas.keywords import NUMBERS, Schema

LARGEST = 10**18  # llguidance spells ranges out, in 64 bits
MOST_LENGTH = 2**31
MOST_LISTED = 1000  # integers, where only a list can say which are allowed


def anchored(term: Term) -> str:
    return f"^{terms.spelled(term)}$"


@terms.cached_if_small
def _patterns(term: Term) -> tuple[str, ...]:
    return tuple(map(anchored, automata.conjuncts(term)))


def string_terms(document: Document, case: Case) -> list[Term]:
    """A pattern says more exactly what is meant than a format does, so it stands alone where the two conflict."""
    if case.texts and case.formats and are_disjoint(*case.texts, *case.formats):
        document.note(case.holder("format"), "format", "no text has both it and the pattern")
        return case.texts
    return case.texts + case.formats


def string(document: Document, case: Case) -> Schema | None:
    """None if a pattern that a negation made cannot be written."""
    patterns: list[str] = []
    for term in string_terms(document, case):
        try:
            patterns += _patterns(term)
        except UnsupportedError as error:
            holder = next((part for part in case.parts if term in part.get("texts", ())), None)
            if holder is None or document.is_derived(holder):
                return None
            document.note(holder, "pattern", str(error))
    least, most = case.counts("Length")
    result: Schema = {"type": "string"} | ({"minLength": least} if least else {})
    result |= {"maxLength": most} if most < MOST_LENGTH else {}
    if len(patterns) > 1:
        return result | {"allOf": [{"pattern": pattern} for pattern in dict.fromkeys(patterns)]}
    return result | ({"pattern": patterns[0]} if patterns else {})


def _step(document: Document, case: Case) -> Fraction | None:
    """The least common multiple of its `multipleOf`s."""
    if not (steps := list(map(exact, case.each("multipleOf")))):
        return None
    step = Fraction(math.lcm(*(own.numerator for own in steps)), math.gcd(*(own.denominator for own in steps)))
    step = step if "fraction" in case.types else Fraction(step.numerator)
    if any((digits := step * 10**places).denominator == 1 and digits < 10**8 for places in range(9)):
        return step
    document.note(case.holder("multipleOf"), "multipleOf", "it has more than 8 digits")
    return None


def _spans(document: Document, case: Case) -> Iterator[tuple[Bound, Bound]]:
    """Its range, cut at each number that is excluded."""
    low, high = case.bounds
    if low[0] >= LARGEST or high[0] <= -LARGEST:
        document.note(case.holder("minimum", "maximum"), "a bound", "it lies beyond 10^18")
        low, high = (-math.inf, True), (math.inf, True)
    low = (-LARGEST, False) if -math.inf < low[0] < -LARGEST else low
    high = (LARGEST, False) if LARGEST < high[0] < math.inf else high
    for hole in sorted(value for kind, value in case.excluded if kind in NUMBERS and abs(value) < LARGEST):
        if low[0] <= hole <= high[0]:
            yield low, (hole, True)
            low = hole, True
    yield low, high


def _has_value(low: Bound, high: Bound, step: Fraction | None) -> bool:
    if step is None or math.isinf(low[0]) or math.isinf(high[0]):
        return low[0] < high[0] or (low[0] == high[0] and not low[1] and not high[1])
    first = (exact(low[0]) // step + 1 if low[1] else math.ceil(exact(low[0]) / step)) * step
    return first < exact(high[0]) or (first == exact(high[0]) and not high[1])


def numbers(document: Document, case: Case) -> list[Schema] | None:
    """None if they have to miss some multiples, which no keyword of llguidance's can say."""
    if "integer" not in case.types or case.each("indivisible"):
        (least, _), (most, _) = case.bounds
        if "integer" not in case.types or not -LARGEST < least <= most < min(LARGEST, least + MOST_LISTED):
            return None
        listed = list(filter(case.allows, range(math.floor(least), math.ceil(most) + 1)))
        return [{"enum": listed}] if listed else None
    found, step, is_whole = [], _step(document, case), "fraction" not in case.types
    for low, high in _spans(document, case):
        if _has_value(low, high, step or (Fraction(1) if is_whole else None)):
            own: Schema = {"type": "integer" if is_whole else "number"} | ({"multipleOf": float(step)} if step else {})
            own |= {} if math.isinf(low[0]) else {"exclusiveMinimum" if low[1] else "minimum": low[0]}
            found.append(own | ({} if math.isinf(high[0]) else {"exclusiveMaximum" if high[1] else "maximum": high[0]}))
    return found

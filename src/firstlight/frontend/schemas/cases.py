"""A case is one way through a schema's unions: plain schemas that all hold, and others that must not."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from firstlight.frontend.patterns import automata, terms
from firstlight.frontend.patterns.terms import Term
from firstlight.frontend.schemas.formats import format_term
from firstlight.frontend.schemas.keywords import NUMBERS, TYPES, Schema, type_of

Subschemas = Sequence[Schema | bool]  # all of which hold
Bound = tuple[float, bool]  # and whether it is exclusive


class Denial(NamedTuple):
    """A schema that the value must not fit: that of a `not`, or another branch of a `oneOf`."""

    schema: Schema | bool
    holder: Schema  # the schema that has the keyword, for a note's path
    keyword: str


def tagged(value: Any) -> tuple[str, Any]:
    """A scalar in a form that does not equal true to 1."""
    return type_of(value), value


def exact(number: float) -> Fraction:
    """As it was written: 0.1 is a tenth."""
    return Fraction(str(number))


def key_schemas(part: Schema, key: str) -> list[Schema | bool]:
    """What one schema asks of the value under a key."""
    found = [part["properties"][key]] if key in part.get("properties", ()) else []
    found += [own for term, own in part.get("patternProperties", {}).items() if automata.matches(term, key)]
    return found or [part.get("additionalProperties", True)]


@dataclass(frozen=True, eq=False)
class Case:
    """A value fits it if it fits all of the parts, and none of the denials.

    A part has the keywords of `keywords.py`. One that a negation made may also have `excluded`, the scalars that the
    value must not be, and `indivisible`, a number of which it must be no multiple.
    """

    parts: tuple[Schema, ...] = ()
    denials: tuple[Denial, ...] = ()

    def __and__(self, other: "Case") -> "Case":
        parts = {id(part): part for part in self.parts + other.parts}
        denials = {id(denial.schema): denial for denial in self.denials + other.denials}
        return Case(tuple(parts.values()), tuple(denials.values()))

    @property
    def key(self) -> frozenset[int]:
        return frozenset(map(id, self.parts))

    def each(self, keyword: str) -> list[Any]:
        """The keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def joined(self, keyword: str) -> list[Any]:
        """The members of a list or an object under the keyword, over all parts."""
        return [member for members in self.each(keyword) for member in members]

    def holder(self, *keywords: str) -> Schema:
        """The first part with one of the keywords."""
        return next((part for part in self.parts if part.keys() & keywords), self.parts[0] if self.parts else {})

    def counts(self, unit: str) -> tuple[int, float]:
        """The least and the most "Length", "Items" or "Properties"."""
        return max(self.each(f"min{unit}"), default=0), min(self.each(f"max{unit}"), default=math.inf)

    @functools.cached_property
    def types(self) -> frozenset[str]:
        return TYPES.intersection(*self.each("type"))

    @functools.cached_property
    def bounds(self) -> tuple[Bound, Bound]:
        lows = [(own, False) for own in self.each("minimum")] + [(own, True) for own in self.each("exclusiveMinimum")]
        highs = [(own, False) for own in self.each("maximum")] + [(own, True) for own in self.each("exclusiveMaximum")]
        high = min(highs, key=lambda bound: (bound[0], not bound[1]), default=(math.inf, True))
        return max(lows, default=(-math.inf, True)), high

    @functools.cached_property
    def excluded(self) -> set[tuple[str, Any]]:
        return set(map(tagged, self.joined("excluded")))

    @functools.cached_property
    def texts(self) -> list[Term]:
        """All that a string has to match, but for its length."""
        words = [terms.word(value) for value in self.joined("excluded") if isinstance(value, str)]
        return self.joined("texts") + ([terms.complement(terms.either(*words))] if words else [])

    @property
    def formats(self) -> list[Term]:
        return list(map(format_term, dict.fromkeys(self.each("format"))))

    @functools.cached_property
    def values(self) -> list[Any] | None:
        """The scalars that it allows, if an enum lists them."""
        if not (listed := self.each("enum")):
            return None
        others = [set(map(tagged, own)) for own in listed[1:]]
        common = dict.fromkeys(own for own in map(tagged, listed[0]) if all(own in other for other in others))
        return [value for _, value in common if self.allows(value)]

    def allows(self, value: Any) -> bool:
        """Whether a scalar passes every keyword but `enum` and `format`."""
        if type_of(value) not in self.types or tagged(value) in self.excluded:
            return False
        if isinstance(value, str):
            least, most = self.counts("Length")
            return least <= len(value) <= most and all(automata.matches(term, value) for term in self.joined("texts"))
        if type_of(value) not in NUMBERS:
            return True
        (low, above), (high, below) = self.bounds
        inside = (value > low if above else value >= low) and (value < high if below else value <= high)
        multiple = all(exact(value) % exact(own) == 0 for own in self.each("multipleOf"))
        return inside and multiple and all(exact(value) % exact(own) for own in self.each("indivisible"))

    @functools.cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(self.joined("required"))

    @functools.cached_property
    def keys(self) -> dict[str, None]:
        """The keys that it lists or requires, in the order in which they are written."""
        return dict.fromkeys(self.joined("properties")) | self.required

    def member(self, key: str) -> Subschemas:
        return [own for part in self.parts for own in key_schemas(part, key)]

    @property
    def prefix_length(self) -> int:
        return max(map(len, self.each("prefixItems")), default=0)

    def item(self, place: int) -> Subschemas:
        prefixes = ((part, part.get("prefixItems", ())) for part in self.parts)
        return [own[place] if place < len(own) else part.get("items", True) for part, own in prefixes]

    def needs(self, kind: str) -> Iterator[Subschemas]:
        """Schemas that each need a value, if the case is to have one of this type. `[False]` is a contradiction.

        It is a quick test, so a type that passes may still have no value.
        """
        unit = {"string": "Length", "array": "Items", "object": "Properties"}.get(kind, "")
        least, most = self.counts(unit)
        (low, above), (high, below) = self.bounds
        if least > most or (kind in NUMBERS and (low > high or (low == high and (above or below)))):
            yield [False]
        elif kind == "object":
            yield [len(self.required) <= most]
            yield from map(self.member, self.required)
        elif kind == "array":
            yield from map(self.item, range(min(least, self.prefix_length + 1)))
        elif kind == "string":  # a format that conflicts with a pattern is dropped, so it rules nothing out
            own = self.texts or self.formats
            yield [len(own) < 2 or not are_disjoint(*own)]
        elif kind in ("null", "boolean"):
            yield [any(map(self.allows, [None] if kind == "null" else [True, False]))]


@terms.cached_if_small
def are_disjoint(*texts: Term) -> bool:
    return automata.is_empty(terms.all_of(*texts))

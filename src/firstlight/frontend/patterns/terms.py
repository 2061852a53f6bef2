"""The tree of a regular expression, and its spelling for llguidance."""

import bisect
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

Ranges = tuple[tuple[int, int], ...]  # of code points: sorted, apart, and with both ends included
Kind = Literal["chars", "sequence", "either", "repeat", "ahead", "behind", "start", "rule", "token"]
LAST = 0x10FFFF
SURROGATES = 0xD800, 0xDFFF
MOST_DEPTH = 100  # llguidance's regex parser stops at 250 levels, and a term may take two
MOST_SIZE = 40_000
CACHED_SIZE = 4000
Result = TypeVar("Result")


class UnsupportedError(Exception):
    """The expression is well formed, but no grammar can be made of it. The text says what it has."""


@dataclass(eq=False)
class Term:
    kind: Kind
    parts: tuple["Term", ...] = ()
    ranges: Ranges = ()
    least: int = 0
    most: int | None = None
    negated: bool = False
    name: str = ""  # of a grammar's rule or token
    size: int = field(init=False)  # as it is spelled out, with each shared part counted again
    depth: int = field(init=False)
    is_plain: bool = field(init=False)  # it has no anchor, look-around, rule or token

    def __post_init__(self) -> None:
        self.size = 1 + len(self.ranges) + sum(part.size for part in self.parts)
        self.depth = 1 + max((part.depth for part in self.parts), default=0)
        regular = self.kind in ("chars", "sequence", "either", "repeat")
        self.is_plain = regular and all(part.is_plain for part in self.parts)

    def holds(self, point: int) -> bool:
        """Whether one of its ranges does."""
        after = bisect.bisect(self.ranges, (point, LAST))
        return after > 0 and point <= self.ranges[after - 1][1]


def cached_if_small(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function of terms or texts. An agent sends the same ones each time, but a large one must not stay."""
    cached = functools.lru_cache(maxsize=64)(function)

    def call(*arguments: Any) -> Result:
        size = sum(own.size if isinstance(own, Term) else len(own) for own in arguments)
        return (cached if size <= CACHED_SIZE else function)(*arguments)

    return call


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            low, high = result[-1][0], max(high, result.pop()[1])
        result.append((low, high))
    return tuple(result)


def inverted(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Surrogates are no characters, so they are never in the result."""
    edges = [-1, *(edge for pair in merged([*ranges, SURROGATES]) for edge in pair), LAST + 1]
    return tuple((low + 1, high - 1) for low, high in zip(edges[::2], edges[1::2], strict=True) if high - low > 1)


def chars(ranges: Iterable[tuple[int, int]]) -> Term:
    return Term("chars", ranges=inverted(inverted(ranges)))


def sequence(*terms: Term) -> Term:
    parts = tuple(part for term in terms for part in (term.parts if term.kind == "sequence" else (term,)))
    return parts[0] if len(parts) == 1 else Term("sequence", parts) if parts else EMPTY


def either(*terms: Term) -> Term:
    parts = tuple(dict.fromkeys(part for term in terms for part in (term.parts if term.kind == "either" else (term,))))
    return parts[0] if len(parts) == 1 else Term("either", parts) if parts else NOTHING


def repeat(term: Term, least: int = 0, most: int | None = None) -> Term:
    return Term("repeat", (term,), least=least, most=most)


def ahead(term: Term, negated: bool = False) -> Term:
    return Term("ahead", (term,), negated=negated)


def behind(term: Term, negated: bool = False) -> Term:
    return Term("behind", (term,), negated=negated)


def word(text: str) -> Term:
    return sequence(*map(one_of, text))


def one_of(characters: str) -> Term:
    return chars((ord(character), ord(character)) for character in characters)


EMPTY, NOTHING, ANY = Term("sequence"), Term("chars"), chars([(0, LAST)])
ANYTHING, START, END = repeat(ANY), Term("start"), ahead(ANY, negated=True)


def all_of(*terms: Term) -> Term:
    """For texts that match each of the terms as a whole."""
    return sequence(*(ahead(sequence(term, END)) for term in terms[1:]), *terms[:1] or [ANYTHING])


def complement(term: Term) -> Term:
    return sequence(ahead(sequence(term, END), negated=True), ANYTHING)


def padded(term: Term, at_start: bool) -> Term:
    """Lets any text come before the term, or after it, except where an anchor forbids that. Such anchors go."""
    if term is (START if at_start else END):
        return EMPTY
    if term.kind == "either" and not term.is_plain:
        return either(*(padded(part, at_start) for part in term.parts))
    if term.kind == "sequence" and term.parts:
        parts = list(term.parts)
        parts[0 if at_start else -1] = padded(parts[0 if at_start else -1], at_start)
        return sequence(*parts)
    return sequence(ANYTHING, term) if at_start else sequence(term, ANYTHING)


def _character(point: int) -> str:
    """No character that Lark, JSON or a regex gives a meaning is left bare."""
    text = chr(point)
    return text if text.isalnum() or text in "_,:;=@%!" else f"\\x{{{point:X}}}"


def _class(ranges: Ranges) -> str:
    others = inverted(ranges)
    if not others:
        return "(?s:.)"
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _character(ranges[0][0])
    negated = not ranges or ranges[-1][1] == LAST
    if any(high + 1 == SURROGATES[0] for _, high in others) and any(low - 1 == SURROGATES[1] for low, _ in others):
        others = merged([*others, SURROGATES])  # Rust would take the two ends of that gap to lie outside the ranges
    spans = (_character(low) + f"-{_character(high)}" * (high > low) for low, high in (others if negated else ranges))
    return f"[{'^' * negated}{''.join(spans)}]"


def quantifier(term: Term) -> str:
    short = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return short.get((term.least, term.most), f"{{{term.least},{'' if term.most is None else term.most}}}")


def _spelled(term: Term) -> str:
    if term.kind == "chars":
        return _class(term.ranges)
    parts = [_spelled(part) for part in term.parts]
    if term.kind == "repeat":
        return (parts[0] if term.parts[0].kind in ("chars", "either") else f"(?:{parts[0]})") + quantifier(term)
    return f"(?:{'|'.join(parts)})" if term.kind == "either" else "".join(parts) or "(?:)"


def spelled(term: Term) -> str:
    """A plain term in the syntax of Rust's regex crate."""
    if term.size > MOST_SIZE or term.depth > MOST_DEPTH:
        raise UnsupportedError("it makes too large a grammar")
    return _spelled(term)

"""Reads a regular expression as JavaScript does, with the additions that Python's and Rust's users write."""

import functools
import re

from tokenizers import Regex, normalizers

from firstlight.frontend.patterns import terms
from firstlight.frontend.patterns.terms import END, START, Ranges, Term, UnsupportedError, inverted, merged
from firstlight.frontend.turns import checkpoint


def _points(text: str) -> Ranges:
    return merged((ord(character), ord(character)) for character in text)


DIGITS = ((0x30, 0x39),)
WORD = merged([*DIGITS, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)])
SPACES = merged([*_points("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000"), (0x2000, 0x200A)])
DISPUTED_SPACES = _points("\x1c\x1d\x1e\x1f\x85\ufeff")  # only some languages count these, so neither class has them
CLASSES = {"d": DIGITS, "D": inverted(DIGITS), "w": WORD, "W": inverted(WORD), "s": SPACES}
CLASSES["S"] = inverted(SPACES + DISPUTED_SPACES)
CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "a": 7, "b": 8, "0": 0}
IN_LINE = terms.chars(inverted(_points("\n\r\u2028\u2029")))
MOST_REPEATS = 2**31
ASSIGNED_PLANES = 0, 1, 2, 3, 14

_QUANTIFIER = re.compile(r"[*+?]|\{(\d{1,18})(,(\d{0,18}))?\}|\{(,)(\d{1,18})\}")
_GROUP = re.compile(r"\?(?:(?P<look><?[=!])|P?<\w+>|(?P<on>[imsxu]*)(?:-(?P<off>[imsxu]+))?(?P<end>[:)]))")
_CODE = re.compile(r"[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})")
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_PROPERTY = re.compile(r"([pP])(?:\{(?:\w+=)?([\w -]{1,60})\}|([A-Z]))")
_POSIX = re.compile(r"\[:([a-z]{1,10}):\]")
_IGNORED = re.compile(r"(\s|#.*)*")


@functools.lru_cache(maxsize=256)
def _property(name: str) -> Ranges:
    """The tokenizers library has Unicode's tables of scripts and emoji, which Python lacks."""
    try:
        keep = normalizers.Replace(Regex(rf"\P{{{name}}}+"), "")
    except Exception as error:  # the library raises the bare Exception
        raise UnsupportedError("it names a Unicode property that is not known") from error
    found: list[tuple[int, int]] = []
    for first in (plane * 0x10000 + start for plane in ASSIGNED_PLANES for start in range(0, 0x10000, 0x800)):
        checkpoint()
        if first != terms.SURROGATES[0]:
            found += _points(keep.normalize_str("".join(map(chr, range(first, first + 0x800)))))
    return merged(found)


@functools.cache
def _case_pairs() -> list[tuple[int, int]]:
    swapped = ((point, chr(point).swapcase()) for point in range(0x2000))
    return [(point, ord(other)) for point, other in swapped if len(other) == 1 and ord(other) != point]


def _boundary(wanted: bool) -> Term:
    letter = terms.chars(WORD)
    sides = ((before, before != wanted) for before in (False, True))
    return terms.either(*(terms.sequence(terms.behind(letter, a), terms.ahead(letter, b)) for a, b in sides))


ANCHORS = {"\\A": START, "\\Z": END, "\\z": END, "\\b": _boundary(True), "\\B": _boundary(False)}


class Scanner:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def accept(self, word: str) -> bool:
        self.at += len(word) * (found := self.text.startswith(word, self.at))
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def fault(self, problem: str) -> ValueError:
        line, column = self.text.count("\n", 0, self.at) + 1, self.at - self.text.rfind("\n", 0, self.at)
        return ValueError(f"{problem}, at line {line}, column {column}")

    def take(self) -> str:
        checkpoint()
        if not (character := self.peek()):
            raise self.fault("it ends too early")
        self.at += 1
        return character

    def counts(self) -> tuple[int, int | None] | None:
        """Those of a quantifier, if one comes next."""
        if not (found := self.match(_QUANTIFIER)):
            return None
        if found[0] in "*+?":
            return int(found[0] == "+"), 1 if found[0] == "?" else None
        least, most = int(found[1] or 0), found[5] or (found[3] if found[2] else found[1])
        if least > min(int(most or least), MOST_REPEATS):
            raise self.fault("a count is too large")
        return least, min(int(most), MOST_REPEATS) if most else None

    def escaped(self) -> int:
        """The character that is meant by what follows a backslash."""
        if not (code := self.match(_CODE)):
            character = self.take()
            return ord(self.take()) % 32 if character == "c" else CONTROLS.get(character, ord(character))
        point = int(next(filter(None, code.groups())), 16)
        if 0xD800 <= point < 0xDC00 and (low := self.match(_LOW_SURROGATE)):
            return 0x10000 + (point - 0xD800) * 0x400 + int(low[1], 16) - 0xDC00
        if point > terms.LAST:
            raise self.fault("there is no such character")
        return point

    def member(self) -> Ranges:
        """One character, or the class that an escape stands for."""
        if not self.accept("\\"):
            return _points(self.take())
        if self.peek() in CLASSES:
            return CLASSES[self.take()]
        if named := self.match(_PROPERTY):
            ranges = _property(named[2] or named[3])
            return inverted(ranges) if named[1] == "P" else ranges
        return ((point := self.escaped(), point),)

    def bracketed(self, any_case: bool = False) -> Term:
        """A class, from after its opening bracket."""
        negated, ranges = self.accept("^"), list[tuple[int, int]]()
        while not self.accept("]"):
            posix = self.match(_POSIX)
            own = inverted([*inverted(_property(posix[1])), (0x80, terms.LAST)]) if posix else self.member()
            if _is_single(own) and not self.text.startswith("-]", self.at) and self.accept("-"):
                last = self.member()
                if _is_single(last) and last < own:
                    raise self.fault("a range runs backwards")
                own = ((own[0][0], last[0][0]),) if _is_single(last) else own + _points("-") + last
            ranges += own
            if len(ranges) > terms.MOST_SIZE:
                raise UnsupportedError("it makes too large a grammar")
        own = _both_cases(merged(ranges)) if any_case else merged(ranges)
        return terms.chars(inverted(own) if negated else own)


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _both_cases(ranges: Ranges) -> Ranges:
    term = Term("chars", ranges=ranges)
    return merged([*ranges, *((other, other) for point, other in _case_pairs() if term.holds(point))])


class _Parser(Scanner):
    def __init__(self, text: str, flags: str) -> None:
        super().__init__(text)
        self._flags, self._size = set(flags), 0

    def alternatives(self) -> Term:
        options = [self._sequence()]
        while self.accept("|"):
            options.append(self._sequence())
        return terms.either(*options)

    def _next(self) -> str:
        if "x" in self._flags:
            self.match(_IGNORED)
        return self.peek()

    def _sequence(self) -> Term:
        parts = []
        while self._next() not in ("", "|", ")"):
            term = self._atom()
            self._size += len(term.ranges)
            if self._size > terms.MOST_SIZE:
                raise UnsupportedError("it makes too large a grammar")
            while self._next() and (counts := self.counts()):
                if self.accept("+"):
                    raise UnsupportedError("it has a possessive quantifier")
                self.accept("?")  # a lazy quantifier matches the same texts
                term = terms.repeat(term, *counts)
            parts.append(term)
        return terms.sequence(*parts)

    def _atom(self) -> Term:
        if anchor := next((term for text, term in ANCHORS.items() if self.accept(text)), None):
            return anchor
        if self.accept("^"):
            return terms.behind(IN_LINE, negated=True) if "m" in self._flags else START
        if self.accept("$"):
            return terms.ahead(IN_LINE, negated=True) if "m" in self._flags else END
        if self.accept("."):
            return terms.ANY if "s" in self._flags else IN_LINE
        if self.accept("("):
            return self._group()
        if self.accept("["):
            return self.bracketed("i" in self._flags)
        if self.peek() in "*+?":
            raise self.fault("there is nothing to repeat")
        if re.fullmatch(r"\\[1-9k]", self.text[self.at : self.at + 2]):
            raise UnsupportedError("it has a back-reference")
        return terms.chars(_both_cases(self.member()) if "i" in self._flags else self.member())

    def _group(self) -> Term:
        outer, head = self._flags, self.match(_GROUP)
        if not head and self.peek() == "?":
            raise UnsupportedError("it has an atomic group, a condition or a back-reference")
        if head and head["end"]:
            self._flags = (outer | set(head["on"])) - set(head["off"] or "")
            if head["end"] == ")":
                return terms.EMPTY
        term, self._flags = self.alternatives(), outer
        if not self.accept(")"):
            raise self.fault("a group is not closed")
        if look := head and head["look"]:
            return (terms.behind if look[0] == "<" else terms.ahead)(term, look[-1] == "!")
        return term


def parse(source: str, flags: str = "") -> Term:
    """Raises ValueError if it is malformed."""
    parser = _Parser(source, flags)
    try:
        term = parser.alternatives()
    except RecursionError:
        raise UnsupportedError("it is nested too deeply") from None
    if parser.peek():
        raise parser.fault("a group is not opened")
    if term.depth > terms.MOST_DEPTH:
        raise UnsupportedError("it is nested too deeply")
    return term


def searching(source: str) -> Term:
    """For the texts in which the expression is found, anywhere."""
    return terms.padded(terms.padded(parse(source), at_start=True), at_start=False)

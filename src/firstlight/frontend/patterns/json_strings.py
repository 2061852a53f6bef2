"""Turns a term for a text into one for that text as a JSON string, where a character may be an escape."""

import dataclasses
import functools
from collections import defaultdict

from firstlight.frontend.patterns import terms
from firstlight.frontend.patterns.terms import Ranges, Term

SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
ALWAYS_ESCAPED = (0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\"))
PAIRED = 0x10000, terms.LAST  # written as two surrogates


def _within(ranges: Ranges, least: int, most: int) -> Ranges:
    """The part of the ranges between two ends, counted from the lower one."""
    kept = ((low, high) for low, high in ranges if low <= most and high >= least)
    return tuple((max(low, least) - least, min(high, most) - least) for low, high in kept)


def _hex(ranges: Ranges, digits: int = 4) -> Term:
    """The numbers in the ranges, as so many hexadecimal digits of either case."""
    if not digits:
        return terms.EMPTY
    size, leading = 16 ** (digits - 1), defaultdict[Ranges, str](str)
    for digit in range(16):
        if rest := _within(ranges, digit * size, (digit + 1) * size - 1):
            leading[rest] += f"{digit:x}{digit:X}"
    return terms.either(*(terms.sequence(terms.one_of(own), _hex(rest, digits - 1)) for rest, own in leading.items()))


@functools.lru_cache(maxsize=256)
def _spellings(ranges: Ranges) -> Term:
    """Each way to write one of the characters. Surrogate pairs are offered only where any such pair would do."""
    allowed, escape = terms.chars(ranges), terms.word("\\u")
    bare = terms.inverted([*terms.inverted(ranges), *ALWAYS_ESCAPED])
    options = [terms.chars(bare)] if bare else []
    if letters := "".join(letter for meant, letter in SHORT_ESCAPES.items() if allowed.holds(ord(meant))):
        options.append(terms.sequence(terms.word("\\"), terms.one_of(letters)))
    if any(low < 0x20 or high > 0x7E for low, high in ranges):  # no model escapes plain ASCII, and it costs size
        options.append(terms.sequence(escape, _hex(ranges)))
    if ranges and ranges[-1][0] <= PAIRED[0] and ranges[-1][1] == PAIRED[1]:
        options.append(terms.sequence(escape, _hex(((0xD800, 0xDBFF),)), escape, _hex(((0xDC00, 0xDFFF),))))
    return terms.either(*options)


def _escaped(term: Term) -> Term:
    if term.kind == "chars":
        return _spellings(term.ranges)
    return dataclasses.replace(term, parts=tuple(map(_escaped, term.parts)))


def quoted(term: Term) -> Term:
    """For the JSON strings whose value matches a plain term."""
    return terms.sequence(terms.word('"'), _escaped(term), terms.word('"'))

"""Grammars and regular expressions, rewritten in the notation that their place needs."""

import contextlib
import dataclasses
import graphlib
import itertools
import re
from collections.abc import Callable

from firstlight.frontend.patterns import automata, ebnf, regex_syntax, terms
from firstlight.frontend.patterns.terms import Term, UnsupportedError
from firstlight.frontend.turns import checkpoint

MOST_RECURSION = 8  # the depth to which a recursive grammar is written out as a regular expression
UNROLLED_SIZE = 8000
LOOK_AROUND = re.compile(r"\(\?<?[=!]|\\[bB]")


def regex_terminal(source: str) -> str:
    """The body of a Lark terminal, for the texts that match as a whole."""
    whole = terms.sequence(terms.START, regex_syntax.parse(source), terms.END)
    whole = terms.padded(terms.padded(whole, at_start=True), at_start=False)
    return " & ".join(f"/{terms.spelled(term)}/" for term in automata.conjuncts(whole))


class _GbnfWriter:
    """GBNF is matched a character at a time, but llguidance cuts text into terminals, and never steps back.

    So each stretch without recursion becomes a single terminal, inside which any division of the text is found.
    """

    def __init__(self, rules: ebnf.Rules, token_id: Callable[[str], int | None]) -> None:
        self._rules, self._token_id = rules, token_id
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._regular: set[str] = set()
        self._lines: list[str] = []
        order = graphlib.TopologicalSorter({name: set(ebnf.names_in(term)) for name, term in rules.items()})
        with contextlib.suppress(graphlib.CycleError):  # it still hands out every rule that leads to no cycle
            order.prepare()
        while ready := order.get_ready():
            self._regular.update([name for name in ready if self._is_regular(rules[name])])
            order.done(*ready)

    def _is_regular(self, term: Term) -> bool:
        if term.kind in ("rule", "token"):
            return term.kind == "rule" and term.name in self._regular
        return term.is_plain or all(map(self._is_regular, term.parts))

    def _name(self, name: str) -> str:
        return f"{'REGULAR' if name in self._regular else 'rule'}_{self._numbers[name]}"

    def _token(self, term: Term) -> str:
        token = int(term.name[2:-2]) if term.name.startswith("<[") else self._token_id(term.name)
        if token is None:
            raise ValueError(f"{term.name!r:.100} is not one token of this model")
        return f"<[{'^' * term.negated}{token}]>"

    def _body(self, term: Term, in_terminal: bool) -> str:
        if term.is_plain:
            return f"/{terms.spelled(term)}/"
        if term.kind in ("rule", "token"):
            return self._name(term.name) if term.kind == "rule" else self._token(term)
        if not in_terminal and self._is_regular(term):
            self._lines.append(f"{(name := f'STRETCH_{len(self._lines)}')}: {self._body(term, True)}")
            return name
        parts = list(term.parts)
        if term.kind == "sequence":
            runs = itertools.groupby(parts, lambda part: part.is_plain if in_terminal else self._is_regular(part))
            parts = [own for joins, run in runs for own in ([terms.sequence(*run)] if joins else run)]
        written = (" | " if term.kind == "either" else " ").join(self._body(part, in_terminal) for part in parts)
        return f"({written})" + (terms.quantifier(term) if term.kind == "repeat" else "")

    def grammar(self) -> str:
        rules = [f"{self._name(name)}: {self._body(term, name in self._regular)}" for name, term in self._rules.items()]
        return "\n".join([f"start: {self._name('root')}", *rules, *self._lines])


def gbnf_as_lark(source: str, token_id: Callable[[str], int | None]) -> str:
    return _GbnfWriter(ebnf.read_gbnf(source), token_id).grammar()


def _unrolled(rules: ebnf.Rules, depth: int) -> tuple[Term, bool]:
    """The texts for which no more than `depth` rules are entered inside themselves, and whether there are others."""
    visited, is_cut = 0, False

    def written(term: Term, inside: tuple[str, ...]) -> Term:
        nonlocal visited, is_cut
        checkpoint()
        if (visited := visited + (term.size if term.is_plain else 1)) > UNROLLED_SIZE:
            raise UnsupportedError("it makes too large a grammar")
        if term.is_plain:
            return term
        if term.kind == "rule":
            path = (*inside, term.name)
            is_cut |= (too_deep := path.count(term.name) > depth + 1)
            return terms.NOTHING if too_deep else written(rules[term.name], path)
        parts = [written(part, inside) for part in term.parts]
        if term.kind == "either":
            return terms.either(*(part for part in parts if part is not terms.NOTHING))
        if terms.NOTHING in parts:
            return terms.EMPTY if term.kind == "repeat" and not term.least else terms.NOTHING
        return terms.sequence(*parts) if term.kind == "sequence" else dataclasses.replace(term, parts=tuple(parts))

    return written(Term("rule", name="start"), ()), is_cut


def lark_as_regex(source: str) -> tuple[str, int | None]:
    """For a JSON string, which only a pattern can constrain. Also the depth at which recursion was cut, if it was."""
    rules, found = ebnf.read_lark(source), None
    for depth in range(MOST_RECURSION + 1):
        try:
            term, is_cut = _unrolled(rules, depth)
            found = terms.spelled(term), depth if is_cut else None
        except (UnsupportedError, RecursionError):
            break
        if not is_cut:
            break
    if found is None:
        raise UnsupportedError("it makes too large a grammar")
    return found

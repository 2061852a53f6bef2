"""Matches terms by their derivatives, and rewrites those with look-around, which llguidance lacks, without it.

Nothing backtracks, and the work has a limit, so a client's pattern is safe to run here.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from firstlight.frontend.patterns import terms
from firstlight.frontend.patterns.terms import ANYTHING, START, Term, UnsupportedError
from firstlight.frontend.turns import checkpoint

MOST_STEPS = 400_000  # about a second
MOST_STATES = 500

Stack = tuple[tuple[Term, int], ...]  # what the rest of the text has to match; each term with its repeats so far
Formula = frozenset[frozenset["Stack | _Not"]]  # any of these, each of which is all of its members
State = tuple[Formula, tuple[Formula, ...], bool]  # also each look-behind's progress, and whether this is the start
Edges = list[list[int]]  # for each state, the next one after each class of characters
FALSE: Formula = frozenset()
TRUE: Formula = frozenset([frozenset()])


class _Not(NamedTuple):
    formula: Formula


def _not(formula: Formula) -> Formula:
    return FALSE if formula == TRUE else frozenset([frozenset([_Not(formula)])]) if formula else TRUE


def _any(formulas: list[Formula]) -> Formula:
    return TRUE if TRUE in formulas else FALSE.union(*formulas)


def _stacked(*parts: Term) -> Stack:
    return tuple((part, 0) for part in parts)


def _matching(stack: Stack) -> Formula:
    return TRUE if stack == _stacked(ANYTHING) else frozenset([frozenset([stack])])


def _within(term: Term) -> Iterator[Term]:
    seen, pending = {term}, [term]
    while pending:
        yield (own := pending.pop())
        pending += (fresh := [part for part in own.parts if part not in seen])
        seen.update(fresh)


class _Automaton:
    """Its states are made as they are reached. In place of a character, None stands for the end of the text."""

    def __init__(self, term: Term) -> None:
        self._terms, self._steps = list(_within(term)), 0
        self._behind = [own for own in self._terms if own.kind == "behind"]
        if any(inner.kind in ("ahead", "behind") for own in self._behind for inner in _within(own.parts[0])):
            raise UnsupportedError("it has a look-around inside a look-behind")
        trailing = tuple(_matching(_stacked(ANYTHING, own.parts[0])) for own in self._behind)
        self.start: State = _matching(_stacked(term)), trailing, True
        self._holding: set[Term] = set()  # the anchor and the look-behinds that match at this point

    def spend(self, steps: int) -> None:
        checkpoint()
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise UnsupportedError("it makes too large a grammar")

    def classes(self) -> list[terms.Ranges]:
        """All characters, in groups that no part of the term tells apart."""
        sets = list({own.ranges: own for own in [terms.ANY, *self._terms] if own.ranges}.values())
        edges = sorted({edge for own in sets for low, high in own.ranges for edge in (low, high + 1)})
        groups = defaultdict(list)
        for low, after in itertools.pairwise(edges):
            self.spend(len(sets) // 4)
            if terms.ANY.holds(low):
                groups[tuple(own.holds(low) for own in sets)].append((low, after - 1))
        return list(map(terms.merged, groups.values()))

    def _both(self, one: Formula, other: Formula) -> Formula:
        self.spend(len(one) * len(other))
        return frozenset(a | b for a in one for b in other)

    def _derive_stack(self, stack: Stack, point: int | None, entered: tuple[Stack, ...] = ()) -> Formula:
        self.spend(1 + len(stack) // 16)
        if not stack:
            return TRUE if point is None else FALSE
        (term, count), rest = stack[0], stack[1:]
        if term.kind == "chars":
            return _matching(rest) if point is not None and term.holds(point) else FALSE
        if term.kind == "sequence":
            return self._derive_stack(_stacked(*term.parts) + rest, point, entered)
        if term.kind == "either":
            return _any([self._derive_stack(_stacked(part) + rest, point, entered) for part in term.parts])
        if term.kind == "repeat":
            options = [self._derive_stack(rest, point, entered)] if count >= term.least else []
            if count != term.most and stack not in entered:  # a turn that took nothing leads nowhere new
                again = term, min(count + 1, term.least) if term.most is None else count + 1
                options.append(self._derive_stack(((term.parts[0], 0), again, *rest), point, (*entered, stack)))
            return _any(options)
        if term.kind == "ahead":
            look = self._derive_stack(_stacked(term.parts[0], ANYTHING), point)
        else:
            look = TRUE if term in self._holding else FALSE
        look = _not(look) if term.negated else look
        return look and self._both(look, self._derive_stack(rest, point, entered))

    def _derive(self, formula: Formula, point: int | None) -> Formula:
        def derived(member: Stack | _Not) -> Formula:
            if isinstance(member, _Not):
                return _not(self._derive(member.formula, point))
            return self._derive_stack(member, point)

        return _any([functools.reduce(self._both, map(derived, clause), TRUE) for clause in formula])

    def after(self, state: State, point: int | None) -> State:
        formula, trailing, at_start = state
        self._holding = {START} if at_start else set()
        try:
            self._holding |= {own for own, done in zip(self._behind, trailing, strict=True) if self._derive(done, None)}
            return self._derive(formula, point), tuple(self._derive(done, point) for done in trailing), False
        except RecursionError:
            raise UnsupportedError("it is nested too deeply") from None

    def accepts(self, state: State) -> bool:
        return self.after(state, None)[0] == TRUE


def matches(term: Term, text: str) -> bool:
    automaton = _Automaton(term)
    return automaton.accepts(functools.reduce(automaton.after, map(ord, text), automaton.start))


def is_empty(term: Term) -> bool:
    """Whether no text is sure to match: False too if that takes too long to find out."""
    try:
        automaton = _Automaton(term)
        points, seen, pending = [own[0][0] for own in automaton.classes()], {automaton.start}, [automaton.start]
        while pending:
            if automaton.accepts(state := pending.pop()):
                return False
            following = dict.fromkeys(automaton.after(state, point) for point in points)
            pending += [own for own in following if own[0] and own not in seen]
            seen.update(following)
    except UnsupportedError:
        return False
    return True


def _explore(automaton: _Automaton, points: list[int]) -> tuple[Edges, list[bool]]:
    states, numbers, edges = [automaton.start], {automaton.start: 0}, Edges()
    for state in states:
        following = [automaton.after(state, point) for point in points]
        for own in following:
            if numbers.setdefault(own, len(states)) == len(states):
                states.append(own)
        if len(states) > MOST_STATES:
            raise UnsupportedError("it makes too large a grammar")
        edges.append([numbers[own] for own in following])
    return edges, list(map(automaton.accepts, states))


def _alike(edges: Edges, accepting: list[bool]) -> list[int]:
    """For each state, the first that no text tells from it."""
    groups = [accepting.index(own) for own in accepting]
    while True:
        checkpoint()
        first: dict[tuple[int, ...], int] = {}
        finer = [first.setdefault((groups[at], *(groups[to] for to in row)), at) for at, row in enumerate(edges)]
        if finer == groups:
            return groups
        groups = finer


def _eliminate(paths: dict[tuple[int, int], Term], inner: set[int]) -> None:
    """Replaces each inner state with paths around it, the one with the least to copy first."""
    while inner:
        checkpoint()
        into, out_of = defaultdict(list), defaultdict(list)
        for (source, target), term in paths.items():
            if source != target:
                into[target].append((source, term))
                out_of[source].append((target, term))
        costs = {
            state: sum(term.size for _, term in into[state]) * (len(out_of[state]) - 1)
            + sum(term.size for _, term in out_of[state]) * (len(into[state]) - 1)
            for state in inner
        }
        inner.remove(state := min(costs, key=costs.__getitem__))
        if costs[state] > terms.MOST_SIZE:
            raise UnsupportedError("it makes too large a grammar")
        loop = terms.repeat(paths[state, state]) if (state, state) in paths else terms.EMPTY
        for source, before in into[state]:
            for target, after in out_of[state]:
                around, known = terms.sequence(before, loop, after), paths.get((source, target))
                paths[source, target] = terms.either(known, around) if known else around
        for pair in [pair for pair in paths if state in pair]:
            del paths[pair]


def plain(term: Term) -> Term:
    """A term for the same texts, with no anchor or look-around."""
    if term.is_plain:
        return term
    automaton = _Automaton(term)
    classes = automaton.classes()
    edges, accepting = _explore(automaton, [own[0][0] for own in classes])
    groups, labels = _alike(edges, accepting), defaultdict[tuple[int, int], list[tuple[int, int]]](list)
    for state in set(groups):
        for ranges, target in zip(classes, edges[state], strict=True):
            labels[state, groups[target]] += ranges
    entry, end = -1, -2
    paths = {pair: terms.chars(ranges) for pair, ranges in labels.items()} | {(entry, 0): terms.EMPTY}
    paths |= {(state, end): terms.EMPTY for state in set(groups) if accepting[state]}
    _eliminate(paths, set(groups))
    return paths.get((entry, end), terms.NOTHING)


def conjuncts(term: Term) -> list[Term]:
    """Plain terms, all of which a text has to match. Leading look-aheads stay apart, which keeps each one small."""
    parts, found = list(term.parts) if term.kind == "sequence" else [term], []
    while parts and parts[0].kind in ("ahead", "start"):
        look = parts.pop(0)
        if look.negated:
            found.append(plain(terms.sequence(look, ANYTHING)))
        elif look.parts:
            found += conjuncts(terms.padded(look.parts[0], at_start=False))
    while parts and parts[-1].kind == "behind":
        found.append(plain(terms.sequence(ANYTHING, parts.pop())))
    rest = terms.sequence(*parts)
    return found if rest is ANYTHING and found else [*found, plain(rest)]

"""Opens a schema's references and combinations into cases, and tells when none of them can have a value."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from firstlight.frontend.schemas.cases import Case, Denial, Subschemas, tagged
from firstlight.frontend.schemas.document import Document
from firstlight.frontend.schemas.keywords import Schema

COMBINING = {"allOf", "anyOf", "oneOf", "not", "unevaluatedProperties", "unevaluatedItems"}
MOST_CASES = 128  # of a product of unions, and of a oneOf whose branches are compared in pairs
MOST_DEPTH = 16  # of nested values, in the search for a contradiction


class Union(NamedTuple):
    cases: list[Case]
    is_whole: bool = True  # no case was left out


class CycleError(Exception):
    """A schema was needed to open itself."""


class Unions:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._opened: dict[int, Union | None] = {}
        self._empty: dict[tuple[frozenset[int], str], bool] = {}
        self._depth = 0

    def of(self, schemas: Subschemas) -> Union:
        """The cases in which all of the schemas hold."""
        return self.product(map(self._open, schemas))

    def product(self, unions: Iterable[Union]) -> Union:
        """Each way to take one case from every union."""
        cases, is_whole = [Case()], True
        for union in unions:
            most, forks = max(MOST_CASES, len(cases), len(union.cases)), min(len(cases), len(union.cases)) > 1
            pairs = (one & other for one in cases for other in union.cases)
            cases = list(itertools.islice((own for own in pairs if not forks or not self._is_void(own)), most + 1))
            cases, is_whole = cases[:most], is_whole and union.is_whole and len(cases) <= most
            self._document.step()
        return Union(cases, is_whole)

    def _open(self, schema: Schema | bool) -> Union:
        """One schema's cases. While they are being found, its entry in `_opened` is None."""
        passed: set[int] = set()
        while isinstance(schema, dict):  # a chain of references may be longer than Python's stack
            own = self._document.read(schema)
            if own.keys() != {"allOf"} or len(own["allOf"]) != 1:
                break
            if id(own) in passed:
                raise CycleError
            passed.add(id(own))
            schema = own["allOf"][0]
        if isinstance(schema, bool):
            return Union([Case()] if schema else [])
        if id(own) not in self._opened:
            self._opened[id(own)] = None
            try:
                self._opened[id(own)] = self._combine(own)
            finally:
                if self._opened[id(own)] is None:
                    del self._opened[id(own)]
        if (union := self._opened[id(own)]) is None:
            raise CycleError
        return union

    def _combine(self, own: Schema) -> Union:
        denials = (Denial(own["not"], own, "not"),) if "not" in own else ()
        factors = [Union([Case((own,) if own.keys() - COMBINING else (), denials)])]
        factors += map(self._open, own.get("allOf", ()))
        for keyword in ("anyOf", "oneOf"):
            if keyword in own:
                branches = list(map(self._open, own[keyword]))
                if keyword == "oneOf" and not self._have_distinct_tags(branches, factors[0].cases[0]):
                    if len(branches) > MOST_CASES:
                        self._document.note(own, "oneOf", f"it has more than {MOST_CASES} branches, and no tag")
                    else:
                        branches = [self._alone(branch, place, own) for place, branch in enumerate(branches)]
                cases = {(case.key, *map(id, case.denials)): case for branch in branches for case in branch.cases}
                factors.append(Union(list(cases.values()), all(branch.is_whole for branch in branches)))
        union = self.product(factors)
        return Union([self._with_unevaluated(case, own) for case in union.cases], union.is_whole)

    def _alone(self, branch: Union, place: int, own: Schema) -> Union:
        """A branch of a `oneOf`, with all of the other branches denied."""
        self._document.step()
        rivals = (rival for at, rival in enumerate(own["oneOf"]) if at != place)
        denied = Case((), tuple(Denial(rival, own, "oneOf") for rival in rivals))
        return Union([case & denied for case in branch.cases], branch.is_whole)

    def _have_distinct_tags(self, branches: list[Union], outer: Case) -> bool:
        """Whether constants tell the branches apart: their own values, or those under one required key."""
        cases = [case & outer for branch in branches for case in branch.cases]
        if not cases or not all(branch.is_whole for branch in branches):
            return False
        keys = cases[0].required if all(case.types == {"object"} for case in cases) else [None]
        for key in keys:
            tags: list[Any] = []
            for case in cases:
                values = case.values if key is None else self.values(case.member(key)) if key in case.required else None
                if values is None:
                    break
                tags += map(tagged, values)
            else:
                if len(set(tags)) == len(tags):
                    return True
        return False

    def _with_unevaluated(self, case: Case, own: Schema) -> Case:
        """Within one case, it is known which keys and items the other keywords reach."""
        more = []
        if "unevaluatedProperties" in own and not case.each("additionalProperties"):
            reached = {key: dict.fromkeys(case.joined(key), True) for key in ("properties", "patternProperties")}
            more.append(self._document.make(**reached, additionalProperties=own["unevaluatedProperties"]))
        if "unevaluatedItems" in own and not case.each("items"):
            rest = self._document.make(anyOf=[own["unevaluatedItems"], *case.each("contains")])
            more.append(self._document.make(prefixItems=[True] * case.prefix_length, items=rest))
        return case & Case(tuple(more)) if more else case

    def values(self, schemas: Subschemas) -> list[Any] | None:
        """The scalars that the schemas allow at most, if they can be listed."""
        try:
            union = self.of(schemas)
        except CycleError:
            return None
        found: list[Any] = []
        for case in union.cases:
            if case.values is None and not case.types <= {"null", "boolean"}:
                return None
            found += filter(case.allows, [True, False, None]) if case.values is None else case.values
        return [value for _, value in dict.fromkeys(map(tagged, found))] if union.is_whole else None

    def is_empty(self, schemas: Subschemas, within: Case | None = None) -> bool:
        """Whether it is certain that no value fits. Denials are not counted."""
        try:
            union = self.of(schemas)
        except CycleError:
            return False
        return union.is_whole and all(self._is_void(within & case if within else case) for case in union.cases)

    def _is_void(self, case: Case) -> bool:
        self._document.step()
        if case.values is not None:
            return not case.values
        return all(self.lacks(case, kind) for kind in sorted(case.types))

    def lacks(self, case: Case, kind: str) -> bool:
        """Whether it is certain that the case has no value of this type."""
        if (key := (case.key, kind)) not in self._empty and self._depth < MOST_DEPTH:
            self._empty[key] = False
            self._depth += 1
            try:
                self._empty[key] = any(map(self.is_empty, case.needs(kind)))
            finally:
                self._depth -= 1
        return self._empty.get(key, False)

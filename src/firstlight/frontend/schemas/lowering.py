"""Turns a schema into the part of JSON Schema that llguidance enforces.

Each keyword is kept exactly if it can be. Failing that, the values are narrowed to some that follow it. Only then is it
left out.
"""

import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

from firstlight.frontend.patterns.terms import UnsupportedError
from firstlight.frontend.schemas import containers, scalars
from firstlight.frontend.schemas.cases import Case, Subschemas
from firstlight.frontend.schemas.document import Document, Note, SchemaError
from firstlight.frontend.schemas.keywords import NUMBERS, Schema
from firstlight.frontend.schemas.negation import violations
from firstlight.frontend.schemas.references import PREFIX, with_definitions
from firstlight.frontend.schemas.unions import CycleError, Unions

MOST_NESTING = 24  # a value that lies deeper waits in a queue, since a chain of references can outgrow Python's stack
MOST_VIOLATIONS = 16  # the ways that are kept for one case to fail its denials
MOST_TRIES = 2000  # in the search for those ways
LONGEST_INLINE = 200  # a longer form becomes a definition, so that it is written once


class Lowered(NamedTuple):
    schema: Schema
    notes: list[Note]


class _Lowering:
    def __init__(self, document: Document, closes_objects: bool) -> None:
        self.document, self.unions, self.closes_objects = document, Unions(document), closes_objects
        self._definitions: dict[str, Schema | bool] = {}
        # For a case's array or object: the reference to it, and 1 if it has gaps.
        self._containers: dict[tuple[frozenset[int], str], tuple[Schema | None, int]] = {}
        self._shared: dict[str, Schema] = {}
        self._waiting: list[tuple[str, Case, str]] = []
        self._gaps = 0  # grows whenever values are left out that the schema allows
        self._nesting = self._tries = 0

    def whole(self) -> Schema:
        if (root := self.lower([self.document.root])) is None:
            raise SchemaError(f"no value fits it, at {self.document.path(self._dead_end())}")
        while self._waiting:
            self._define(*self._waiting.pop())
        inline = self._definitions[root["$ref"].removeprefix(PREFIX)] if "$ref" in root else root
        return with_definitions(inline if isinstance(inline, dict) else root, self._definitions)

    def _dead_end(self) -> Schema:
        """The deepest part that is required and has no value."""
        found, schemas = self.document.root, list[Schema | bool]([self.document.root])
        for _ in range(MOST_NESTING):
            members = (case.member(key) for case in self.unions.of(schemas).cases for key in case.required)
            schemas = list(next((member for member in members if self.lower(member) is None), ()))
            found = next((own for own in schemas if isinstance(own, dict) and not self.document.is_derived(own)), found)
        return found

    def narrowed(self, holder: Schema, keyword: str, reason: str) -> None:
        self._gaps += 1
        self.document.note(holder, keyword, reason, holds=True)

    def lower(self, schemas: Subschemas) -> Schema | None:
        """None if no value fits. A case whose denials cannot be enforced is left out, if that leaves another."""
        union, start, options = self.unions.of(schemas), self._gaps, list[Schema]()
        if not union.is_whole:
            holder = next(own for own in schemas if isinstance(own, dict))
            self.narrowed(holder, "a combination of unions", "only some of its cases are offered")
        skipped = []  # cases that may have values, for which no form was found
        for case in union.cases:
            before, self._tries = self._gaps, 0
            options += (forms := self._with_denials(case))
            skipped += [case] if not forms and self._gaps > before else []
        for case in skipped:
            written = [denial for denial in case.denials if not self.document.is_derived(denial.holder)]
            for denial in written:
                reason = "a branch that cannot be held to it is left out" if options else "no grammar can rule that out"
                self.document.note(denial.holder, denial.keyword, reason, holds=bool(options))
        if not options and self._gaps > start:  # nothing is left, so the client's denials go unenforced
            for case in skipped:
                derived = tuple(denial for denial in case.denials if self.document.is_derived(denial.holder))
                options += self._with_denials(Case(case.parts, derived)) if derived != case.denials else []
        return _any_of(options)

    def _with_denials(self, case: Case) -> list[Schema]:
        if not case.denials:
            return self._forms(case)
        found = list(itertools.islice(self._satisfying(case), MOST_VIOLATIONS + 1))
        if len(found) > MOST_VIOLATIONS:
            self.narrowed(case.denials[0].holder, case.denials[0].keyword, "only some of its cases are offered")
        return [form for forms in found for form in forms]

    def _satisfying(self, case: Case) -> Iterator[list[Schema]]:
        """The forms of each way to fail all that the case denies."""
        self._tries += 1
        if self._tries > MOST_TRIES:
            self._gaps += 1
            return
        if self.unions.is_empty([], within=case):
            return
        denials = itertools.dropwhile(lambda own: self.unions.is_empty([own.schema], within=case), case.denials)
        if (denial := next(denials, None)) is None:
            yield from filter(None, [self._forms(case)])
            return
        rest, ways = Case(case.parts, tuple(denials)), violations(self.document, denial.schema, case)
        self._gaps += not ways.are_all
        for group in (ways.likely, ways.contrived):
            found = False
            for way in group:
                union = self.unions.of([way])
                self._gaps += not union.is_whole
                for forms in (forms for own in union.cases for forms in self._satisfying(rest & own)):
                    found = True
                    yield forms
            if found:
                return

    def _forms(self, case: Case) -> list[Schema]:
        """For a case whose denials are settled."""
        if not case.parts:
            return [{}]
        for part in case.parts:
            for kind, keyword, reason in part.get("lost", ()):
                if kind in case.types:
                    self.document.note(part, keyword, reason)
        if case.values is not None:
            return [self._share({"enum": case.values})] if case.values else []
        kinds = [kind for kind in sorted(case.types) if not self.unions.lacks(case, kind)]
        found = [self._container(case, kind) for kind in kinds if kind in ("array", "object")]
        if "string" in kinds:
            text = scalars.string(self.document, case)
            self._gaps += text is None
            found.append(text and self._share(text))
        if NUMBERS.intersection(kinds):
            self._gaps += (ranges := scalars.numbers(self.document, case)) is None
            found += ranges or []
        if "boolean" in kinds:
            allowed = list(filter(case.allows, [True, False]))
            found.append({"type": "boolean"} if len(allowed) == 2 else {"enum": allowed})
        if "null" in kinds:
            found.append({"type": "null"})
        return list(filter(None, found))

    def _reserve(self) -> str:
        """The name of a new definition, which no value fits until it is filled in."""
        self._definitions[name := str(len(self._definitions))] = False
        return name

    def _share(self, form: Schema) -> Schema:
        if len(text := json.dumps(form)) > LONGEST_INLINE and text not in self._shared:
            self._definitions[name := self._reserve()] = form
            self._shared[text] = {"$ref": PREFIX + name}
        return self._shared.get(text, form)

    def _container(self, case: Case, kind: str) -> Schema | None:
        """A reference to the case's array or object. It is named before it is defined, so that it may recurse."""
        if (key := (case.key, kind)) in self._containers:
            self._gaps += self._containers[key][1]
            return self._containers[key][0]
        name, before = self._reserve(), self._gaps
        self._containers[key] = (reference := {"$ref": PREFIX + name}), 0
        if self._nesting >= MOST_NESTING:
            self._waiting.append((name, case, kind))
        else:
            self._containers[key] = reference if self._define(name, case, kind) else None, int(self._gaps > before)
        return self._containers[key][0]

    def _define(self, name: str, case: Case, kind: str) -> bool:
        tries, self._nesting = self._tries, self._nesting + 1
        forms = (containers.arrays if kind == "array" else containers.objects)(self, case)
        self._tries, self._nesting = tries, self._nesting - 1
        self._definitions[name] = _any_of(forms) or False
        return bool(forms)


def _any_of(options: list[Schema]) -> Schema | None:
    distinct = list({json.dumps(option): option for option in options}.values())
    return {} if {} in distinct else {"anyOf": distinct} if len(distinct) > 1 else next(iter(distinct), None)


def lower(schema: Schema, closes_objects: bool = False) -> Lowered:
    """`closes_objects` allows no other keys in an object that lists its own, unless it says so."""
    try:
        document = Document(schema)
        return Lowered(_Lowering(document, closes_objects).whole(), list(document.notes))
    except CycleError:
        raise SchemaError("it is defined by nothing but a reference to itself") from None
    except RecursionError:
        raise SchemaError("it is nested too deeply") from None
    except UnsupportedError as error:
        raise SchemaError(f"a pattern cannot be tried on its keys or values, since {error}") from error

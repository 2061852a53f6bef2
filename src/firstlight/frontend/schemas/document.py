"""A client's schema: its references, the place of each part, and what has to be said about them."""

import json
import time
from collections.abc import Hashable
from typing import Any, NamedTuple
from urllib.parse import unquote

from firstlight.config import limits
from firstlight.frontend.schemas.keywords import NUMBERS, Schema, read_keywords
from firstlight.frontend.turns import checkpoint

SHOWN_PATH = 200


class SchemaError(Exception):
    """The schema is malformed, or costs too much."""


class Note(NamedTuple):
    """A keyword that is not enforced as it stands."""

    path: str
    keyword: str
    reason: str
    holds: bool  # the keyword was narrowed and not dropped, so each output still follows it

    def __str__(self) -> str:
        return f"{self.keyword} at {self.path} ({self.reason})"


class Document:
    """Schemas are told apart by `id`, so it keeps alive each one that it hands out."""

    def __init__(self, root: Schema) -> None:
        self.root, self.notes = root, dict[Note, None]()
        self._deadline = time.thread_time() + limits.GRAMMAR_SECONDS
        self._parents: dict[int, tuple[Any, str | None]] = {}  # the step is None where the client did not write it
        self._named: dict[str, Schema] = {}
        self._read: dict[int, Schema] = {}
        self._made: dict[Hashable, Schema] = {}
        self._index(root, None, as_written=True)

    def _index(self, top: Any, parent: Any, as_written: bool) -> None:
        """Records the parent of each object and list, for `path`, and the names that a `$ref` may use."""
        pending: list[tuple[Any, Any, Any]] = [(top, parent, None)]
        while pending:
            self.step()
            value, parent, step = pending.pop()
            if id(value) in self._parents:
                continue
            self._parents[id(value)] = parent, str(step) if as_written and parent is not None else None
            members = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(own, value, key) for key, own in members if isinstance(own, (dict, list))]
            for keyword, lead in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if as_written and isinstance(value, dict) and isinstance(name := value.get(keyword), str):
                    self._named.setdefault(lead + name.removesuffix("#"), value)

    def step(self) -> None:
        """Called in each loop whose length the client chooses."""
        checkpoint()
        if time.thread_time() > self._deadline:
            raise SchemaError(f"it takes more than {limits.GRAMMAR_SECONDS} seconds to compile")

    def path(self, schema: Schema) -> str:
        """A JSON pointer, quoted so that a key cannot break a line of the log."""
        steps, parent = [], schema
        while id(parent) in self._parents:
            parent, step = self._parents[id(parent)]
            steps += [] if step is None else [step.replace("~", "~0").replace("/", "~1")]
        pointer = "/".join(["#", *reversed(steps)])
        return json.dumps(pointer if len(pointer) <= SHOWN_PATH else f"...{pointer[-SHOWN_PATH:]}")

    def note(self, schema: Schema, keyword: str, reason: str, holds: bool = False) -> None:
        self.notes[Note(self.path(schema), keyword, reason, holds)] = None

    def is_derived(self, schema: Schema) -> bool:
        """Whether it came from `make`, and so says nothing that the client wrote."""
        return id(schema) not in self._parents

    def _resolve(self, reference: str, holder: Schema) -> Any:
        if reference in self._named:
            return self._named[reference]
        base, _, pointer = reference.partition("#")
        found: Any = self._named.get(base) if base else self.root
        if found is None and (":" in base or "." in base):
            self.note(holder, "$ref", "it names another document, which is not fetched")
            return True
        first, *steps = unquote(pointer).split("/")
        for step in steps:
            members = {str(place): item for place, item in enumerate(found)} if isinstance(found, list) else found
            found = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
        if first or not isinstance(found, (dict, bool)):
            raise ValueError(f"$ref points to {json.dumps(reference[:SHOWN_PATH])}, where there is no schema")
        return found

    def read(self, schema: Schema) -> Schema:
        """The schema's keywords, as `keywords.py` describes them."""
        self.step()
        if id(schema) not in self._read:
            try:
                own = read_keywords(schema, lambda reference: self._resolve(reference, schema))
            except ValueError as error:
                raise SchemaError(f"at {self.path(schema)}, {error}") from error
            self._read[id(schema)] = self._read[id(own)] = own
            self._index(own, schema, as_written=False)
        return self._read[id(schema)]

    def _key(self, value: Any) -> Any:
        if id(value) in self._parents or id(value) in self._read:
            return id(value)
        if isinstance(value, dict):
            return "object", *((key, self._key(own)) for key, own in value.items())
        return ("list", *map(self._key, value)) if isinstance(value, list) else (type(value), value)

    def make(self, kind: str | None = None, /, **keywords: Any) -> Schema:
        """A schema from keywords that are already read. Equal ones are one object, so that recursion ends."""
        if kind:
            keywords["type"] = NUMBERS if kind == "number" else frozenset({kind})
        made = self._made.setdefault(self._key(keywords), keywords)
        return self._read.setdefault(id(made), made)

    def negated(self, schema: Schema | bool) -> Schema | bool:
        return not schema if isinstance(schema, bool) else self.make(**{"not": schema})

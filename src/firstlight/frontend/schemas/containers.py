"""A case's arrays and objects, as llguidance takes them. Each function gives the forms that the value may have."""

import itertools
import math
from collections.abc import Iterator
from typing import Protocol

from firstlight.frontend.patterns import automata, terms
from firstlight.frontend.patterns.terms import Term, UnsupportedError
from firstlight.frontend.schemas import scalars
from firstlight.frontend.schemas.cases import Case, Subschemas, are_disjoint
from firstlight.frontend.schemas.document import Document
from firstlight.frontend.schemas.keywords import Schema
from firstlight.frontend.schemas.unions import Unions

MOST_ITEMS = 10_000  # llguidance makes a rule for each that may come
MOST_FORMS = 130  # of one array or object, which the parser follows side by side
MOST_OVERLAPPING = 4  # with more patterns for keys than this, a key that matches two is not offered


class Context(Protocol):
    """What these functions need of `lowering.py`, which they call back for items and members."""

    document: Document
    unions: Unions
    closes_objects: bool

    def lower(self, schemas: Subschemas) -> Schema | None:
        """None if no value fits."""

    def narrowed(self, holder: Schema, keyword: str, reason: str) -> None:
        """Some values that the keyword allows were left out."""


def _distinct_lists(context: Context, case: Case, least: int, most: float) -> list[Schema] | None:
    """Where the items come from a short list, each array without a repeat is spelled out."""
    item = case.item(0)
    if case.prefix_length or case.each("contains") or (listed := context.unions.values(item)) is None:
        return None
    values = [value for value in listed if context.lower([*item, context.document.make(enum=[value])])]
    length = int(min(most, len(values)))
    if length < least:
        return []
    if math.perm(len(values), length) <= MOST_FORMS:
        rows = list(itertools.permutations(values, length))
    elif 2 ** (len(values) - 1) <= MOST_FORMS:  # an array may stop early, so those that take the last value cover all
        context.narrowed(case.holder("uniqueItems"), "uniqueItems", "the items come in the order of their enum")
        sizes = range(max(least - 1, 0), len(values))
        rows = [(*row, values[-1])[:length] for size in sizes for row in itertools.combinations(values[:-1], size)]
    else:
        return None
    shape = {"type": "array", "items": False, "minItems": least}
    return [shape | {"prefixItems": [{"enum": [value]} for value in row]} for row in rows]


def _with_contained(context: Context, case: Case) -> Case:
    """Gives each `contains` the first places that can take it."""
    document, place = context.document, 0
    for part in (part for part in case.parts if "contains" in part):
        wanted, least, most = part["contains"], min(part.get("minContains", 1), MOST_ITEMS), part.get("maxContains")
        while place < case.prefix_length and context.unions.is_empty([*case.item(place), wanted]):
            place += 1
        others = True if most is None else document.negated(wanted)
        prefix = [others] * place + [wanted if most is None or least <= most else False] * least
        context.narrowed(part, "contains", "the matching items come first")
        case &= Case((document.make(prefixItems=prefix, items=others, minItems=len(prefix) if least else 0),))
        place += least if most is not None else 0
    return case


def arrays(context: Context, case: Case) -> list[Schema]:
    (least, most), unique = case.counts("Items"), any(case.each("uniqueItems"))
    if unique and most > 1 and (spelled := _distinct_lists(context, case, least, most)) is not None:
        return spelled
    case = _with_contained(context, case)
    least, prefix = case.counts("Items")[0], list[Schema]()
    while (rest := context.lower(case.item(len(prefix)))) is not None and len(prefix) < min(case.prefix_length, most):
        prefix.append(rest)
    most = len(prefix) if rest is None else most
    if least > most:
        return []
    if unique and most > 1:
        context.document.note(case.holder("uniqueItems"), "uniqueItems", "a grammar cannot remember earlier items")
    if max(least, MOST_ITEMS) < most < math.inf:
        context.narrowed(case.holder("maxItems"), "maxItems", f"at most {MOST_ITEMS:,} items are written")
        most = max(least, MOST_ITEMS)
    result: Schema = {"type": "array", "items": False if rest is None else rest}
    result |= ({"prefixItems": prefix} if prefix else {}) | ({"minItems": least} if least else {})
    return [result | ({"maxItems": most} if most < math.inf else {})]


def _name_term(context: Context, names: Subschemas) -> Term | None:
    """The keys that `propertyNames` allows. None for all."""
    options = []
    for case in context.unions.of(names).cases:
        least, most = case.counts("Length")
        if "string" not in case.types or least > most:
            continue
        if case.each("lost"):
            raise UnsupportedError(case.joined("lost")[0][2])
        own = scalars.string_terms(context.document, case)
        for denial in case.denials:
            own = [*own, terms.complement(_name_term(context, [denial.schema]) or terms.ANYTHING)]
        if case.values is not None:
            own = [terms.either(*(terms.word(value) for value in case.values if isinstance(value, str))), *own]
        if least or most < scalars.MOST_LENGTH:
            own = [*own, terms.repeat(terms.ANY, least, int(most) if most < scalars.MOST_LENGTH else None)]
        if not own:
            return None
        options.append(terms.all_of(*own))
    return terms.either(*options)


def _regions(patterns: list[Term]) -> Iterator[tuple[tuple[Term, ...], list[Term]]]:
    """Each set of the patterns that a key can match, with the others that it then has to be kept from."""
    for size in range(1, (len(patterns) if len(patterns) <= MOST_OVERLAPPING else 1) + 1):
        for inside in itertools.combinations(patterns, size):
            if size == 1 or not are_disjoint(*inside):
                yield inside, [own for own in patterns if own not in inside and not are_disjoint(own, *inside)]


def _value_under(case: Case, inside: tuple[Term, ...]) -> Subschemas:
    """What is asked of the value under a key that matches these patterns, and no others."""
    found: list[Schema | bool] = []
    for part in case.parts:
        matching = [own for term, own in part.get("patternProperties", {}).items() if term in inside]
        found += matching or [part.get("additionalProperties", True)]
    return found


def _other_keys(context: Context, case: Case) -> Schema:
    """The keywords for the keys that are not listed. llguidance needs one pattern for each, and none that overlap."""
    patterns, stated = list(dict.fromkeys(case.joined("patternProperties"))), case.each("additionalProperties")
    # pydantic leaves a dict with a pattern for its keys open, and then refuses other keys.
    closed = not stated and (patterns or (context.closes_objects and case.each("properties")))
    rest = None if closed else context.lower(stated)
    keyword = "propertyNames" if case.each("propertyNames") else "patternProperties"
    try:
        names, found = _name_term(context, case.each("propertyNames")), Schema()
        regions = list(_regions(patterns))
        regions += [((), patterns)] if rest is not None and (names or len(patterns) > MOST_OVERLAPPING) else []
        for inside, outside in regions:
            context.document.step()
            value = context.lower(_value_under(case, inside))
            keys = terms.all_of(*inside, *filter(None, [names]), *map(terms.complement, outside))
            # llguidance would apply the pattern's schema to a listed key as well.
            listed = [terms.word(key) for key in case.keys if automata.matches(keys, key)]
            keys = terms.all_of(keys, terms.complement(terms.either(*listed))) if listed else keys
            if (keys := automata.plain(keys)) is not terms.NOTHING:
                found[scalars.anchored(keys)] = False if value is None else value
    except UnsupportedError as error:
        context.document.note(case.holder(keyword), keyword, str(error))
        values = [context.lower(_value_under(case, (term,))) for term in patterns] + [rest]
        options = [value for value in values if value is not None]
        return {"additionalProperties": {"anyOf": options} if options else False}
    is_open = rest is not None and not names and len(patterns) <= MOST_OVERLAPPING
    return ({"patternProperties": found} if found else {}) | {"additionalProperties": rest if is_open else False}


def _counted(context: Context, case: Case, whole: Schema) -> Iterator[Schema]:
    """llguidance counts properties only where none is optional, so the ways to reach the count are spelled out."""
    (least, most), required, members = case.counts("Properties"), whole["required"], whole["properties"]
    optional = [key for key, member in members.items() if member is not False and key not in required]
    unlisted = [whole["additionalProperties"], *whole.get("patternProperties", {}).values()]
    has_others = any(member is not False for member in unlisted)
    if least <= len(required) and most >= (math.inf if has_others else len(required) + len(optional)):
        yield whole
        return
    counts = {"minProperties": least} | ({"maxProperties": most} if most < math.inf else {})
    lacking = max(least - len(required), 0)
    if most == math.inf and lacking <= len(optional):
        for chosen in itertools.combinations(optional, lacking):
            yield whole | {"required": [*required, *chosen]}
    sizes = range(int(min(len(optional), lacking - 1 if most == math.inf else most - len(required))), -1, -1)
    for chosen in (
        own for size in sizes if has_others or size >= lacking for own in itertools.combinations(optional, size)
    ):
        absent = dict.fromkeys(set(optional) - set(chosen), False)
        yield whole | counts | {"properties": members | absent, "required": [*required, *chosen]}


def objects(context: Context, case: Case) -> list[Schema]:
    document, names, members = context.document, case.each("propertyNames"), Schema()
    listed = context.unions.values([*names, document.make("string")]) if names else None
    for key in case.keys | dict.fromkeys(listed or ()):
        is_allowed = not names or context.lower([*names, document.make(enum=[key])]) is not None
        member = context.lower(case.member(key)) if is_allowed else None
        if member is None and key in case.required:
            return []
        members[key] = False if member is None else member
    others = _other_keys(context, case) if listed is None else {"additionalProperties": False}
    if others == {"additionalProperties": False}:
        members = {key: member for key, member in members.items() if member is not False}
    whole = {"type": "object", "properties": members, "required": list(case.required)} | others
    forms = list(itertools.islice(_counted(context, case, whole), MOST_FORMS // 4 + 1))
    if len(forms) > MOST_FORMS // 4:
        holder = case.holder("minProperties", "maxProperties")
        context.narrowed(holder, "a count of properties", "only some choices of keys are offered")
    return forms

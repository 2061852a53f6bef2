"""Whatever a rewritten schema lets a model write is valid under the original, unless a note says otherwise."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, Field

from firstlight.config import limits
from firstlight.frontend.json_grammar import SOME_WHITESPACE
from firstlight.frontend.schemas.document import SchemaError
from firstlight.frontend.schemas.lark_rules import json_rule
from firstlight.frontend.schemas.lowering import lower
from support.walks import Walker

INT, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


def holding(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def shut(*required, **properties):
    return holding(*required, **properties) | {"additionalProperties": False}


def lost(schema):
    return [note.keyword for note in lower(json.loads(json.dumps(schema))).notes if not note.holds]


def assert_sound(schema, count=6):
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema)
    for text in (walker := Walker.of_schema(schema)).texts(count, longest=3000):
        validator.validate(json.loads(text))
    return walker


LEAVES = [
    *({}, INT, TEXT, NULL, {"type": "boolean"}, {"type": ["number", "array"]}, {"minimum": 1}, {"maxLength": 1}),
    *({"const": 1}, {"enum": [True, "a", 2.5, [1], {"a": None}]}, {"pattern": "^a"}, {"exclusiveMaximum": 3}),
    *({"required": ["a"]}, {"required": ["b"]}, {"minItems": 1}, {"maxItems": 1}, {"multipleOf": 2}),
    *({"maxProperties": 1}, {"dependentRequired": {"a": ["b"]}}, {"propertyNames": {"pattern": "^[ab]"}}),
    {"properties": {"c": {"$ref": "#"}}},
]
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        st.dictionaries(
            st.sampled_from(["allOf", "anyOf", "oneOf"]), st.lists(inner, min_size=2, max_size=3), max_size=1
        ),
        st.dictionaries(st.sampled_from(["not", "items", "contains", "additionalProperties"]), inner, max_size=2),
        st.fixed_dictionaries({"if": inner, "then": inner}, optional={"else": inner}),
        st.builds(lambda shape, a, b: shape("a", a=a, b=b), st.sampled_from([holding, shut]), inner, inner),
        st.builds(lambda a, b: {"patternProperties": {"^a": a, "b$": b}}, inner, inner),
        st.builds(lambda a, b: {"type": "array", "prefixItems": [a], "items": b}, inner, inner),
        st.builds(dict.__or__, inner, inner),
    ),
    max_leaves=6,
)


@settings(max_examples=40)
@given(SCHEMAS)
def test_any_combination_of_keywords(schema):
    schema = {"anyOf": [schema, {"const": "fallback"}]}  # so that some value fits
    if not lost(schema):
        assert_sound(schema)


X, Y = holding("x", x=TEXT), holding("y", y=INT)
KINDS = [{"if": {"properties": {"k": {"const": k}}}, "then": {"required": [f"v{k}"]}} for k in range(12)]
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"oneOf": [X, Y]}, [{"x": "a"}, {"y": 1}, {"x": "a", "z": 1}], [{"x": "a", "y": 1}, {}]),
        ({"oneOf": [shut(a=INT, b=INT), shut(a=INT, c=INT)]}, [{"a": 1, "b": 1}, {"c": 1}], [{"a": 1}, {}]),
        (holding(a=INT, b=INT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{"a": 1, "b": 1}]),
        ({"oneOf": [INT | {"maximum": 5}, INT | {"minimum": 3}]}, [2, 6], [3, 5]),
        ({"oneOf": [TEXT | {"pattern": "^a"}, TEXT | {"pattern": "b$"}]}, ["ax", "xb"], ["ab"]),
        ({"oneOf": [{"const": n, "title": "n"} for n in range(2000)]}, [1999], [2000]),
        ({"anyOf": [{"type": "number"}, TEXT | {"pattern": DECIMAL}]}, [1.5, "-123.45"], ["", ".", "1.234", "x"]),
        (TEXT | {"pattern": r"^(?=.*[A-Z])(?=.*\d)(?!.*\s).{4,6}$"}, ["aB3d"], ["ab3d", "aB3 ", "aB3"]),
        (TEXT | {"not": {"enum": ["a", "bc"]}}, ["", "b", "ab"], ["a", "bc"]),
        (INT | {"not": {"const": 0}}, [-1, 1], [0]),
        (INT | {"minimum": 0, "maximum": 9, "not": {"multipleOf": 2}}, [1, 9], [2]),
        (INT | {"allOf": [{"multipleOf": 4}, {"multipleOf": 1.5}]}, [12, -24], [4, 6]),
        (holding("k", k={"enum": list(range(12))}) | {"allOf": KINDS}, [{"k": 11, "v11": 0}], [{"k": 11, "v3": 0}]),
        (shut(a=INT, b=INT) | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
        (shut(a=INT, b=INT, c=INT) | {"minProperties": 2, "maxProperties": 2}, [{"a": 1, "c": 1}], [{"a": 1}]),
        ({"allOf": [X, Y], "unevaluatedProperties": False}, [{"x": "", "y": 1}], [{"x": "", "y": 1, "z": 1}]),
        ({"type": "object", "propertyNames": {"pattern": "^a", "maxLength": 2}}, [{"ab": 1}], [{"b": 1}, {"abc": 1}]),
        ({"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [[], [3, 1]], [[1, 1]]),
        ({"type": "array", "items": {"enum": list("abcdefg")}, "uniqueItems": True}, [["b", "e"]], [["g", "g"]]),
        ({"type": "array", "items": INT, "contains": {"const": 7}, "maxContains": 1}, [[7, 1]], [[1], [7, 7]]),
        ({"type": "array", "items": NULL, "maxItems": 2**31}, [[None]], [[1]]),
        ({"type": "number", "minimum": -1.79e308, "maximum": 2**64}, [-1.5, 10**17], ["1"]),
        ({"type": "number", "exclusiveMinimum": 1e-9, "maximum": 0.5}, [0.25], [0, 1]),
        (DRAFT_4 | INT | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        (DRAFT_4 | {"type": "array", "items": [INT], "additionalItems": NULL}, [[1, None]], [[1, 1]]),
        (
            {"$defs": {"a/b c": INT | {"$anchor": "n"}}, "allOf": [{"$ref": "#n"}, {"$ref": "#/$defs/a~1b%20c"}]},
            [1],
            [""],
        ),
        (shut(next={"$ref": "#", "required": ["v"]}, v=NULL), [{"next": {"v": None}}], [{"next": {}}]),
        (shut(a={"not": {}}, b={"anyOf": [{"not": {}}, INT]}), [{"b": 1}], [{"a": 1}]),
        (TEXT | {"format": "path"}, ["any thing"], [1]),
        (TEXT | {"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        (TEXT | {"format": "uri"}, ["https://a.b:8080/c?d=e#f", "mailto:a@b.c", "file:///a"], ["a b", "http://"]),
        (TEXT | {"format": "email", "pattern": "^a"}, ["a.b@c.org"], ["a.org", "b@c.com", "a}@c.org"]),
        (TEXT | {"contentEncoding": "base64"}, ["YQ=="], ["YQ", "a b"]),
    ],
    ids=lambda value: json.dumps(value)[:50] if isinstance(value, dict) else "",
)
def test_what_is_enforced(schema, good, bad):
    assert lost(schema) == []
    walker = assert_sound(schema)
    assert [value for value in good + bad if walker.accepts(json.dumps(value))] == good


WORDS = ["café", "北京 🙂", 'a"\\\tb', "<é>", "é" * 9]


@pytest.mark.parametrize(
    "text", [TEXT, TEXT | {"maxLength": 8}, TEXT | {"pattern": "^[^<>]*$"}, TEXT | {"pattern": "é", "maxLength": 4}]
)
def test_a_character_may_be_written_as_an_escape(text):
    """Many models were trained on such JSON. One that cannot finish an escape writes another character."""
    schema = shut(list={"type": "array", "items": text}, map={"type": "object", "propertyNames": text})
    walker, validator = Walker.of_schema(schema), jsonschema.Draft202012Validator(schema)
    values = [{"list": [word]} for word in WORDS] + [{"map": {word: 1}} for word in WORDS]
    for escapes in (True, False):
        accepted = [value for value in values if walker.accepts(json.dumps(value, ensure_ascii=escapes))]
        assert accepted == list(filter(validator.is_valid, values))
    assert not walker.accepts(r'{"list": ["\ud83dé"]}')


LINE = TEXT | {"pattern": "^a.*$"}
PARTS = [1, "a", "b", [], ["a"], ["a", 1], ["a", 1, 1], [1], {}, {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"b": 1, "c": 1}]


@pytest.mark.parametrize(
    "part",
    [
        {},
        {"type": "array", "prefixItems": [TEXT], "items": INT, "minItems": 1, "maxItems": 2},
        {"type": "array", "prefixItems": [TEXT, INT], "items": False},
        {"anyOf": [{"enum": ["b", 1]}, LINE, shut(a=INT, b=INT), {"type": "array", "maxItems": 0}]},
        holding("b", a=False, b=INT) | {"maxProperties": 1},
        {"type": "object", "minProperties": 2},
        {"type": "object", "patternProperties": {"^[bc]": {}}, "additionalProperties": False, "maxProperties": 1},
    ],
)
def test_a_schema_that_is_written_out_as_rules_allows_the_same_values(part):
    schema = shut("line", "part", line=LINE, part=part)
    walker = Walker("start: " + (rule := json_rule(lower(schema).schema, SOME_WHITESPACE)))
    values = [{"line": "aé", "part": value} for value in PARTS]
    expected = list(filter(jsonschema.Draft202012Validator(schema).is_valid, values))
    for indent in (None, 2):
        assert [value for value in values if walker.accepts(json.dumps(value, indent=indent))] == expected
    assert rule.startswith("%lark")


def test_openapis_nullable_and_unset_keywords():
    walker = Walker.of_schema(TEXT | {"enum": ["a"], "nullable": True, "items": None, "x-guidance": {"lenient": 1}})
    assert list(map(walker.accepts, ['"a"', "null", '"b"'])) == [True, True, False]


@pytest.mark.parametrize(
    ("part", "keyword", "value"),
    [
        ({"type": "array", "items": TEXT, "uniqueItems": True}, "uniqueItems", ["a"]),
        (TEXT | {"pattern": r"^(a)\1$"}, "pattern", "aa"),
        (TEXT | {"pattern": r"^\d\d:\d\d$", "format": "time"}, "format", "10:30"),
        ({"oneOf": [INT, {"type": "number"}]}, "oneOf", 1.5),
        (INT | {"not": {"multipleOf": 2}}, "not", 3),
        ({"type": "number", "multipleOf": 1 / 3}, "multipleOf", 1),
        ({"$ref": "other.json#/a"}, "$ref", 1),
    ],
)
def test_what_is_not_enforced_is_noted_with_its_path(part, keyword, value):
    schema = shut("a/\n", **{"a/\n": part})
    assert [note[:2] for note in lower(schema).notes if not note.holds] == [('"#/properties/a~1\\n"', keyword)]
    walker = Walker.of_schema(schema)
    assert (walker.accepts(json.dumps({"a/\n": value})), walker.accepts("{}")) == (True, False)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "str"}, 'at "#/properties/a", type must be'),
        ({"pattern": "("}, "a pattern does not parse"),
        ({"$ref": "#/$defs/none"}, "where there is no schema"),
        ({"$ref": "#/properties/a"}, "a reference to itself"),
        (INT | {"minimum": 2, "maximum": 1}, 'no value fits it, at "#/properties/a"'),
    ],
)
def test_a_malformed_schema(part, words):
    with pytest.raises(SchemaError, match=words):
        lower(shut("a", a=part))


def test_the_work_on_a_schema_has_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR_SECONDS", 0.05)
    with pytest.raises(SchemaError, match="seconds to compile"):
        lower({"oneOf": [holding(*(f"k{n}{m}" for m in range(20))) for n in range(128)]})


ZOD = json.loads(pathlib.Path(__file__).with_name("zod_schemas.json").read_text("utf-8"))


@pytest.mark.parametrize("source", ZOD)
def test_what_zod_emits(source):
    """From zod 3.25 with zod-to-json-schema 3.25, and from zod 4.6's toJSONSchema."""
    assert lost(ZOD[source]) == []
    assert_sound(ZOD[source], count=3)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None" = None


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: list[Cat] = Field([], max_length=1)


class Point(NamedTuple):
    x: int
    y: bool = False


Colour = enum.Enum("Colour", {"RED": "red", "ONE": 1})
TYPES = [
    Annotated[Cat | Dog, Field(discriminator="kind")],
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, pydantic.AwareDatetime),
    *(uuid.UUID, pydantic.UUID4, pydantic.UUID7, pathlib.Path, pydantic.AnyUrl, pydantic.SecretStr, bytes),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Interface, pydantic.IPvAnyAddress),
    *(
        set[Colour],
        frozenset[bool],
        tuple[int, str],
        tuple[int, ...],
        tuple[()],
        Point,
        Colour,
        Any,
        pydantic.JsonValue,
    ),
    *(dict[str, int], dict[Literal["a", "b"], None], dict[pydantic.UUID4, None], pydantic.Base64Bytes),
    dict[pydantic.constr(pattern="^a[0-9]+$", max_length=4), bool],
    *(pydantic.conint(gt=0, le=2**63 - 1, multiple_of=7), pydantic.confloat(ge=-1, lt=1), pydantic.PositiveFloat),
    pydantic.conlist(int | None, min_length=1, max_length=2),
    Annotated[fractions.Fraction, Field()],
    Annotated[
        pydantic.condecimal(max_digits=5, decimal_places=2), pydantic.WithJsonSchema(TEXT | {"pattern": DECIMAL})
    ],
    Annotated[decimal.Decimal, pydantic.WithJsonSchema(TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"})],
]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: str(kind)[-40:])
def test_pydantic_takes_what_its_schemas_allow(kind):
    model = pydantic.create_model("Reply", value=(kind, ...))
    for schema in (model.model_json_schema(), to_strict_json_schema(model)):
        assert lost(schema) == []
        for text in Walker.of_schema(schema).texts(5, longest=3000):
            model.model_validate_json(text)

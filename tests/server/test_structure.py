"""Every constrained output that ends normally is valid, whatever the model would rather say."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight import LLM, SamplingParams, StructuredOutputsParams
from support.chats import WEATHER_SCHEMA, completion

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -20, "maximum": 300},
    {"type": "string", "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"enum": ["é", 1.5, None]},
]
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        inner.map(lambda item: {"type": "array", "items": item, "minItems": 1, "maxItems": 2}),
        st.lists(inner, min_size=2, max_size=2).map(lambda items: {"anyOf": items}),
        st.dictionaries(st.sampled_from(["a", "北", 'q"']), inner).map(
            lambda own: {"type": "object", "properties": own, "required": list(own)[:1], "additionalProperties": False}
        ),
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


@settings(max_examples=40)
@given(schema=SCHEMAS, seed=st.integers(0, 1000))
def test_json_follows_its_schema(llm, schema, seed):
    params = SamplingParams(n=3, seed=seed, max_tokens=600, structured_outputs=StructuredOutputsParams(json=schema))
    for choice in llm.generate("x", params, use_tqdm=False)[0].outputs:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"[0-9]{3}-é+!", r"\d{3}-é+!"),
        ("choice", ["yes", "yes, 北京", 'no "way"'], r'yes|yes, 北京|no "way"'),
        ("grammar", 'root ::= "(" [ab] ("," [ab])? ")"', r"\([ab](,[ab])?\)"),
        ("grammar", 'start: "x" DIGIT\nDIGIT: /[0-3]/', r"x[0-3]"),
        ("json", json.dumps(LEAVES[0]), "true|false"),
    ],
)
def test_each_kind_under_both_spellings(actor, kind, value, pattern):
    actor.say([])
    for seed, fields in enumerate([{"structured_outputs": {kind: value}}, {f"guided_{kind}": value}] * 2):
        text, finish = completion(actor, seed=seed, **fields)
        assert re.fullmatch(pattern, text)
        assert finish == "stop"


def test_json_object(actor):
    actor.say('{"a": [1]} and more')
    assert completion(actor, response_format={"type": "json_object"}) == ('{"a": [1]}', "stop")


def test_a_model_that_prefers_spaces_still_closes_its_object(actor):
    actor.say(" " * 300, end="")
    text, finish = completion(actor, guided_json=WEATHER_SCHEMA, max_tokens=300)
    jsonschema.validate(json.loads(text), WEATHER_SCHEMA)
    assert finish == "stop"

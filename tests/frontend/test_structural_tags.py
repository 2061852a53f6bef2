"""A structural tag allows the texts that XGrammar's documentation gives its formats."""

import pytest

from firstlight import StructuredOutputsParams
from firstlight.errors import RequestError
from firstlight.frontend.grammars.structural_tags import TagGrammar
from firstlight.frontend.parsers.lark import LarkBuilder
from firstlight.frontend.patterns.conversions import gbnf_as_lark
from support.walks import Walker, special_token

CITY = {"type": "object", "properties": {"c": {"enum": ["x"]}}, "required": ["c"], "additionalProperties": False}


def form(kind, **fields):
    return {"type": kind, **fields}


def tag(begin, content, end):
    return form("tag", begin=begin, content=content, end=end)


def grammar(given):
    def source_of(own):
        return f"start: /{own.regex}/" if own.regex else gbnf_as_lark(own.grammar, special_token)

    structure = StructuredOutputsParams(structural_tag={"format": given} if "type" in given else given)
    return TagGrammar(LarkBuilder(special_token), structure, source_of, special_token).grammar()


TEXT, JSON, DIGIT = form("any_text"), form("json_schema", json_schema=CITY), form("regex", pattern="[0-9]")
TAGS = {"tags": [tag("<f=a>", JSON, "</f>"), tag("<f=b>", DIGIT, "</f>")]}
A, B, TRIGGERED = '<f=a>{"c":"x"}</f>', "<f=b>1</f>", form("triggered_tags", triggers=["<f="], **TAGS)
CALL, CALL_END = form("token", token="<call>"), form("token", token=258)


@pytest.mark.parametrize(
    ("given", "good", "bad"),
    [
        (
            {"structures": [{"begin": "<f=a>", "schema": CITY, "end": "</f>"}], "triggers": ["<f"]},
            ["", "a < b <", f"one {A} two{A}"],
            ["<f=a>{}</f>", "<fx", '<f=a>{"c":"x"}'],
        ),
        (
            {"structures": [{"begin": "<call>\n", "schema": CITY, "end": "\n</call>"}], "triggers": ["<call>"]},
            ['a<call>\n{"c": "x"}\n</call>b'],
            ["a<call>b"],
        ),
        (TRIGGERED | {"excludes": ["no"]}, ["", f"x{B}y{A}"], ["<f=b>x</f>", "oh no"]),
        (TRIGGERED | {"at_least_one": True}, [A, f"{A}x{B}y"], ["", "x", f"x{A}"]),
        (TRIGGERED | {"stop_after_first": True}, ["x", f"x{B}"], [f"{B}x", A + B]),
        (TRIGGERED | {"at_least_one": True, "stop_after_first": True}, [B], ["", B + B]),
        (tag("<t>", TRIGGERED, "</t>"), [f"<t>x{A}y</t>", "<t></t>"], [f"<t>{A}", "<t></t></t>"]),
        (form("tags_with_separator", separator=",", **TAGS), ["", A, f"{A},{B},{B}"], [A + B, f"{A},", "x"]),
        (
            form("sequence", elements=[tag("<t>", TEXT, ["</t>", "\n\n"]), JSON]),
            ['<t>a </ b</t>{"c":"x"}', '<t>\n\n{"c":"x"}'],
            ['<t>a</t>b</t>{"c":"x"}', "<t>a</t>"],
        ),
        (form("sequence", elements=[TEXT | {"max_chars": 3}, tag("[", DIGIT, "]")]), ["abc[1]"], ["abcd[1]", "a"]),
        (form("or", elements=[DIGIT, form("const_string", value='a"/\n')]), ["1", 'a"/\n'], ["a"]),
        (form("repeat", min=2, max=3, content=DIGIT), ["12", "123"], ["1", "1234"]),
        (form("sequence", elements=[form("optional", content=CALL), form("plus", content=DIGIT)]), ["<call>12"], [""]),
        (form("star", content=form("grammar", grammar='root ::= "(" root? ")"')), ["", "(())()"], ["(()"]),
        (form("dispatch", rules=[["#", DIGIT]]), ["a#1b#2"], ["a#b"]),
        (tag(CALL, form("any_tokens", max_tokens=2), CALL_END), ["<call>ab</call>"], ["<call>abc</call>"]),
        (form("exclude_token", exclude_tokens=["<call>"]), ["a"], ["<call>", "ab"]),
        (form("token_dispatch", rules=[["<call>", DIGIT]]), ["a<call>1b"], ["<call>b"]),
        (
            form("token_triggered_tags", trigger_tokens=[257], tags=[tag(CALL, DIGIT, CALL_END)], at_least_one=True),
            ["<call>1</call>a<call>2</call>"],
            ["a", "<call>a"],
        ),
        (
            tag("<f>", JSON | {"style": "qwen_xml"}, "</f>"),
            ["<f>\n<parameter=c>\nx\n</parameter>\n</f>"],
            ["<f>\n<parameter=c>\ny\n</parameter>\n</f>"],
        ),
        (JSON | {"style": "glm_xml"}, ["<arg_key>c</arg_key><arg_value>x</arg_value>"], ['{"c":"x"}']),
    ],
)
def test_formats(given, good, bad):
    walker = Walker(grammar(given))
    assert [text for text in good + bad if walker.accepts(text)] == good


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"triggers": ["<f"]}, "needs a format"),
        (form("nonsense"), "nonsense"),
        (TRIGGERED | {"triggers": ["<g"]}, "has no trigger"),
        (TRIGGERED | {"tags": []}, "is empty"),
        (JSON | {"style": "other"}, "the style"),
        (form("token", token="two words"), "not one token"),
    ],
)
def test_a_faulty_tag(given, words):
    with pytest.raises(RequestError, match=words):
        grammar(given)


def test_a_tag_inside_another_needs_no_type():
    untyped = [{key: value for key, value in own.items() if key != "type"} for own in TAGS["tags"]]
    assert Walker(grammar(TRIGGERED | {"tags": untyped})).accepts(B)

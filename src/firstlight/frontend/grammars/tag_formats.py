"""The formats that a structural tag is made of, under XGrammar's names."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Format(msgspec.Struct, tag_field="type"):
    pass


class ConstString(_Format, tag="const_string"):
    value: str


class JsonSchema(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | str | bool
    style: str = "json"
    max_whitespace_cnt: Count | None = None
    excludes: list[str] = []


class QwenXmlParameter(_Format, tag="qwen_xml_parameter"):
    json_schema: dict[str, Any] | bool


class AnyText(_Format, tag="any_text"):
    excludes: list[str] = []
    max_tokens: Count | None = None
    max_chars: Count | None = None


class Token(_Format, tag="token"):
    token: int | str


class ExcludeToken(_Format, tag="exclude_token"):
    exclude_tokens: list[int | str] = []


class AnyTokens(_Format, tag="any_tokens"):
    exclude_tokens: list[int | str] = []
    max_tokens: Count | None = None


class Grammar(_Format, tag="grammar"):
    grammar: str


class Regex(_Format, tag="regex"):
    pattern: str


class Sequence(_Format, tag="sequence"):
    elements: list[Format]


class Or(_Format, tag="or"):
    elements: list[Format]


class Repeat(_Format, tag="repeat"):
    content: Format
    min: Count = 0
    max: int = -1  # no limit


class Optional(Repeat, tag="optional"):
    max: int = 1


class Plus(Repeat, tag="plus"):
    min: Count = 1


class Star(Repeat, tag="star"):
    pass


class Tag(_Format, tag="tag"):
    begin: str | Token
    content: Format
    end: str | list[str] | Token


class TriggeredTags(_Format, tag="triggered_tags"):
    triggers: list[str]
    tags: list[Tag]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: list[str] = []


class TokenTriggeredTags(_Format, tag="token_triggered_tags"):
    trigger_tokens: list[int | str]
    tags: list[Tag]
    exclude_tokens: list[int | str] = []
    at_least_one: bool = False
    stop_after_first: bool = False


class TagsWithSeparator(_Format, tag="tags_with_separator"):
    tags: list[Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


class Dispatch(_Format, tag="dispatch"):
    rules: list[tuple[str, Format]]
    loop: bool = True
    excludes: list[str] = []


class TokenDispatch(_Format, tag="token_dispatch"):
    rules: list[tuple[int | str, Format]]
    loop: bool = True
    exclude_tokens: list[int | str] = []


_Leaf = ConstString | JsonSchema | QwenXmlParameter | AnyText | Token | ExcludeToken | AnyTokens | Grammar | Regex
_Tagged = Tag | TriggeredTags | TokenTriggeredTags | TagsWithSeparator | Dispatch | TokenDispatch
Format = _Leaf | _Tagged | Sequence | Or | Repeat | Optional | Plus | Star


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: dict[str, Any] | str | None = None


class _StructuralTag(msgspec.Struct):
    """It has a `format`, or in the older form the other two."""

    format: Format | None = None
    structures: list[_Structure] | None = None
    triggers: list[str] | None = None


def read(text: str) -> Format:
    own = msgspec.json.decode(text, type=_StructuralTag)
    if own.format is not None:
        return own.format
    if own.structures is None or own.triggers is None:
        raise ValueError("it needs a format, or structures and triggers")
    tags = [Tag(item.begin, JsonSchema(item.schema or {}), item.end) for item in own.structures]
    return TriggeredTags(own.triggers, tags)

"""Structural tags, in vLLM's older form and in XGrammar's: free text with constrained parts, as one grammar."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from firstlight.config import limits
from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError
from firstlight.frontend.grammars import tag_formats as formats
from firstlight.frontend.json_grammar import answer_schema, spacing_of
from firstlight.frontend.parsers.formats import TOOL_FORMATS
from firstlight.frontend.parsers.lark import ANYTHING, BLANK, LarkBuilder, without
from firstlight.frontend.schemas.lark_rules import json_rule
from firstlight.frontend.turns import checkpoint

FIELD = "structured_outputs"
STYLES = {  # XGrammar's names for ways of writing arguments, and a format of calls that has each
    "qwen_xml": "qwen3_xml",
    "minimax_xml": "minimax_m2",
    "deepseek_xml": "deepseek_v32",
    "deepseek_v4_1_xml": "deepseek_v41",
    "glm_xml": "glm45",
    "gemma": "gemma4",
}


class _Way(NamedTuple):
    """One way for the reply to go on. A grammar is built from its end, so each part is given the ways after it."""

    head: str  # the literal text that it starts with, if any. Free text before it ends there
    rest: str  # a Lark expression


Ways = list[_Way]
DONE = [_Way("", "")]


def _wrong(problem: str) -> RequestError:
    return RequestError(f"The structural tag cannot be enforced: {problem}.", FIELD)


class TagGrammar:
    """`source_of` converts a regex or a grammar, and `token_id` looks a token up by its text."""

    def __init__(
        self,
        lark: LarkBuilder,
        structure: StructuredOutputsParams,
        source_of: Callable[[StructuredOutputsParams], str],
        token_id: Callable[[str], int | None],
    ) -> None:
        self._lark, self._structure, self._source_of, self._token_id = lark, structure, source_of, token_id

    def grammar(self) -> str:
        given = self._structure.structural_tag
        try:
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            limits.check_limit(len(text), limits.GRAMMAR_BYTES, "bytes of schema or grammar", FIELD)
            return self._lark.grammar(self._rule(self._ways(formats.read(text), DONE)))
        except RequestError:
            raise
        except (msgspec.MsgspecError, ValueError, TypeError, RecursionError) as error:
            raise _wrong(f"{error!s:.300}") from error

    def _rule(self, ways: Ways) -> str:
        options = dict.fromkeys(f"{self._lark.marker(way.head)} {way.rest}".strip() or '""' for way in ways)
        return self._lark.rule(" | ".join(options))

    def _then(self, expression: str, after: Ways) -> Ways:
        return [_Way("", f"{expression} {self._rule(after)}")]

    def _id(self, token: int | str) -> int:
        if (found := token if isinstance(token, int) else self._token_id(token)) is None:
            raise _wrong(f"{token!r:.100} is not one token of this model")
        return found

    def _other_token(self, excluded: list[int | str], after: Ways = DONE) -> str:
        ends = [token for way in after if (token := self._token_id(way.head)) is not None]
        ids = dict.fromkeys(map(self._id, [*excluded, *ends]))
        return f"<[^{','.join(map(str, ids))}]>" if ids else "<[*]>"

    def _mark(self, mark: str | formats.Token, after: Ways) -> Ways:
        if isinstance(mark, formats.Token):
            return self._then(f"<[{self._id(mark.token)}]>", after)
        if after is DONE or not mark:
            return [_Way(mark, "")] if mark else after
        return [_Way(mark, self._rule(after))]

    def _text(self, excluded: list[str], after: Ways, most: int | None = None, cuts: bool = True) -> str:
        """Free text, and what follows it. With `cuts`, the first text that can follow ends it."""
        stops = list(filter(None, dict.fromkeys([*excluded, *(way.head for way in after if cuts)])))
        text = without(*stops) if stops else ANYTHING
        text = self._lark.terminal(text if most is None else f"{text} & /(?s:.){{0,{most}}}/")
        options = (f"{self._lark.text_before(text, way.head) if way.head else text} {way.rest}" for way in after)
        return self._lark.rule(" | ".join(options))

    def _tags(self, tags: list[formats.Tag], after: Ways = DONE) -> Ways:
        if not tags:
            raise _wrong("a list of tags is empty")
        return [way for tag in tags for way in self._ways(tag, after)]

    def _dispatch(self, triggers: list[str], ways: Ways, loops: bool, after: Ways) -> str:
        """Free text, in which each trigger has to begin one of the ways."""
        step = self._text([*triggers, *(way.head for way in after)], ways, cuts=False)
        ending = self._text(triggers, after)
        return f"{step}* {ending}" if loops else f"({step} {self._rule(after)} | {ending})"

    def _triggered(self, form: formats.TriggeredTags, after: Ways) -> Ways:
        for tag in form.tags:
            if not isinstance(tag.begin, str) or not tag.begin.startswith(tuple(filter(None, form.triggers))):
                raise _wrong(f"the tag that begins with {tag.begin!r:.100} has no trigger that starts it")
        if form.at_least_one and form.stop_after_first:
            return self._tags(form.tags, after)
        free = self._dispatch(form.triggers + form.excludes, self._tags(form.tags), not form.stop_after_first, after)
        return self._tags(form.tags, [_Way("", free)]) if form.at_least_one else [_Way("", free)]

    def _token_dispatch(self, excluded: list[int | str], ways: Ways, loops: bool, after: Ways) -> Ways:
        free, step = f"{self._other_token(excluded, after)}*", self._rule(ways)
        return self._then(f"({free} {step})* {free}" if loops else f"{free} {step}?", after)

    def _repeated(self, content: Any, least: int, most: int | None, after: Ways, separator: str = "") -> Ways:
        """`content(rest)` gives the ways through one repeat, and then through `rest`."""
        if most is not None and not 0 <= least <= most:
            raise _wrong("a repeat's min and max are out of order")
        first = content(after) if most == 1 else content(DONE) if most != 0 else []
        if first and most != 1:
            counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            more = self._lark.rule(f"({self._lark.marker(separator)} {self._rule(first)}){counts} {self._rule(after)}")
            first = [_Way(way.head, f"{way.rest} {more}") for way in first]
        return first if least else first + after

    def _json(self, form: formats.JsonSchema) -> str:
        if form.excludes:
            raise _wrong("a json_schema has excludes")
        if form.style != "json" and form.style not in STYLES:
            raise _wrong(f"the style {form.style!r:.40} is not one of json, {', '.join(STYLES)}")
        given = form.json_schema
        schema = answer_schema({"allOf": [given]} if isinstance(given, bool) else given, self._structure)
        if form.style != "json":
            arguments = TOOL_FORMATS[STYLES[form.style]].syntax.arguments_rule(self._lark, schema)
            return f"{BLANK * (form.style != 'gemma')} {arguments}"
        spacing, most = spacing_of(self._structure), form.max_whitespace_cnt
        if most is not None:
            spacing = {"whitespace_pattern": rf"[ \t\n]{{1,{most}}}"} if most else {"whitespace_flexible": False}
        return self._lark.rule(json_rule(schema, spacing))

    def _ways(self, form: formats.Format, after: Ways) -> Ways:
        """Those through a format, and then through what comes `after` it."""
        checkpoint()
        match form:
            case formats.ConstString():
                return self._mark(form.value, after)
            case formats.Token():
                return self._mark(form, after)
            case formats.Tag():
                ends = form.end if isinstance(form.end, list) else [form.end]
                closing = [way for end in ends or [""] for way in self._mark(end, after)]
                return self._mark(form.begin, self._ways(form.content, closing))
            case formats.AnyText(max_tokens=None):
                return [_Way("", self._text(form.excludes, after, form.max_chars))]
            case formats.AnyText():
                raise _wrong("an any_text has max_tokens. Use max_chars, or any_tokens")
            case formats.JsonSchema():
                return self._then(self._json(form), after)
            case formats.QwenXmlParameter():
                return self._ways(formats.JsonSchema(form.json_schema, "qwen_xml"), after)
            case formats.Regex():
                return self._then(
                    self._lark.nested(self._source_of(StructuredOutputsParams(regex=form.pattern))), after
                )
            case formats.Grammar():
                source = self._source_of(StructuredOutputsParams(grammar=form.grammar))
                return self._then(self._lark.nested(source), after)
            case formats.Sequence():
                for element in reversed(form.elements):
                    after = self._ways(element, after)
                return after
            case formats.Or(elements=[]):
                raise _wrong("an or has no elements")
            case formats.Or():
                return list(dict.fromkeys(way for element in form.elements for way in self._ways(element, after)))
            case formats.Repeat():
                most = None if form.max == -1 else form.max
                return self._repeated(lambda rest: self._ways(form.content, rest), form.min, most, after)
            case formats.TagsWithSeparator():
                counts = int(form.at_least_one), 1 if form.stop_after_first else None
                return self._repeated(lambda rest: self._tags(form.tags, rest), *counts, after, form.separator)
            case formats.TriggeredTags():
                return self._triggered(form, after)
            case formats.Dispatch():
                ways = self._tags([formats.Tag(trigger, content, "") for trigger, content in form.rules])
                return [_Way("", self._dispatch([way.head for way in ways] + form.excludes, ways, form.loop, after))]
            case formats.ExcludeToken():
                return self._then(self._other_token(form.exclude_tokens), after)
            case formats.AnyTokens():
                count = "*" if form.max_tokens is None else f"{{0,{form.max_tokens}}}"
                return self._then(self._other_token(form.exclude_tokens, after) + count, after)
            case formats.TokenTriggeredTags():
                excluded, loops = form.trigger_tokens + form.exclude_tokens, not form.stop_after_first
                free = self._token_dispatch(excluded, self._tags(form.tags), loops, after)
                return self._tags(form.tags, free if loops else after) if form.at_least_one else free
            case formats.TokenDispatch():
                ways = self._tags([formats.Tag(formats.Token(token), content, "") for token, content in form.rules])
                excluded = [token for token, _ in form.rules] + form.exclude_tokens
                return self._token_dispatch(excluded, ways, form.loop, after)

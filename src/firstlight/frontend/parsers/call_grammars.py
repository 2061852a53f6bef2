"""Grammars that force calls, or hold those that the model opens to their schemas."""

import dataclasses

from firstlight.frontend.parsers.formats import FORCED_LIST, ToolFormat
from firstlight.frontend.parsers.json_calls import CALL_START
from firstlight.frontend.parsers.lark import LarkBuilder
from firstlight.frontend.parsers.tools import Tool


def all_strict(tools: list[Tool]) -> list[Tool]:
    return [dataclasses.replace(tool, strict=True) for tool in tools]


def _any_call(lark: LarkBuilder, form: ToolFormat, tools: list[Tool]) -> str:
    return lark.rule(" | ".join(form.syntax.rule(lark, tool) for tool in tools))


def arguments_grammar(lark: LarkBuilder, tool: Tool) -> str:
    return lark.grammar(lark.json(tool.schema))


def required_grammar(lark: LarkBuilder, tools: list[Tool], parallel: bool) -> str:
    call = _any_call(lark, FORCED_LIST, all_strict(tools))
    more = f'(", " {call})*' if parallel else ""
    return lark.grammar(f'"[" {call} {more} "]"')


def strict_grammar(lark: LarkBuilder, tools: list[Tool], form: ToolFormat) -> tuple[str, str]:
    """For calls that the model opens itself: the text that gives one away, and the grammar of what follows."""
    blank = r"/[ \n]{0,2}/ " if form.opener else ""
    return form.opener or CALL_START, lark.grammar(blank + _any_call(lark, form, tools))

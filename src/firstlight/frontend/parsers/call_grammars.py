"""Grammars that force calls, or hold those that the model opens to their schemas."""

from firstlight.frontend.parsers.formats import FORCED_LIST
from firstlight.frontend.parsers.json_calls import CALL_START
from firstlight.frontend.parsers.lark import BLANK, LarkBuilder
from firstlight.frontend.parsers.tool_format import ToolFormat
from firstlight.frontend.parsers.tools import Tool


def _any_call(lark: LarkBuilder, form: ToolFormat, tools: list[Tool]) -> str:
    return lark.rule(" | ".join(form.syntax.rule(lark, tool) for tool in tools))


def arguments_grammar(lark: LarkBuilder, tool: Tool) -> str:
    return lark.grammar(lark.json(tool.schema))


def required_grammar(lark: LarkBuilder, tools: list[Tool], parallel: bool) -> str:
    call = _any_call(lark, FORCED_LIST, tools)
    more = f'(", " {call})*' if parallel else ""
    return lark.grammar(f'"[" {call} {more} "]"')


def _trigger(form: ToolFormat) -> str:
    return form.opener or form.bracket or CALL_START


def _after_opener(lark: LarkBuilder, form: ToolFormat, tools: list[Tool], may_be_text: bool = True) -> str:
    """The grammar lets go once it is satisfied, so it runs to the closer wherever more could come before that."""
    call, blank = _any_call(lark, form, tools), BLANK if form.opener else ""
    if form.ends_reply:
        return f"{blank} {call} {blank} {lark.marker(form.closer)}"
    if not form.group:  # a last blank allows the token with which models end a call, such as `"}}\n`
        return f"{blank} {call} {lark.marker(form.closer) if form.syntax.needs_closer else blank}"
    separator, end = (lark.marker(text.strip()) for text in (form.group.separator, form.group.end))
    start = lark.marker(form.bracket) if form.opener else ""  # with no opener, the bracket was the trigger
    between, before_end = (f'{separator} " "?', "") if separator else (BLANK, BLANK)
    calls = f"{blank} {start} {call} ({between} {call})* {before_end} {end} {lark.marker(form.closer)}"
    return " | ".join(filter(None, [calls, form.syntax.other_text(lark, tools) if may_be_text else None]))


def strict_grammars(lark: LarkBuilder, tools: list[Tool], form: ToolFormat) -> dict[str, str]:
    """For calls that the model opens itself: each text that gives one away, and the grammar of what follows."""
    rules: dict[str, list[str]] = {}
    for spelling in form.spellings:
        rules.setdefault(_trigger(spelling), []).append(_after_opener(lark, spelling, tools))
    return {trigger: lark.grammar(" | ".join(options)) for trigger, options in rules.items()}


def calls_grammar(lark: LarkBuilder, tools: list[Tool], form: ToolFormat) -> str:
    """A reply of nothing but calls, in the model's own format."""
    calls = f"{lark.marker(_trigger(form))} {_after_opener(lark, form, tools, may_be_text=False)}"
    if form.group or form.ends_reply:
        return lark.grammar(calls)
    ending = "" if form.syntax.needs_closer or not form.closer else f"{BLANK} {lark.marker(form.closer)}"
    return lark.grammar(f"""({calls} {ending} {BLANK if form.opener else '"; "?'})+""")

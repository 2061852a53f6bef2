"""Finds out what a chat template can show, by rendering short conversations and looking for their parts."""

import datetime
import functools
import json
import re
from dataclasses import replace
from typing import Any

from firstlight.errors import RequestError
from firstlight.frontend import history, jinja
from firstlight.frontend.history import Needs
from firstlight.frontend.messages import Message

SYSTEM, TOOL, VALUE, OTHER_VALUE, RESULT = (
    "sample_system",
    "sample_tool",
    "sample_value",
    "other_value",
    "sample_result",
)
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "Any.", "parameters": PARAMETERS}}]
USER, ANSWER = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}
SHAPES = (Needs(), Needs(arguments="text"), Needs(null_content=True), Needs(arguments="text", null_content=True))


def unusual_variables(source: str, tools: history.Definitions | None) -> dict[str, str]:
    """FireFunction's template fails without these two, which it adds to its text."""
    variables = {}
    if re.search(r"\+ functions\b", source):
        variables["functions"] = json.dumps(tools or [], ensure_ascii=False, indent=4, default=str)
    if re.search(r"\+ datetime\b", source):  # without the time of day, which would change every prompt's start
        variables["datetime"] = datetime.datetime.now().astimezone().strftime("%b %d %Y")
    return variables


def _loop(*values: str, text: str = "", id_stem: str = "sampleid", cut: bool = False) -> list[Message]:
    calls: list[Message] = [
        {
            "id": f"{id_stem}{place}",
            "type": "function",
            "function": {"name": TOOL, "arguments": json.dumps({"key": value})[:-2] if cut else {"key": value}},
        }
        for place, value in enumerate(values)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in calls]
    return [USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


class _Trials:
    def __init__(self, source: str, with_tools: bool) -> None:
        self._source, self._tools = source, TOOLS if with_tools else None

    def text(self, needs: Needs, messages: list[Message]) -> str:
        """Nothing, if the template refuses them."""
        messages, tools = history.fit(self._source, needs, None, messages, self._tools)
        variables: dict[str, Any] = {"messages": messages, "tools": tools, "documents": None}
        variables |= unusual_variables(self._source, tools)
        try:
            return jinja.render(
                self._source, variables | {"add_generation_prompt": True, "bos_token": "", "eos_token": ""}
            )
        except RequestError:  # the request ran out of time, which says nothing of the template
            raise
        except Exception:  # a template is a program, and fails as any can
            return ""

    def first(self, options: list[Needs], messages: list[Message], *parts: str) -> Needs | None:
        """The first of the options with which the template shows every part."""
        return next((needs for needs in options if all(part in self.text(needs, messages) for part in parts)), None)


def _for_calls(trials: _Trials) -> Needs:
    """The least change that shows a call and its result, and then what more each harder case takes."""
    shapes = [*SHAPES, Needs(calls="in_text")]
    for_results: list[dict[str, bool]] = [{}, {"named_results": True}, {"results_in_user_turn": True}]
    shapes = [_changed(shape, fields) for fields in for_results for shape in shapes]
    needs = trials.first(shapes, loop := _loop(VALUE), VALUE, RESULT)
    if needs is None or needs.calls == "in_text":
        return needs or Needs()
    text, with_null = trials.text(needs, loop), trials.text(replace(needs, null_content=True), loop)
    if VALUE in with_null and len(with_null) < len(text):  # empty content made an empty turn
        needs = replace(needs, null_content=True)
    as_text = replace(needs, arguments="text")
    if repr({"key": VALUE}) in text and json.dumps({"key": VALUE}) in trials.text(as_text, loop):
        needs = as_text
    for change, messages, part in (
        ([{"arguments": "object"}], _loop(VALUE, cut=True), VALUE),
        ([{"short_ids": True}], _loop(VALUE, id_stem="chatcmpl-tool-"), VALUE),
        ([{"calls": "one_a_message"}], _loop(VALUE, OTHER_VALUE), OTHER_VALUE),
        ([{"text_with_calls": way} for way in ("holds_them", "as_reasoning")], _loop(VALUE, text="Text"), VALUE),
    ):
        needs = trials.first([needs, *(_changed(needs, fields) for fields in change)], messages, part) or needs
    return needs


def _changed(needs: Needs, fields: Any) -> Needs:
    return replace(needs, **fields)


@functools.lru_cache(maxsize=32)
def needs_of(source: str, with_tools: bool) -> Needs:
    trials, system = _Trials(source, with_tools), {"role": "system", "content": SYSTEM}
    if USER["content"] not in trials.text(Needs(), [USER]):
        if with_tools and USER["content"] in _Trials(source, with_tools=False).text(Needs(), [USER]):
            return replace(needs_of(source, False), tools="described")
        # It needs variables of its own, so only its words can tell.
        calls, tools = "tool_calls" in source, "tools" in source
        return Needs(calls="listed" if calls else "in_text", tools="variable" if tools else "described")
    needs = _for_calls(trials)
    if SYSTEM not in trials.text(needs, [system, USER, ANSWER, USER]):
        needs = replace(needs, system="in_user_turn")
    elif SYSTEM not in trials.text(needs, [USER, ANSWER, system, USER]):
        needs = replace(needs, system="first")
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": VALUE}]}
    text = trials.text(needs, [USER, thought, USER])
    if VALUE in text and repr(VALUE) not in text and json.dumps(VALUE) not in text:  # and not the list, printed
        needs = replace(needs, thinking_parts=True)
    if with_tools:
        places = [needs, replace(needs, tools="in_system_message")]
        needs = trials.first(places, [system, USER], TOOL) or replace(needs, tools="described")
    return needs

"""Fits a conversation to its chat template, where the template would refuse part of it or drop it in silence."""

import json
from collections.abc import Iterator
from typing import Any

from firstlight.frontend.messages import Message
from firstlight.frontend.parsers.formats import HARMONY, TOOL_FORMATS, ToolFormat, detect_tool_format
from firstlight.frontend.turns import checkpoint

Definitions = list[dict[str, Any]]
SYSTEM_ROLES = ("system", "developer")


def describe_tools(messages: list[Message], definitions: Definitions, form: ToolFormat) -> list[Message]:
    """Tell the model of its tools, for a chat template that has no place for them."""
    listed = "\n".join(json.dumps(definition["function"], ensure_ascii=False) for definition in definitions)
    text = f"You can call these functions:\n{listed}\nWrite a call as {form.write('NAME', {'KEY': 'VALUE'})}"
    if messages[0]["role"] in SYSTEM_ROLES and isinstance(messages[0]["content"], str):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def spell_out_calls(message: Message, form: ToolFormat) -> Message:
    """Move a message's calls into its text, for a chat template that has no place for them."""
    checkpoint()
    functions = [call["function"] for call in message.get("tool_calls", ())]
    lines = [form.write(function["name"], function["arguments"]) for function in functions]
    if isinstance(message["content"], list):
        return message | {"content": [*message["content"], *lines]}
    return message | {"content": "\n".join(filter(None, [message["content"], *lines]))}


def merge_system_messages(messages: list[Message]) -> list[Message]:
    """For a chat template that reads a system message only in first place."""

    def moves(message: Message) -> bool:
        return message["role"] in SYSTEM_ROLES and isinstance(message["content"], str)

    text = "\n\n".join(message["content"] for message in messages if moves(message))
    return [{"role": "system", "content": text}] * bool(text) + [message for message in messages if not moves(message)]


def _with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the tool results that follow it if it has calls."""
    at = 0
    while at < len(messages):
        end = at + 1
        while "tool_calls" in messages[at] and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        yield messages[at], messages[at + 1 : end]
        at = end


def _pair_up(calls: list[Message], results: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each call with its results: by id, and failing that in order."""
    pairs: list[tuple[Message, list[Message]]] = [(call, []) for call in calls]
    by_id = {str(call.get("id")): own for call, own in pairs}
    unique = len(by_id) == len(pairs)
    for place, result in enumerate(results):
        in_order = pairs[min(place, len(pairs) - 1)][1]
        (by_id.get(str(result.get("tool_call_id")), in_order) if unique else in_order).append(result)
    return pairs


def _text_as_reasoning(message: Message) -> Message:
    """For a format that has no place for text before a call."""
    if not isinstance(message["content"], str):
        return message
    text = "\n\n".join(str(part) for part in (message.get("reasoning"), message["content"]) if part)
    return message | {"content": ""} | ({"reasoning": text, "reasoning_content": text} if text else {})


def _for_harmony(messages: list[Message]) -> Iterator[Message]:
    """Its template reads `thinking`, renders one call a message, and credits a result to the call just before it."""
    for message, results in _with_results(messages):
        own = _text_as_reasoning(message) if "tool_calls" in message else message
        if reasoning := own.get("reasoning"):
            own = own | {"thinking": reasoning}
        if "tool_calls" not in own:
            yield own
        for call, answers in _pair_up(own.get("tool_calls", []), results):
            yield own | {"tool_calls": [call]}
            yield from answers
            own = {"role": own["role"], "content": ""}


def _for_gemma(messages: list[Message], reads_tool_role: bool) -> Iterator[Message]:
    """Calls and their results lie inside the model's turn, which has to stay open for the model to go on.

    The template would put a call's text after the results, and close the turn there.
    """
    groups = list(_with_results(messages))
    last_question = max((place for place, (item, _) in enumerate(groups) if item["role"] == "user"), default=-1)
    for place, (message, results) in enumerate(groups):
        own = _text_as_reasoning(message) if results and place > last_question else message
        if reads_tool_role or not results:
            yield from (own, *results)
            continue
        responses = [
            {"name": call["function"]["name"], "response": answer["content"]}
            for call, answers in _pair_up(own["tool_calls"], results)
            for answer in answers
        ]
        yield own | {"tool_responses": responses}


def _arguments_as_objects(message: Message) -> Message:
    """A call that was cut short comes back with text for arguments, which a template cannot walk key by key."""
    calls = [
        call
        if isinstance(call["function"]["arguments"], dict)
        else call | {"function": call["function"] | {"arguments": {"arguments": call["function"]["arguments"]}}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _described(definition: Any) -> Any:
    function = definition.get("function") if isinstance(definition, dict) else None
    if not isinstance(function, dict):
        return definition
    return definition | {"function": function | {"description": function.get("description") or ""}}


def fit(template: str, messages: list[Message], tools: Definitions | None) -> tuple[list[Message], Definitions | None]:
    form = detect_tool_format(template)
    if form is HARMONY:  # its template fails on a tool without a description
        return list(_for_harmony(messages)), tools and [_described(tool) for tool in tools]
    if form is TOOL_FORMATS["gemma4"]:
        reads_tool_role = "tool_call_id" in template or "tool_responses" not in template
        return list(_for_gemma([_arguments_as_objects(item) for item in messages], reads_tool_role)), tools
    if form is TOOL_FORMATS["qwen3_xml"]:
        return [_arguments_as_objects(item) for item in messages], tools
    return messages, tools

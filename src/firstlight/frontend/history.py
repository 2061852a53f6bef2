"""Fits a conversation to its chat template, where the template would refuse part of it or drop it in silence."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from firstlight.frontend.messages import Message, arguments_text, content_as_sent
from firstlight.frontend.parsers.call_ids import short_id
from firstlight.frontend.parsers.formats import FORCED_LIST, HARMONY, TOOL_FORMATS, detect_tool_format
from firstlight.frontend.parsers.syntax import members
from firstlight.frontend.parsers.tool_format import ToolFormat
from firstlight.frontend.turns import checkpoint

Definitions = list[dict[str, Any]]
SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Needs:
    """What a template needs done to a conversation, if it is to show all of it. `template_needs.py` finds that out."""

    system: Literal["anywhere", "first", "in_user_turn"] = "anywhere"
    tools: Literal["variable", "in_system_message", "described"] = "variable"
    calls: Literal["listed", "one_a_message", "in_text"] = "listed"
    arguments: Literal["either", "object", "text"] = "either"  # with "either", text only for a call that was cut short
    null_content: bool = False  # for a message that has only calls
    text_with_calls: Literal["beside", "holds_them", "as_reasoning"] = "beside"
    results_in_user_turn: bool = False
    named_results: bool = False
    short_ids: bool = False
    thinking_parts: bool = False  # it reads them in a message's content


def _joined(*contents: Any, gap: str = "\n\n") -> Any:
    """Several messages' contents as one. It is a list only if one of them is."""
    kept = [content for content in contents if content]
    if all(isinstance(content, str) for content in kept):
        return gap.join(kept)
    return [part for own in kept for part in (own if isinstance(own, list) else [{"type": "text", "text": own}])]


def _spell_out_calls(message: Message, form: ToolFormat) -> Message:
    """Move a message's calls into its text."""
    written = form.write_all(
        [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    )
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _joined(message["content"], written, gap="\n")}


def _place_system_text(messages: list[Message], in_user_turn: bool) -> list[Message]:
    """Join all system messages at the start."""

    def moves(message: Message) -> bool:
        return message["role"] in SYSTEM_ROLES and isinstance(message["content"], str)

    text = "\n\n".join(message["content"] for message in messages if moves(message))
    rest = [message for message in messages if not moves(message)]
    if text and in_user_turn and rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": _joined(text, rest[0]["content"])}, *rest[1:]]
    return [{"role": "user" if in_user_turn else "system", "content": text}] * bool(text) + rest or messages


def _tools_in_system_message(messages: list[Message], definitions: Definitions) -> list[Message]:
    """Phi-4-mini's template reads them there, as text."""
    functions = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in definitions]
    head: list[Message] = [] if messages[0]["role"] in SYSTEM_ROLES else [{"role": "system", "content": ""}]
    first, *rest = [*head, *messages]
    return [{"tools": json.dumps(functions, ensure_ascii=False, default=str)} | first, *rest]


def _results_as_user_turns(messages: list[Message]) -> Iterator[Message]:
    """Results, and a question right after them, become one turn, since such templates often want roles to alternate."""
    names: dict[str, str] = {}
    held: list[Any] = []
    for message in messages:
        checkpoint()
        if message["role"] == "tool":
            name = names.get(str(message.get("tool_call_id"))) or message.get("name") or "the call"
            held.append(_joined(f"Result of {name}:", message["content"], gap="\n"))
            continue
        if held and message["role"] != "user":
            yield {"role": "user", "content": _joined(*held)}
        yield (
            message | {"content": _joined(*held, message["content"])} if held and message["role"] == "user" else message
        )
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        held = []
    if held:
        yield {"role": "user", "content": _joined(*held)}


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


def _one_call_a_message(messages: list[Message]) -> Iterator[Message]:
    """Each is followed by its result."""
    for message, results in _with_results(messages):
        own = message
        if "tool_calls" not in own:
            yield own
        for call, answers in _pair_up(own.get("tool_calls", []), results):
            yield own | {"tool_calls": [call]}
            yield from answers
            own = {"role": own["role"], "content": ""}


def _with_named_results(messages: list[Message]) -> Iterator[Message]:
    for message, results in _with_results(messages):
        pairs = _pair_up(message.get("tool_calls", []), results)
        names = {id(answer): call["function"]["name"] for call, answers in pairs for answer in answers}
        yield from (message, *({"name": names[id(result)]} | result for result in results))


def _with_short_ids(messages: list[Message]) -> Iterator[Message]:
    """A call with no id gets one from its place, which its results share."""
    for place, (message, results) in enumerate(_with_results(messages)):
        checkpoint()
        calls, ids = list[Message](), dict[int, str]()
        for index, (call, answers) in enumerate(_pair_up(message.get("tool_calls", []), results)):
            calls.append(call | {"id": short_id(str(call.get("id") or f"{place}.{index}"))})
            ids |= {id(answer): calls[-1]["id"] for answer in answers}
        if message["role"] == "tool":  # its call is not just before it
            yield message | {"tool_call_id": short_id(str(message.get("tool_call_id", place)))}
        else:
            yield message | {"tool_calls": calls} if calls else message
        yield from (result | {"tool_call_id": ids[id(result)]} for result in results)


def _for_harmony(message: Message) -> Message:
    """Its template reads `thinking`."""
    own = _text_as_reasoning(message) if "tool_calls" in message else message
    return own | {"thinking": own["reasoning"]} if own.get("reasoning") else own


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


def _with_thinking_parts(message: Message) -> Message:
    content = content_as_sent(message["content"])
    if content is message["content"] or message["role"] not in ("assistant", *SYSTEM_ROLES):
        return message
    return {key: value for key, value in message.items() if not key.startswith("reasoning")} | {"content": content}


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _fit_calls(message: Message, needs: Needs, form: ToolFormat) -> Message:
    checkpoint()
    if "tool_calls" not in message:
        return message
    if needs.calls == "in_text" or (message["content"] and needs.text_with_calls == "holds_them"):
        return _spell_out_calls(message, form)
    if needs.text_with_calls == "as_reasoning":
        message = _text_as_reasoning(message)
    if needs.arguments != "either":
        message = _with_arguments(message, arguments_text if needs.arguments == "text" else members)
    return message | {"content": None} if needs.null_content and not message["content"] else message


def _described(definition: Any) -> Any:
    function = definition.get("function") if isinstance(definition, dict) else None
    if not isinstance(function, dict):
        return definition
    return definition | {"function": function | {"description": function.get("description") or ""}}


def _with_parameters(definition: Any, describes_them: bool) -> Any:
    function = definition.get("function") if isinstance(definition, dict) else None
    schema = function.get("parameters") or {"type": "object"} if isinstance(function, dict) else None
    if function is None or not isinstance(schema, dict) or not isinstance(own := schema.get("properties", {}), dict):
        return definition
    if describes_them:
        own = {name: {"description": ""} | item if isinstance(item, dict) else item for name, item in own.items()}
    return definition | {"function": function | {"parameters": schema | {"properties": own}}}


def fuller_tools(tools: Definitions | None) -> Iterator[Definitions]:
    """The tools with more and more of their optional fields, which some templates take for granted."""
    if tools is None:
        yield (tools := [])
    for describes_parameters in (False, True):
        fuller = [_with_parameters(_described(tool), describes_parameters) for tool in tools]
        if fuller != tools:
            yield (tools := fuller)


def fit(
    template: str, needs: Needs, form: ToolFormat | None, messages: list[Message], tools: Definitions | None
) -> tuple[list[Message], Definitions | None]:
    """`form` is that in which the model's calls are read, if it may differ from the template's."""
    shown = detect_tool_format(template)
    form = form or shown or FORCED_LIST
    later_system = any(message["role"] in SYSTEM_ROLES for message in messages[1:])
    if needs.system == "in_user_turn" or (needs.system == "first" and later_system):
        messages = _place_system_text(messages, needs.system == "in_user_turn")
    if shown is HARMONY:  # its template credits a result to the call just before it, and needs each tool described
        return list(_one_call_a_message(list(map(_for_harmony, messages)))), tools and list(map(_described, tools))
    if shown is TOOL_FORMATS["gemma4"] and needs.calls != "in_text":
        reads_tool_role = "tool_call_id" in template or "tool_responses" not in template
        return list(_for_gemma([_with_arguments(item, members) for item in messages], reads_tool_role)), tools
    if tools and needs.tools == "in_system_message":
        messages = _tools_in_system_message(messages, tools)
    if needs.named_results:
        messages = list(_with_named_results(messages))
    if needs.short_ids or form.ids == "short":
        messages = list(_with_short_ids(messages))
    if needs.calls == "one_a_message":
        messages = list(_one_call_a_message(messages))
    if needs.results_in_user_turn:
        messages = list(_results_as_user_turns(messages))
    if needs.thinking_parts:
        messages = list(map(_with_thinking_parts, messages))
    return [_fit_calls(message, needs, form) for message in messages], tools

"""A chat request's prompt, its constraints, and what to look for in the reply."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError
from firstlight.frontend.constraint import Grammars
from firstlight.frontend.grammar import grammar_of
from firstlight.frontend.messages import normalize
from firstlight.frontend.parsers import tools
from firstlight.frontend.parsers.reasoning import CLOSE, OPEN, Reasoning, reasoning_after
from firstlight.frontend.parsers.reply import ParserConfig
from firstlight.frontend.request import Prompt
from firstlight.server.openai.protocol import ChatBody, NamedChoice
from firstlight.server.service import Service

MARKERS = (OPEN, CLOSE, tools.HERMES.opener, tools.HERMES.closer)


@dataclass(frozen=True)
class Conversation:
    prompt: Prompt
    grammars: Grammars | None
    expected: ParserConfig


def _own_format(service: Service) -> tools.ToolFormat | None:
    chosen = service.settings.tool_call_parser
    return (
        tools.TOOL_FORMATS[chosen] if chosen else tools.detect_tool_format(service.intake.template.source(True) or "")
    )


def _reasons(service: Service) -> bool:
    chosen = service.settings.reasoning_parser
    return chosen != "none" if chosen else OPEN in (service.intake.template.source() or "")


def _variables(body: ChatBody) -> dict[str, Any]:
    variables: dict[str, Any] = {"documents": body.documents} if body.documents else {}
    if body.reasoning_effort:
        variables |= {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    return variables | (body.chat_template_kwargs or {})


def render_prompt(service: Service, body: ChatBody, limited: bool = True) -> Prompt:
    intake, messages, definitions = service.intake, normalize(body.messages), body.tools
    tools.read_tools(definitions or [])
    if body.tool_choice == "none" and service.settings.exclude_tools_when_tool_choice_none:
        definitions = None
    template, style = intake.template.source(bool(definitions)) or "", _own_format(service) or tools.FORCED_LIST
    if "tool_calls" not in template:
        messages = [tools.spell_out_calls(message, style) for message in messages]
    if definitions and "tools" not in template and body.tool_choice != "none":
        messages = tools.describe_tools(messages, definitions, style)
    continues = bool(body.continue_final_message)
    return intake.chat_prompt(
        messages,
        bool(body.add_special_tokens),
        body.truncate_prompt_tokens,
        limited,
        tools=definitions,
        add_generation_prompt=not continues if body.add_generation_prompt is None else body.add_generation_prompt,
        continue_final_message=continues,
        variables=_variables(body),
    )


def _with_tools(
    service: Service, body: ChatBody, grammars: Grammars, expected: ParserConfig
) -> tuple[Grammars, ParserConfig]:
    offered, choice = tools.read_tools(body.tools or []), body.tool_choice or "auto"
    compile_grammar, parallel = service.intake.grammars.compile, body.parallel_tool_calls is not False
    if choice == "none" or (choice == "auto" and not offered):
        return grammars, expected
    if not offered:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    expected = dataclasses.replace(expected, tools=frozenset(tool.name for tool in offered), parallel=parallel)
    if isinstance(choice, NamedChoice):
        named = next((tool for tool in offered if tool.name == choice.function.name), None)
        if named is None:
            raise RequestError(
                f"tool_choice names {choice.function.name!r:.100}, which is not in tools.", "tool_choice"
            )
        answer = compile_grammar(tools.arguments_grammar(named), "tools")
        return dataclasses.replace(grammars, answer=answer), dataclasses.replace(expected, named=named.name)
    if choice == "required":
        answer = compile_grammar(tools.required_grammar(offered, parallel), "tools")
        return dataclasses.replace(grammars, answer=answer), dataclasses.replace(expected, style=tools.FORCED_LIST)
    style = _own_format(service)
    if style is None or not service.settings.enable_auto_tool_choice:
        reason = "it is switched off" if style else "this model's chat template shows no format of calls that is known"
        fix = 'Use "required" or name a function, or start the server with --tool-call-parser.'
        raise RequestError(f'tool_choice "auto" is not available: {reason}. {fix}', "tool_choice")
    trigger, grammar = (
        tools.strict_grammar(offered, style) if grammars.answer or any(tool.strict for tool in offered) else ("", "")
    )
    if grammars.answer and service.intake.tokenizer.token_id(trigger) is None:
        raise RequestError('With this model, structured output needs a tool_choice other than "auto".', "tool_choice")
    call = compile_grammar(grammar, "tools") if grammar else None
    return dataclasses.replace(grammars, trigger=trigger, call=call), dataclasses.replace(expected, style=style)


def prepare(service: Service, body: ChatBody, structure: StructuredOutputsParams | None) -> Conversation:
    prompt = render_prompt(service, body)
    continued = normalize(body.messages[-1:])[0]["content"] if body.continue_final_message else ""
    reasoning = reasoning_after(prompt.text or "", str(continued)) if _reasons(service) else Reasoning.OFF
    answer = service.intake.grammars.compile(grammar_of(structure), "structured_outputs") if structure else None
    grammars, expected = _with_tools(
        service, body, Grammars(answer, reasoning), ParserConfig(reasoning, verbatim=bool(answer))
    )
    return Conversation(prompt, grammars if grammars.answer or grammars.call else None, expected)

"""A chat request's prompt, its constraints, and what to look for in the reply."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError
from firstlight.frontend import history
from firstlight.frontend.grammars.constraint import Grammars
from firstlight.frontend.messages import normalize
from firstlight.frontend.parsers import call_grammars, harmony
from firstlight.frontend.parsers.formats import FORCED_LIST, HARMONY
from firstlight.frontend.parsers.lark import LarkBuilder
from firstlight.frontend.parsers.reasoning import THINK
from firstlight.frontend.parsers.reply import ParserConfig
from firstlight.frontend.parsers.tool_format import IdStyle
from firstlight.frontend.parsers.tools import Tools, read_tools
from firstlight.frontend.request import Prompt
from firstlight.frontend.template_needs import needs_of
from firstlight.server.openai.constraints import NamedChoice
from firstlight.server.openai.protocol import ChatBody
from firstlight.server.service import Service


@dataclass(frozen=True)
class Conversation:
    prompt: Prompt
    grammars: Grammars | None
    parser_config: ParserConfig
    shows_reasoning: bool
    id_style: IdStyle
    earlier_ids: list[str]  # of the conversation's calls


def _variables(service: Service, body: ChatBody) -> dict[str, Any]:
    variables: dict[str, Any] = {"documents": body.documents} if body.documents else {}
    if body.reasoning_effort:
        variables |= {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    variables = service.settings.default_chat_template_kwargs | variables | (body.chat_template_kwargs or {})
    if service.intake.reply_format.tools is HARMONY:
        effort = "none" if variables.get("enable_thinking") is False else variables.get("reasoning_effort")
        variables |= {"reasoning_effort": harmony.EFFORTS.get(str(effort), effort)} if effort else {}
    return variables


def render_prompt(service: Service, body: ChatBody, limited: bool = True) -> Prompt:
    intake, messages, definitions = service.intake, normalize(body.messages), body.tools
    read_tools(definitions or [])
    if body.tool_choice == "none" and service.settings.exclude_tools_when_tool_choice_none:
        definitions = None
    template = intake.template.source(with_tools=True) or ""
    if definitions and body.tool_choice != "none" and needs_of(template, with_tools=True).tools == "described":
        messages = history.describe_tools(messages, definitions, intake.reply_format.tools or FORCED_LIST)
    continues = bool(body.continue_final_message)
    return intake.chat_prompt(
        messages,
        bool(body.add_special_tokens),
        body.truncate_prompt_tokens,
        limited,
        tools=definitions,
        add_generation_prompt=not continues if body.add_generation_prompt is None else body.add_generation_prompt,
        continue_final_message=continues,
        variables=_variables(service, body),
    )


def _callable_tools(service: Service, body: ChatBody) -> Tools:
    """The tools that `tool_choice` leaves."""
    offered, choice = read_tools(body.tools or []), body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not offered):
        return {}
    if not offered:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if isinstance(choice, NamedChoice):
        if (name := choice.function.name) not in offered:
            raise RequestError(f"tool_choice names {name!r:.100}, which is not in tools.", "tool_choice")
        return {name: offered[name]}
    form = service.intake.reply_format.tools
    if choice == "auto" and (form is None or not service.settings.enable_auto_tool_choice):
        reason = "it is switched off" if form else "this model's chat template shows no format of calls that is known"
        fix = 'Use "required" or name a function, or start the server with --tool-call-parser.'
        raise RequestError(f'tool_choice "auto" is not available: {reason}. {fix}', "tool_choice")
    if choice == "auto" and form and (odd := next((name for name in offered if not form.syntax.can_name(name)), None)):
        raise RequestError(
            f"This model cannot call {odd!r:.100}: use only letters, digits, _ and - in a name.", "tools"
        )
    return offered


def _harmony_grammars(
    service: Service, config: ParserConfig, answer: str | None, forced: bool, reasons: bool
) -> Grammars:
    """Headers come between the reasoning and the answer, so one grammar covers the whole reply."""
    compiler, tools = service.intake.grammars, list(config.tools.values())
    if odd := next((tool.name for tool in tools if re.search(r"[\s<]", tool.name)), None):
        raise RequestError(f"This model cannot call {odd!r:.100}: a name must hold no space and no <.", "tools")
    if answer:
        compiler.compile(answer, "structured_outputs")  # so that a fault in it is reported as its own
    elif not forced and not any(tool.strict for tool in tools):
        return Grammars()
    grammar = harmony.grammar(
        LarkBuilder(compiler.special_token),
        config.reasoning,
        reasons=reasons and config.format.reasoning is not None,
        tools=call_grammars.all_strict(tools) if forced else tools,
        forced=forced,
        answer=answer,
    )
    return Grammars(compiler.compile(grammar, "tools" if tools else "structured_outputs"))


def _grammars(service: Service, config: ParserConfig, answer: str | None) -> Grammars:
    compiler, tools, form = service.intake.grammars, list(config.tools.values()), config.format.tools
    lark = LarkBuilder(compiler.special_token)
    matcher = compiler.compile(answer, "structured_outputs") if answer else None
    calls: dict[str, str] = {}
    if config.named is not None:
        matcher = compiler.compile(call_grammars.arguments_grammar(lark, tools[0]), "tools")
    elif form is FORCED_LIST:
        matcher = compiler.compile(call_grammars.required_grammar(lark, tools, config.parallel), "tools")
    elif form and tools and (answer or any(tool.strict for tool in tools)):
        if answer and not form.opener:
            message = 'With this model, structured output needs a tool_choice other than "auto".'
            raise RequestError(message, "tool_choice")
        if answer and service.intake.tokenizer.token_id(form.opener) is None:
            matcher = compiler.compile(call_grammars.answer_or_calls_grammar(lark, tools, form, answer), "tools")
        else:
            calls = call_grammars.strict_grammars(lark, tools, form)
    return Grammars(
        matcher,
        config.reasoning,
        config.format.reasoning or THINK,
        {trigger: compiler.compile(grammar, "tools") for trigger, grammar in calls.items()},
        bool(form and form.ends_reasoning),
    )


def prepare(service: Service, body: ChatBody, structure: StructuredOutputsParams | None) -> Conversation:
    prompt, form, choice = render_prompt(service, body), service.intake.reply_format, body.tool_choice
    continued = normalize(body.messages[-1:])[0]["content"] if body.continue_final_message else ""
    answer = service.intake.grammars.source_of(structure) if structure else None
    if choice == "required" and form.tools is not HARMONY:
        form = dataclasses.replace(form, tools=FORCED_LIST)
    config = dataclasses.replace(
        ParserConfig.after(prompt.text or "", form, str(continued)),
        tools=_callable_tools(service, body),
        named=choice.function.name if isinstance(choice, NamedChoice) else None,
        parallel=body.parallel_tool_calls is not False,
        verbatim=bool(answer),
    )
    shown = body.include_reasoning is not False
    if form.tools is HARMONY:  # its template cannot switch reasoning off, only down
        reasons = _variables(service, body).get("enable_thinking") is not False
        forced = choice == "required" or config.named is not None
        grammars, shown = _harmony_grammars(service, config, answer, forced, reasons), shown and reasons
    else:
        grammars = _grammars(service, config, answer)
    id_style = (service.intake.reply_format.tools or FORCED_LIST).ids
    earlier = [str(call.get("id")) for message in body.messages for call in message.get("tool_calls") or ()]
    constrained = grammars.answer or grammars.calls
    return Conversation(prompt, grammars if constrained else None, config, shown, id_style, earlier)

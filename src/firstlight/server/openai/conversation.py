"""A chat request's prompt, its constraints, and what to look for in the reply."""

import dataclasses
import json
import re
from dataclasses import dataclass
from typing import Any

from firstlight.config.structure import StructuredOutputsParams
from firstlight.console import OnceLog
from firstlight.errors import RequestError, StartError
from firstlight.frontend.grammars.constraint import Grammars
from firstlight.frontend.grammars.matcher import Grammar
from firstlight.frontend.json_grammar import given_schema
from firstlight.frontend.messages import normalize
from firstlight.frontend.parsers import call_grammars, harmony
from firstlight.frontend.parsers.formats import FORCED_LIST, HARMONY, PROMPTED, ReplyFormat, reply_format
from firstlight.frontend.parsers.lark import LarkBuilder
from firstlight.frontend.parsers.reasoning import THINK, Reasoning
from firstlight.frontend.parsers.reply import ParserConfig
from firstlight.frontend.parsers.tool_format import IdStyle
from firstlight.frontend.parsers.tools import as_functions
from firstlight.frontend.request import Prompt
from firstlight.frontend.template_needs import needs_of
from firstlight.server.openai.protocol import ChatBody
from firstlight.server.openai.tool_choice import Choice, check_auto, held_tools, read_choice
from firstlight.server.service import Service

_once = OnceLog()


@dataclass(frozen=True)
class Conversation:
    prompt: Prompt
    grammars: Grammars | None
    parser_config: ParserConfig
    shows_reasoning: bool
    id_style: IdStyle
    earlier_ids: list[str]  # of the conversation's calls


def _own_template(service: Service, body: ChatBody) -> str | None:
    given = body.chat_template or (body.chat_template_kwargs or {}).get("chat_template")
    if given and not service.settings.trust_request_chat_template:
        message = "A request may bring its own chat_template only to a server with --trust-request-chat-template."
        raise RequestError(message, "chat_template")
    return service.intake.template.named(str(given)) if given else None


def _reply_format(service: Service, template: str | None) -> ReplyFormat:
    if template is None:
        return service.intake.reply_format
    try:
        parsers = service.settings.tool_call_parser, service.settings.reasoning_parser
        return reply_format(template, template, *parsers).or_prompted()
    except StartError as error:
        raise RequestError("This chat_template does not suit the server's parser flags.", "chat_template") from error


def _variables(service: Service, body: ChatBody, form: ReplyFormat) -> dict[str, Any]:
    variables: dict[str, Any] = {"documents": body.documents} if body.documents else {}
    if body.reasoning_effort:
        variables |= {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    variables = service.settings.default_chat_template_kwargs | variables | (body.chat_template_kwargs or {})
    if form.tools is HARMONY:
        effort = "none" if variables.get("enable_thinking") is False else variables.get("reasoning_effort")
        variables |= {"reasoning_effort": harmony.EFFORTS.get(str(effort), effort)} if effort else {}
    return variables


def render_prompt(service: Service, body: ChatBody, limited: bool = True) -> Prompt:
    intake, template, definitions = service.intake, _own_template(service, body), as_functions(body.tools or [])
    form = _reply_format(service, template)
    calls_in_text = form.tools is PROMPTED and bool(definitions)
    if definitions and body.tool_choice == "none":
        needs = needs_of(template or intake.template.source(with_tools=True) or "", with_tools=True)
        hidden = calls_in_text or needs.tools == "described" or service.settings.exclude_tools_when_tool_choice_none
        definitions = [] if hidden else definitions
    structure, continues = body.structure() if definitions else None, bool(body.continue_final_message)
    return intake.chat_prompt(
        body.messages,
        bool(body.add_special_tokens),
        body.truncate_prompt_tokens,
        limited,
        side=body.truncation_side,
        tools=definitions or None,
        add_generation_prompt=not continues if body.add_generation_prompt is None else body.add_generation_prompt,
        continue_final_message=continues,
        variables=_variables(service, body, form),
        source=template,
        form=form.tools,
        calls_in_text=calls_in_text,
        answer_schema=given_schema(structure) if structure and read_choice(body).mode == "auto" else None,
    )


def _harmony_grammars(
    service: Service, config: ParserConfig, answer: str | None, choice: Choice, holds_calls: bool, reasons: bool
) -> Grammars:
    """Headers come between the reasoning and the answer, so one grammar covers the whole reply."""
    compiler, tools = service.intake.grammars, list(config.tools.values())
    if odd := next((tool.name for tool in tools if re.search(r"[\s<]", tool.name)), None):
        raise RequestError(f"This model cannot call {odd!r:.100}: a name must hold no space and no <.", "tools")
    if answer:
        compiler.compile(answer, "structured_outputs")  # so that a fault in it is reported as its own
    elif not holds_calls:
        return Grammars()
    grammar = harmony.grammar(
        LarkBuilder(compiler.special_token),
        config.reasoning,
        reasons=reasons and config.format.reasoning is not None,
        tools=tools,
        forced=choice.is_forced,
        answer=answer,
    )
    return Grammars(compiler.compile(grammar, "tools" if tools else "structured_outputs"))


def _grammars(service: Service, config: ParserConfig, answer: Grammar | None, holds_calls: bool) -> Grammars:
    """Forced calls are the whole answer. Any other is held to a grammar only once the model opens it."""
    compiler, tools, form = service.intake.grammars, list(config.tools.values()), config.format.tools
    lark, instead = LarkBuilder(compiler.special_token), None
    calls: dict[str, str] = {}
    if config.named is not None:
        answer = compiler.compile(call_grammars.arguments_grammar(lark, tools[0]), "tools")
    elif form is FORCED_LIST:
        answer = compiler.compile(call_grammars.required_grammar(lark, tools, config.parallel), "tools")
    elif form and tools and answer and service.intake.tokenizer.token_id(form.opener) is None:
        instead = compiler.compile(call_grammars.calls_grammar(lark, tools, form), "tools")
    elif form and tools and (answer or holds_calls):
        calls = call_grammars.strict_grammars(lark, tools, form)
    return Grammars(
        answer,
        config.reasoning,
        config.format.reasoning or THINK,
        calls={trigger: compiler.compile(grammar, "tools") for trigger, grammar in calls.items()},
        call_ends_reasoning=bool(form and form.ends_reasoning),
        instead=instead,
        calls_end_reply=bool(form and form.ends_reply),
    )


def _constrained(
    service: Service, config: ParserConfig, choice: Choice, structure: StructuredOutputsParams | None, reasons: bool
) -> tuple[ParserConfig, Grammars]:
    """The parser has to read the same schemas that the grammars were made of, so both come from here."""
    compiler, level, form = service.intake.grammars, service.settings.tool_strict_level, config.format
    source = compiler.source_of(structure) if structure else None
    answer = compiler.compile(source, "structured_outputs") if source and form.tools is not HARMONY else None
    if structure and structure.structural_tag is not None and source and not choice.is_forced:
        # The tag describes any calls itself, and the reasoning too if it names the end of that.
        markers = harmony.ANALYSIS if form.tools is HARMONY else form.reasoning or THINK
        is_whole = markers.closer in str(structure.structural_tag)
        if answer or is_whole:
            state = Reasoning.OFF if is_whole else config.reasoning
            grammars = Grammars(answer or compiler.compile(source, "structured_outputs"), state, markers)
            return dataclasses.replace(config, verbatim=False), grammars

    def holding(all_tools: bool) -> tuple[ParserConfig, Grammars]:
        # A model that had to be taught to call tools makes arguments up, if it may.
        own = dataclasses.replace(config, tools=held_tools(choice, all_tools, closes_objects=form.tools is PROMPTED))
        holds_names = choice.is_subset or level == "function" or form.tools is PROMPTED
        holds = any(holds_names or tool.strict for tool in own.tools.values())
        if form.tools is HARMONY:
            return own, _harmony_grammars(service, own, source, choice, holds, reasons)
        return own, _grammars(service, own, answer, holds)

    if choice.is_forced or level == "parameter" or form.tools is not PROMPTED:
        return holding(choice.is_forced or level == "parameter")
    try:
        return holding(all_tools=True)
    except RequestError as error:  # nobody asked for these schemas to be enforced, so their faults refuse nothing
        result = holding(all_tools=False)
        _once.warn(f"Calls are not held to their tools' schemas: {json.dumps(str(error))}.")
        return result


def prepare(service: Service, body: ChatBody, structure: StructuredOutputsParams | None) -> Conversation:
    prompt, choice = render_prompt(service, body), read_choice(body)
    form = native = _reply_format(service, _own_template(service, body))
    if choice.mode == "auto":
        check_auto(choice, form.tools, service.settings.enable_auto_tool_choice)
    elif choice.mode == "required" and form.tools is not HARMONY:
        form = dataclasses.replace(form, tools=FORCED_LIST)
    continued = normalize(body.messages[-1:])[0]["content"] if body.continue_final_message else ""
    config = dataclasses.replace(
        ParserConfig.after(prompt.text or "", form, str(continued)),
        tools=choice.tools,
        named=next(iter(choice.tools)) if choice.mode == "named" else None,
        parallel=body.parallel_tool_calls is not False,
        verbatim=structure is not None,
    )
    # gpt-oss's template cannot switch reasoning off, only down.
    reasons = form.tools is not HARMONY or _variables(service, body, form).get("enable_thinking") is not False
    config, grammars = _constrained(service, config, choice, structure, reasons)
    earlier = [str(call.get("id")) for message in body.messages for call in message.get("tool_calls") or ()]
    return Conversation(
        prompt,
        grammars if grammars.answer or grammars.calls else None,
        config,
        body.include_reasoning is not False and reasons,
        (native.tools or FORCED_LIST).ids,
        earlier,
    )

"""A request of the Responses API, as a chat request."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from firstlight.errors import RequestError
from firstlight.server.openai.transcript import text_part
from firstlight.server.openai.translation import CacheSalt, check_below, joined, left_out, split, wrong
from firstlight.server.replies import Json
from firstlight.server.responses.history import History, resolve
from firstlight.server.responses.items import Format, ItemReader, ReasoningOptions, TextOptions
from firstlight.server.responses.store import store_of
from firstlight.server.responses.tools import Toolbox, ToolChoice
from firstlight.server.responses.truncation import truncated
from firstlight.server.service import Service
from firstlight.server.verdicts import refused, without_bearing

VERDICTS = (
    refused("background", "a response is made while its request is open, so stream a long one")
    | refused("conversation", "this server keeps no conversations, so use previous_response_id")
    | refused("prompt", "this server keeps no prompt templates, so send instructions and input")
    | refused("personality", "describe it in instructions")
    | refused("enable_response_messages", "--enable-log-requests logs the prompt as the model gets it")
    | refused("previous_input_messages", "send them as input, or use previous_response_id")
    # These concern the billing, routing or caching of OpenAI's service, or the tools that it runs.
    | without_bearing(
        """user safety_identifier service_tier prompt_cache_key prompt_cache_retention max_tool_calls stream_options
        client_metadata access_programs storage_routing background_options image"""
    )
)
OWN_NAMES = {
    **dict.fromkeys(("messages", "prompt"), "input"),
    **dict.fromkeys(("response_format", "structured_outputs"), "text.format"),
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "thinking_token_budget": "reasoning.max_tokens",
}
LOGPROBS, SEALED_REASONING = "message.output_text.logprobs", "reasoning.encrypted_content"


class Compaction(msgspec.Struct):
    type: Literal["compaction"]
    compact_threshold: int | None = None


class CacheOptions(msgspec.Struct):
    prewarm: bool | None = None


class ResponsesBody(msgspec.Struct):
    """Also takes the sampling fields of a chat request, and its `structured_outputs`."""

    input: str | list[dict[str, Any]] | None = None
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    include: list[str] = []
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool = True
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: list[Compaction] = []
    prompt_cache_options: CacheOptions = msgspec.field(default_factory=CacheOptions)
    cache_salt: CacheSalt | None = None
    metadata: dict[str, Any] | None = None


@dataclass
class Translation:
    body: ResponsesBody
    chat: Json
    toolbox: Toolbox
    history: History


def _response_format(form: Format | None) -> Json | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return {"type": form.type}
    if form.schema is None:
        raise wrong("text.format", "needs a schema, beside its type")
    fields = {"name": form.name, "description": form.description, "schema": form.schema, "strict": form.strict}
    return {"type": form.type, "json_schema": fields}


def _check_options(body: ResponsesBody) -> None:
    if body.input is None and not body.previous_response_id:
        raise RequestError("input is required.", "input")
    if body.reasoning.mode not in (None, "standard") or body.reasoning.experimental:
        raise wrong(f"reasoning.{'experimental' if body.reasoning.experimental else 'mode'}", "is not supported")
    if body.text.verbosity not in (None, "medium"):
        left_out("text.verbosity", "only OpenAI's models have learnt it, so ask for a length in the instructions")


def _read_items(body: ResponsesBody, history: History, toolbox: Toolbox) -> ItemReader:
    reader = ItemReader(toolbox)
    if body.instructions:
        reader.transcript.say("system", [text_part(body.instructions)])
    for name, items in (("previous_response_id", history.earlier), ("input", history.own)):
        for index, item in enumerate(items):
            reader.read(item, f"{name}[{index}]")
    if not (messages := reader.transcript.messages):
        raise wrong("input", "must have at least one message")
    if body.reasoning.context == "current_turn":
        turn = itertools.takewhile(lambda message: message["role"] != "user", reversed(messages))
        reader.transcript.forget_reasoning(keep=sum("thoughts" in message for message in turn))
    return reader


def _reasoning(options: ReasoningOptions, latest_effort: str | None) -> Json | None:
    """As chat's field of that name."""
    fields = {name: getattr(options, name) for name in ("enabled", "max_tokens", "exclude")}
    fields["effort"] = latest_effort or options.effort
    return {name: value for name, value in fields.items() if value is not None} or None


def translate(service: Service, fields: Json) -> Translation:
    body, passed_on = split(fields, ResponsesBody, VERDICTS)
    _check_options(body)
    sent = [] if body.input is None else body.input
    history = resolve(store_of(service), sent, body.previous_response_id, body.cache_salt)
    toolbox = Toolbox(body.tools)
    reader = _read_items(body, history, toolbox)
    same = "model", "stream", "temperature", "top_p", "top_logprobs", "parallel_tool_calls"
    translated = {name: getattr(body, name) for name in same} | toolbox.chat_fields(body.tool_choice)
    translated |= {
        "messages": reader.transcript.fitted_to(service.intake.template, bool(translated["tools"])),
        "continue_final_message": reader.is_unfinished or None,
        "max_tokens": body.max_output_tokens,
        "logprobs": LOGPROBS in body.include or bool(body.top_logprobs),
        "response_format": _response_format(reader.format or body.text.format),
        "reasoning": _reasoning(body.reasoning, reader.effort),
        "cache_salt": history.cache_salt,
    }
    chat = joined(passed_on, translated)
    if thresholds := [item.compact_threshold for item in body.context_management if item.compact_threshold]:
        check_below(service, chat, min(thresholds), "compaction")
    if body.truncation == "auto":
        chat = truncated(service, chat, body.max_output_tokens)
    return Translation(body, chat, toolbox, history)

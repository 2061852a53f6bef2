"""Anthropic's request, as a chat request."""

from typing import Any, Literal

import msgspec

from firstlight.config import limits
from firstlight.server.anthropic.tools import Toolbox
from firstlight.server.anthropic.turns import Turn, TurnReader
from firstlight.server.openai.transcript import Transcript, can_be_continued
from firstlight.server.openai.translation import CacheSalt, check_below, joined, left_out, split, wrong
from firstlight.server.replies import CodedError, Json
from firstlight.server.service import Service
from firstlight.server.verdicts import refused, without_bearing

VERDICTS = (
    refused("container", "this server runs no code")
    | refused("compaction", "ask the model for a summary in a user turn")
    # These concern the billing, routing or caching of Anthropic's service.
    | without_bearing(
        """metadata cache_control diagnostics inference_geo service_tier speed user_profile_id workspace_id betas
        billing_policy fallbacks fallback_credit_token server_timeout_minutes resumption"""
    )
)
OWN_NAMES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "thinking_token_budget": "thinking.budget_tokens",
    "structured_outputs": "output_config.format",
}
DEFAULT_TRIGGERS = {"clear_tool_uses": 100_000, "compact": 150_000}  # in tokens


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(msgspec.Struct):
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    format: OutputFormat | None = None
    effort: str | None = None
    task_budget: dict[str, Any] | None = None


class Amount(msgspec.Struct):
    type: str
    value: int | None = None


class Edit(msgspec.Struct):
    type: str
    keep: Amount | Literal["all"] | None = None
    trigger: Amount | None = None


class ContextManagement(msgspec.Struct):
    edits: list[Edit] | None = None


class Thread(msgspec.Struct):
    type: Literal["create", "continue"]


class MessagesBody(msgspec.Struct):
    """Also takes the sampling fields of a chat request."""

    messages: list[Turn]
    model: str | None = None
    max_tokens: int | None = None
    system: str | list[dict[str, Any]] | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    mcp_servers: list[dict[str, Any]] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    thread: Thread | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: CacheSalt | None = None


def _apply_edits(edits: list[Edit], transcript: Transcript) -> list[tuple[int, str]]:
    """Clears thinking. The other edits cannot be made: returns the prompt lengths past which they are due."""
    due = []
    for edit in edits:
        kind, trigger = edit.type.rpartition("_")[0], edit.trigger or Amount("input_tokens")
        if kind == "clear_thinking":
            keep = edit.keep or Amount("thinking_turns", 1)
            if isinstance(keep, Amount) and keep.value is not None:
                transcript.forget_reasoning(max(keep.value, 0))
        elif kind not in DEFAULT_TRIGGERS:
            raise wrong("context_management", f"has an edit of the type {edit.type!r:.60}, which is not known")
        elif trigger.type != "tool_uses":
            due.append((trigger.value or DEFAULT_TRIGGERS[kind], kind))
        elif sum(len(message.get("tool_calls", ())) for message in transcript.messages) > (trigger.value or 0):
            problem = f"asks for {kind} past {trigger.value} tool uses"
            raise wrong("context_management", f"{problem}. This server does not do that: shorten it in the client")
    return due


def _tool_fields(choice: ToolChoice | None, toolbox: Toolbox) -> Json:
    if choice is None:
        return {"tools": toolbox.offered()}
    chosen: str | Json = choice.type
    if choice.type == "any":
        toolbox.check_callable(None)
        chosen = "required"
    elif choice.type == "tool":
        if not choice.name:
            raise wrong("tool_choice", "needs a name, beside its type")
        toolbox.check_callable(choice.name)
        toolbox.load(choice.name)
        chosen = {"type": "function", "function": {"name": choice.name}}
    parallel = False if choice.disable_parallel_tool_use else None
    return {"tools": toolbox.offered(), "tool_choice": chosen, "parallel_tool_calls": parallel}


def _output_fields(body: MessagesBody, latest_effort: str | None) -> Json:
    config, thinking = body.output_config or OutputConfig(), body.thinking
    variables: Json = {"enable_thinking": thinking.type != "disabled"} if thinking else {}
    # Some templates reason whenever they get an effort, and Claude Code sends one with thinking off too.
    if (effort := latest_effort or config.effort) and variables.get("enable_thinking", True):
        variables["reasoning_effort"] = effort
    fields: Json = {"chat_template_kwargs": variables | (body.chat_template_kwargs or {})}
    if thinking and thinking.type == "enabled":
        fields["thinking_token_budget"] = thinking.budget_tokens
    if output := body.output_format or config.format:
        fields["structured_outputs"] = {"json": output.schema}
    if config.task_budget:
        left_out("output_config.task_budget", "only Claude has learnt to pace itself by one")
    return fields


def as_chat(service: Service, fields: Json) -> tuple[MessagesBody, Json]:
    body, passed_on = split(fields, MessagesBody, VERDICTS)
    if body.thread and body.thread.type == "continue":  # at this code, the SDKs send the whole conversation again
        message = "This server keeps no thread to continue. Send the whole conversation as messages."
        raise CodedError(message, "thread", 404, "thread_not_found")
    limits.check_limit(len(body.messages), limits.MESSAGES, "messages", "messages")
    if body.mcp_servers:
        left_out("mcp_servers", "this server calls no other")
    toolbox = Toolbox(body.tools or [])
    reader = TurnReader(toolbox)
    reader.read(body.system, body.messages)
    transcript, management = reader.transcript, body.context_management or ContextManagement()
    due = _apply_edits(management.edits or [], transcript)
    same = "model", "stream", "max_tokens", "temperature", "top_p", "top_k", "cache_salt"
    translated = {name: getattr(body, name) for name in same}
    translated |= _tool_fields(body.tool_choice, toolbox) | _output_fields(body, reader.effort)
    messages = transcript.fitted_to(service.intake.template, bool(translated["tools"]))
    translated |= {"messages": messages, "stop": body.stop_sequences or None}
    translated["continue_final_message"] = can_be_continued(messages) or None
    chat = joined(passed_on, translated)
    if due:
        check_below(service, chat, *min(due))
    return body, chat

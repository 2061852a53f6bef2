"""What the Responses and Messages APIs share in turning a request into a chat request."""

import itertools
from typing import Any, TypeVar

import msgspec

from firstlight.console import OnceLog
from firstlight.errors import RequestError
from firstlight.frontend.history import SYSTEM_ROLES
from firstlight.frontend.template_needs import needs_of
from firstlight.frontend.turns import checkpoint
from firstlight.server.openai.conversation import render_prompt
from firstlight.server.openai.protocol import ChatBody
from firstlight.server.parsing import convert
from firstlight.server.replies import Json
from firstlight.server.service import Service
from firstlight.server.verdicts import Verdict, refused

Shape = TypeVar("Shape")
Body = TypeVar("Body", bound=msgspec.Struct)
# Chat's fields whose results have no place in these APIs' replies, or that they say in another way.
CHAT_ONLY = (
    refused(
        "messages echo logprobs top_logprobs logprob_token_ids return_token_ids return_prompt_text use_beam_search",
        "it belongs to /v1/chat/completions",
    )
    | refused("prompt_logprobs", "it belongs to /v1/chat/completions", None)
    | refused("n n_cmpl best_of", "this route gives one reply", 1)
    | refused("options", "send each as a field of the request")
)
_once = OnceLog()


def left_out(what: str, why: str) -> None:
    _once.warn(f"A request had {what}, which is left out: {why}.")


def tool_left_out(kind: str) -> None:
    left_out(f"a tool of the type {kind!r:.60}", "this server cannot run it or describe it to the model")


def wrong(where: str, problem: str) -> RequestError:
    """`where` is a path into the request, such as `input[2].content`."""
    return RequestError(f"{where} {problem}.", where.partition("[")[0].partition(".")[0])


def read(value: Any, shape: type[Shape], where: str) -> Shape:
    """A part of a request whose shape depends on its type. A null field counts as unset."""
    checkpoint()
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$", f"`{where}").replace(" - at ", " at ")
        raise wrong(where, f"is not valid: {problem:.500}") from error


def split(fields: Json, kind: type[Body], verdicts: dict[str, Verdict]) -> tuple[Body, Json]:
    """An API's own fields, and those that it does not know. These go to chat, which honours, refuses or logs each."""
    declared, verdicts = set(kind.__struct_encode_fields__), CHAT_ONLY | verdicts
    own, rest = Json(), Json()
    for name, value in fields.items():
        if value is not None and name not in declared and name in verdicts:
            verdicts[name].check(name, value)
        elif value is not None:
            (own if name in declared else rest)[name] = value
    return convert(own, kind), rest


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def object_schema(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


class Transcript:
    """Chat messages, whose contents are lists of parts. All that the model did between two inputs makes one turn."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, parts: list[Json]) -> None:
        if role == "assistant":
            self._turn()["content"] += parts
        else:
            self.messages.append({"role": role, "content": list(parts)})

    def think(self, text: str) -> None:
        if text:
            self._turn().setdefault("thoughts", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, parts: list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def forget_reasoning(self, keep: int = 0) -> None:
        """Of all but the last turns that have any."""
        for message in [message for message in self.messages if "thoughts" in message][: -keep or None]:
            del message["thoughts"]

    def _turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]

    def finished(self, service: Service, with_tools: bool) -> list[Json]:
        for message in self.messages:
            if thoughts := message.pop("thoughts", None):
                message["reasoning"] = "\n".join(thoughts)
        template = service.intake.template.source(with_tools)
        if template and needs_of(template, with_tools).system != "anywhere":
            return _system_text_in_place(self.messages)
        return self.messages


def _system_text_in_place(messages: list[Json]) -> list[Json]:
    """For a template that takes only a leading system message: a later one joins the input that it stands beside.

    Agents add one on most turns. At the prompt's start, each would make the whole conversation miss the prefix cache.
    """
    kept = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    held: list[Json] = []
    for message in messages[len(kept) :]:
        checkpoint()
        if message["role"] in SYSTEM_ROLES:
            marked = [text_part("<system>"), *message["content"], text_part("</system>")]
            (held if kept[-1]["role"] == "assistant" else kept[-1]["content"]).extend(marked)
            continue
        if message["role"] != "assistant":
            message["content"][:0], held = held, []
        kept.append(message)
    return kept + [{"role": "user", "content": held}] * bool(held)


def prompt_length(service: Service, chat: Json) -> int:
    body = convert(chat, ChatBody)
    service.check_model(body.model)
    return len(render_prompt(service, body, limited=False).tokens)


def is_overflow(error: RequestError) -> bool:
    return error.param == "prompt" and "maximum context length" in str(error)


def check_below(service: Service, chat: Json, tokens: int, what: str) -> None:
    """For a request to shorten the conversation past some length: below that, it changes nothing."""
    if tokens < service.intake.context and (length := prompt_length(service, chat)) > tokens:
        problem = f"asks for {what} past {tokens:,} tokens, and the prompt has {length:,}"
        raise wrong("context_management", f"{problem}. This server does not do that: shorten it in the client")

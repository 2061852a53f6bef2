"""What the Responses and Messages APIs share in turning a request into a chat request."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec

from firstlight.console import OnceLog
from firstlight.errors import RequestError
from firstlight.frontend.turns import checkpoint
from firstlight.server.openai.conversation import render_prompt
from firstlight.server.openai.protocol import ChatBody
from firstlight.server.parsing import convert
from firstlight.server.replies import Json
from firstlight.server.service import Service
from firstlight.server.verdicts import Verdict, refused

Shape = TypeVar("Shape")
Body = TypeVar("Body", bound=msgspec.Struct)
CacheSalt = Annotated[str, msgspec.Meta(min_length=1)]  # an empty one would share the cache in silence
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


def joined(passed_on: Json, translated: Json) -> Json:
    """The chat request: the fields that `split` passed on, and what the API's own have become. None is unset."""
    translated = {name: value for name, value in translated.items() if value is not None}
    for name in passed_on.keys() & translated.keys():
        if passed_on[name] != translated[name]:
            raise wrong(name, "conflicts with what the rest of the request asks for. Leave it out")
    return passed_on | translated


@contextlib.contextmanager
def own_field_names(sent: Json, names: dict[str, str]) -> Iterator[None]:
    """Makes an error about a chat field name the field that the client sent. `names` is by chat's name."""
    try:
        yield
    except RequestError as error:
        if error.param in sent or error.param not in names:
            raise
        own, message = names[error.param], str(error)
        if error.param not in ("prompt", "messages"):  # errors use these as plain words
            message = re.sub(rf"\b{error.param}\b", own, message, count=1)
        raise RequestError(message, own.partition(".")[0], error.status) from error


def arguments_object(arguments: str) -> Json | None:
    """A call's arguments, if the model wrote a JSON object. A raw line break in a string, a common slip, passes."""
    try:
        value = json.loads(arguments, strict=False)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # fails at NaN, or half a surrogate pair
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def object_schema(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def prompt_length(service: Service, chat: Json) -> int:
    body = convert(chat, ChatBody)
    service.check_model(body.model)
    return len(render_prompt(service, body, limited=False).tokens)


def check_below(service: Service, chat: Json, tokens: int, what: str) -> None:
    """For a request to shorten the conversation past some length: below that, it changes nothing."""
    if tokens < service.intake.context and (length := prompt_length(service, chat)) > tokens:
        problem = f"asks for {what} past {tokens:,} tokens, and the prompt has {length:,}"
        raise wrong("context_management", f"{problem}. This server does not do that: shorten it in the client")

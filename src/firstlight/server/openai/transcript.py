"""The conversation of a Responses or Messages request, as chat messages that the model's template takes."""

import itertools

from firstlight.errors import RequestError
from firstlight.frontend.history import SYSTEM_ROLES
from firstlight.frontend.template import ChatTemplate
from firstlight.frontend.template_needs import USER, needs_of
from firstlight.frontend.turns import checkpoint
from firstlight.server.replies import Json


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


class Transcript:
    """Each message's content is a list of parts. All that the model did between two inputs makes one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, parts: list[Json]) -> None:
        if role == "assistant":
            self._model_turn()["content"] += parts
        else:
            self.messages.append({"role": role, "content": list(parts)})

    def think(self, text: str) -> None:
        if text:
            self._model_turn().setdefault("thoughts", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._model_turn().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, parts: list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def forget_reasoning(self, keep: int) -> None:
        """Only the last `keep` turns that have reasoning keep it."""
        for message in [message for message in self.messages if "thoughts" in message][: -keep or None]:
            del message["thoughts"]

    def _model_turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]

    def fitted_to(self, template: ChatTemplate, with_tools: bool) -> list[Json]:
        messages = self.messages
        for message in messages:
            if thoughts := message.pop("thoughts", None):
                message["reasoning"] = "\n".join(thoughts)
        if not (source := template.source(with_tools)):
            return messages
        if needs_of(source, with_tools).system != "anywhere":
            messages = _system_text_in_place(messages)
        return _alternating(messages) if _demands_alternation(template, source) else messages


def leading_system(messages: list[Json]) -> list[Json]:
    return list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))


def can_be_continued(messages: list[Json]) -> bool:
    """Not if the last turn has calls: the prompt would end with that turn's text, and lose them."""
    return bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def _tagged(tag: str, message: Json) -> list[Json]:
    return [text_part(f"<{tag}>"), *message["content"], text_part(f"</{tag}>")]


def _system_text_in_place(messages: list[Json]) -> list[Json]:
    """For a template that takes only a leading system message: a later one joins the input that it stands beside.

    Agents add one on most turns. At the prompt's start, each would make the whole conversation miss the prefix cache.
    """
    kept = leading_system(messages)
    for_next_input: list[Json] = []
    for message in messages[len(kept) :]:
        checkpoint()
        if message["role"] in SYSTEM_ROLES:
            parts = for_next_input if kept[-1]["role"] == "assistant" else kept[-1]["content"]
            parts.extend(_tagged("system", message))
            continue
        if message["role"] != "assistant":
            message["content"], for_next_input = for_next_input + message["content"], []
        kept.append(message)
    return [*kept, {"role": "user", "content": for_next_input}] if for_next_input else kept


def _demands_alternation(template: ChatTemplate, source: str) -> bool:
    """Gemma's and Mistral's templates refuse two user turns in a row."""

    def takes(*messages: Json) -> bool:
        try:
            return bool(template.render(list(messages), source=source))
        except RequestError:
            return False

    return not takes(USER, USER) and takes(USER)


def _alternating(messages: list[Json]) -> list[Json]:
    """A user turn joins the user turn or the result before it. Codex and Claude Code send both all the time."""
    kept: list[Json] = []
    for message in messages:
        if message["role"] == "user" and kept and kept[-1]["role"] in ("user", "tool"):
            kept[-1]["content"] += message["content"] if kept[-1]["role"] == "user" else _tagged("user", message)
        else:
            kept.append(message)
    return kept

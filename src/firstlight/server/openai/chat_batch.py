"""POST /v1/chat/completions/batch: several conversations with the same settings, and one choice for each."""

import functools
from typing import Any

import msgspec

from firstlight.config import limits
from firstlight.engine.delta import Delta
from firstlight.errors import RequestError
from firstlight.server.openai.chat import ChatCompletion
from firstlight.server.openai.protocol import ChatBody
from firstlight.server.parsing import convert
from firstlight.server.replies import Json, written
from firstlight.server.service import Service


class ChatBatchBody(ChatBody, kw_only=True):
    messages: list[list[dict[str, Any]]]  # type: ignore[assignment]


def _added(total: Json, more: Json) -> Json:
    return {key: _added(own, more[key]) if isinstance(own, dict) else own + more[key] for key, own in total.items()}


class ChatBatch:
    streams = False

    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        body = convert(fields, ChatBatchBody)
        if not body.messages:
            raise RequestError("messages must hold at least one conversation.", "messages")
        for name, neutral in (("stream", False), ("n", 1), ("best_of", 1), ("use_beam_search", False)):
            if getattr(body, name) not in (None, neutral):
                raise RequestError(f"A batch cannot set {name}: send its conversations to /v1/chat/completions.", name)
        limits.check_limit(len(body.messages), limits.SEQUENCES, "conversations", "messages")
        chats, tokens = [], 0
        for messages in body.messages:
            chats.append(ChatCompletion(service, fields | {"messages": messages}, request_id))
            tokens += chats[-1].prompt_tokens
            limits.check_limit(tokens, service.settings.max_num_queued_tokens, "or more prompt tokens", "messages")
        self._chats = {chat.requests[0]: chat for chat in chats}
        self.requests = list(self._chats)

    def size_of(self, delta: Delta) -> int:
        return self._chats[delta.request].size_of(delta)

    def reply(self, deltas: list[Delta]) -> Json:
        """What a single reply says of its prompt goes into each choice."""
        found = {delta.request: delta for delta in deltas}
        choices: list[msgspec.Raw] = []
        for index, (request, chat) in enumerate(self._chats.items()):
            delta = chat.count(found[request])
            choices.append(written(chat.whole_choice(delta) | chat.extras(delta) | {"index": index}))
        usage = functools.reduce(_added, (chat.usage() for chat in self._chats.values()))
        return self._chats[self.requests[0]].enveloped(choices) | {"usage": usage}

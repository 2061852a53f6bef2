"""POST /v1/chat/completions."""

import uuid
from collections.abc import Iterator

from firstlight.console import OnceLog
from firstlight.engine.delta import Delta, Scored
from firstlight.errors import RequestError
from firstlight.frontend.messages import normalize
from firstlight.frontend.parsers.call_ids import CallIds
from firstlight.frontend.parsers.output import Piece
from firstlight.frontend.parsers.reply import ReplyParser
from firstlight.frontend.thinking import Thinking
from firstlight.server.openai.conversation import prepare
from firstlight.server.openai.exchange import OpenAiExchange, floored
from firstlight.server.openai.protocol import ChatBody
from firstlight.server.parsing import convert
from firstlight.server.replies import Json, written
from firstlight.server.service import Service

FUNCTION, CUSTOM = ("function", "arguments"), ("custom", "input")  # a call's type, and the key of what it is given
_once = OnceLog()


class ChatCompletion(OpenAiExchange):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        body = self._body = convert(fields, ChatBody)
        service.check_model(body.model)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        settled = {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
        params = body.sampling({"max_tokens": None} | service.intake.defaults, **settled)
        conversation = prepare(service, body, body.structure())
        if body.documents and not body.chat_template and "documents" not in (service.intake.template.source() or ""):
            _once.warn("A request had documents, which this chat template does not show. Put them in a message.")
        super().__init__(service, body, f"chatcmpl-{request_id}", [conversation.prompt], params, conversation.grammars)
        self.parser_config, self._shows_reasoning = conversation.parser_config, conversation.shows_reasoning
        markers = self.parser_config.special_tokens(self.tokenizer)
        self.requests[0].visible = frozenset(markers)
        self._hidden = tuple(markers.values()) if params.skip_special_tokens else ()
        self._parsers: dict[int, ReplyParser] = {}
        self._thinking: dict[int, Thinking] = {}
        self._calls: dict[int, int] = {}
        self._kinds: dict[int, tuple[str, str]] = {}  # of each choice's latest call
        self._ids: dict[int, CallIds] = {}
        self._id_style, self._earlier_ids = conversation.id_style, conversation.earlier_ids
        last = normalize(body.messages[-1:])[0]
        self._echo = str(last["content"]) if body.echo and last["role"] == "assistant" else ""
        self.note_echoes([len(self._echo)])

    def pieces(self, delta: Delta) -> list[Piece]:
        echo = [Piece("content", self._echo)] if self._echo and delta.index not in self._parsers else []
        if delta.index not in self._parsers:
            self._parsers[delta.index] = ReplyParser(self.parser_config, self._hidden)
            self._ids[delta.index] = CallIds(self._id_style, self._earlier_ids)
        pieces = self._parsers[delta.index].feed(delta.text, last=delta.finish_reason is not None)
        for piece in pieces:
            if piece.kind == "call":
                piece.call_id = self._ids[delta.index].issue(piece.text, piece.call_id)
        return echo + [piece for piece in pieces if piece.kind != "reasoning" or self._shows_reasoning]

    def count(self, delta: Delta) -> Delta:
        if (config := self.parser_config).format.reasoning:
            if delta.index not in self._thinking:
                self._thinking[delta.index] = Thinking(config.format, config.reasoning, self.tokenizer)
            for token in delta.tokens:
                self._thinking[delta.index].accept(token)
        return super().count(delta)

    def reasoning_tokens(self, choice: Delta | None = None) -> int:
        return sum(own.count for index, own in self._thinking.items() if choice is None or index == choice.index)

    def made_calls(self, delta: Delta) -> bool:
        """Whether the choice came to a natural end, with whole calls."""
        return delta.finish_reason == "stop" and self._parsers[delta.index].made_calls

    def whole_choice(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": "", "reasoning": None, "reasoning_content": None}
        message |= dict.fromkeys(("refusal", "annotations", "audio", "function_call"))
        return {"message": message | self._message(delta)} | self._ending(delta)

    def opening(self, delta: Delta) -> list[Json]:
        role = {"index": delta.index, "delta": {"role": "assistant", "content": ""}}
        return [] if delta.index in self._parsers else [role | {"logprobs": None, "finish_reason": None}]

    def choice_pieces(self, delta: Delta) -> Iterator[Json]:
        message = self._message(delta)
        if message or delta.finish_reason or delta.logprobs or self._body.return_token_ids:
            yield {"delta": message or {"content": ""}} | self._ending(delta)

    def extras(self, first: Delta) -> Json:
        body, prompt = self._body, first.request.prompt
        return {
            "prompt_logprobs": self.prompt_logprobs(first),
            "prompt_token_ids": prompt.tokens if body.return_token_ids else None,
            "prompt_text": self.prompt_text(prompt) if body.return_prompt_text else None,
        }

    def _message(self, delta: Delta) -> Json:
        message: Json = {}
        calls: dict[int, Json] = {}
        for piece in self.pieces(delta):
            if piece.kind == "call":
                index = self._calls[delta.index] = self._calls.get(delta.index, -1) + 1
                tool = self.parser_config.tools.get(piece.text)
                kind, key = self._kinds[delta.index] = CUSTOM if tool and tool.custom else FUNCTION
                calls[index] = {
                    "id": piece.call_id or f"chatcmpl-tool-{uuid.uuid4().hex[:24]}",
                    "type": kind,
                    kind: {"name": piece.text, key: ""},
                }
            elif piece.kind == "arguments":
                kind, key = self._kinds[delta.index]
                calls.setdefault(self._calls[delta.index], {kind: {key: ""}})[kind][key] += piece.text
            else:
                message[piece.kind] = message.get(piece.kind, "") + piece.text
        if "reasoning" in message:  # clients differ on which name they read
            message["reasoning_content"] = message["reasoning"]
        if calls:
            message["tool_calls"] = [{"index": index} | call if self.streams else call for index, call in calls.items()]
        return message

    def _ending(self, delta: Delta) -> Json:
        choice = self.common_fields(delta) | {"logprobs": self._logprobs(delta)}
        return choice | (
            {"finish_reason": "tool_calls"} if self.made_calls(delta) and not self.parser_config.named else {}
        )

    def _logprobs(self, delta: Delta) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            return {
                "token": self.token_name(token),
                "logprob": floored(logprob),
                "bytes": list(self.tokenizer.piece(token)),
            }

        def alternatives(scored: Scored) -> list[Json]:
            return [entry(*item[:2]) for item in (scored.ranked if scored.is_listed else scored.top)]

        if not self._body.logprobs:
            return None
        scores = delta.logprobs
        return {
            "content": [
                written(entry(item.token, item.logprob) | {"top_logprobs": alternatives(item)}) for item in scores
            ]
        }

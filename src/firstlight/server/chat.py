"""POST /v1/chat/completions."""

from collections.abc import Iterator

from firstlight.engine.request import Delta
from firstlight.errors import RequestError
from firstlight.server.openai import OpenAiExchange, floored
from firstlight.server.protocol import ChatBody, parse_body
from firstlight.server.replies import Json
from firstlight.server.service import Service


class ChatCompletion(OpenAiExchange):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, content: bytearray, request_id: str) -> None:
        body = self._body = parse_body(content, ChatBody)
        service.check_model(body.model)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        settled = {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
        if body.max_completion_tokens is not None:
            settled["max_tokens"] = body.max_completion_tokens
        params = body.sampling({"max_tokens": None} | service.intake.defaults, **settled)
        continues = bool(body.continue_final_message)
        prompt = service.intake.chat_prompt(
            body.messages,
            bool(body.add_special_tokens),
            add_generation_prompt=not continues if body.add_generation_prompt is None else body.add_generation_prompt,
            continue_final_message=continues,
            variables=body.chat_template_kwargs,
        )
        super().__init__(service, body, f"chatcmpl-{request_id}", [prompt], params)
        self._opened: set[int] = set()

    def whole_choice(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": delta.text}
        return self.common_fields(delta) | {"message": message, "logprobs": self._logprobs(delta)}

    def choice_pieces(self, delta: Delta) -> Iterator[Json]:
        if delta.index not in self._opened:
            self._opened.add(delta.index)
            opening = {"role": "assistant", "content": ""}
            yield {"index": delta.index, "delta": opening, "logprobs": None, "finish_reason": None}
        if delta.text or delta.finish_reason or delta.logprobs or self._body.return_token_ids:
            yield self.common_fields(delta) | {"delta": {"content": delta.text}, "logprobs": self._logprobs(delta)}

    def extras(self, first: Delta) -> Json:
        extras: Json = {"prompt_token_ids": first.request.prompt.tokens} if self._body.return_token_ids else {}
        return extras | ({} if self._body.prompt_logprobs is None else {"prompt_logprobs": self.prompt_logprobs(first)})

    def _logprobs(self, delta: Delta) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            return {
                "token": self.token_name(token),
                "logprob": floored(logprob),
                "bytes": list(self.tokenizer.piece(token)),
            }

        content = [
            entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*item) for item in scored.top]}
            for scored in delta.logprobs
        ]
        return {"content": content} if self._body.logprobs else None

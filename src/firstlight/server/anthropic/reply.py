"""POST /v1/messages."""

import json
import re
from collections.abc import Iterator

from firstlight.engine.delta import Delta, Scored
from firstlight.errors import RequestError
from firstlight.server.anthropic.request import OWN_NAMES, as_chat
from firstlight.server.openai.content_blocks import ContentBlock, ContentBlockExchange
from firstlight.server.openai.sealed import seal
from firstlight.server.openai.translation import arguments_object, own_field_names
from firstlight.server.replies import Json, anthropic_error_body
from firstlight.server.service import Service

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
OVERFLOW = re.compile(r"maximum context length is .* the prompt has (?:at least )?(\d+)")


def _input(block: ContentBlock) -> Json:
    """Always an object. Text that is none goes to the client under a key that no tool has, to be refused there."""
    if (parsed := arguments_object(block.text)) is not None:
        return parsed
    return {} if block.is_cut or not block.text else {"INVALID_JSON": block.text}


def _delta(block: ContentBlock, text: str) -> Json:
    kind, key = DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


class Messages(ContentBlockExchange):
    cuts_max_tokens = True  # agents ask for what Claude could write, whatever the model

    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        if fields.get("max_tokens") is None:
            raise RequestError("max_tokens is required.", "max_tokens")
        try:
            with own_field_names(fields, OWN_NAMES):
                body, chat = as_chat(service, fields)
                super().__init__(service, chat, request_id, prewarm=body.max_tokens == 0)
        except RequestError as error:
            if error.param != "messages" or not (length := OVERFLOW.search(str(error))):
                raise
            # Claude Code knows Anthropic's wording, and answers it by summarizing the conversation.
            known = f"prompt is too long: {length[1]} tokens > {service.intake.context - 1} maximum"
            raise RequestError(f"{known}. {error}", "messages") from error
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._eager_tools = {tool.get("name") for tool in body.tools or [] if tool.get("eager_input_streaming")}
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": self.model_name}

    def _content(self, block: ContentBlock) -> Json:
        if block.kind == "call":
            call_id = block.call_id or f"toolu_{block.key}"
            return {"type": "tool_use", "id": call_id, "name": block.name, "input": _input(block)}
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if self._omits_thinking:  # the signature brings it back, for the template to show on the next turn
            return {"type": "thinking", "thinking": "", "signature": seal(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": block.key}

    def _usage(self, written: int | None = None) -> Json:
        """The three counts of input add up to the prompt."""
        written = self.cache_written if written is None else written
        return {
            "input_tokens": self.prompt_tokens - self.cache_read - written,
            "cache_read_input_tokens": self.cache_read,
            "cache_creation_input_tokens": written,
            "output_tokens": self.generated,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens()},
        }

    def _stop(self, last: Delta) -> Json:
        if last.finish_reason == "length" or not self.generated:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self.made_calls(last):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        sequence = last.stop_reason if isinstance(last.stop_reason, str) else None
        return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}

    def whole(self, last: Delta) -> Json:
        content = [self._content(block) for block in self.blocks]
        return self._head | {"content": content, "usage": self._usage()} | self._stop(last)

    def on_start(self) -> Iterator[Json]:
        """As in vLLM, what the request added to the cache is counted at the stream's end."""
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(written=0)}
        yield {"type": "message_start", "message": self._head | empty}

    def on_idle(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def on_open(self, block: ContentBlock) -> Iterator[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def on_text(self, block: ContentBlock, text: str, logprobs: list[Scored]) -> Iterator[Json]:
        if not (block.kind == "reasoning" and self._omits_thinking):
            yield _delta(block, "" if self._holds_back(block) else text)  # an empty one still shows progress

    def _holds_back(self, block: ContentBlock) -> bool:
        """As Anthropic does, unless the tool asks otherwise: the SDKs raise at input that is not valid JSON."""
        return block.kind == "call" and block.name not in self._eager_tools

    def on_close(self, block: ContentBlock) -> Iterator[Json]:
        if self._holds_back(block):
            yield _delta(block, json.dumps(_input(block), ensure_ascii=False))
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": self._content(block)["signature"]}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def on_end(self, last: Delta) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(last), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_error(self, error: Exception) -> Iterator[Json]:
        yield anthropic_error_body(error)

"""POST /v1/responses."""

import itertools
import time
import uuid
from collections.abc import Iterator

import msgspec

from firstlight.engine.delta import Delta, Scored
from firstlight.server.access import caller
from firstlight.server.openai.content_blocks import ContentBlock, ContentBlockExchange
from firstlight.server.openai.exchange import floored
from firstlight.server.openai.translation import left_out, own_field_names
from firstlight.server.replies import Json, error_body, written
from firstlight.server.responses.history import kept
from firstlight.server.responses.items import Format
from firstlight.server.responses.output import OutputItems
from firstlight.server.responses.request import OWN_NAMES, SEALED_REASONING, ResponsesBody, translate
from firstlight.server.responses.store import Record, store_of
from firstlight.server.service import Service

# The settings that a response repeats: first those that the body declares, with its defaults.
ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "previous_response_id", "top_logprobs", "truncation", "store"),
    "parallel_tool_calls",
)
ECHOED_AS_SENT = ("reasoning", "user", "safety_identifier", "prompt_cache_key", "max_tool_calls")


def _echo(body: ResponsesBody, fields: Json) -> Json:
    """The request's settings, with the fields that the SDKs' types demand and a request may leave out."""
    choice, form = fields.get("tool_choice") or "auto", body.text.format or Format("text")
    tools = [{"description": ""} | tool if tool["type"] == "namespace" else tool for tool in body.tools]
    shown = msgspec.to_builtins(form) if form.type == "json_schema" else {"type": form.type}
    echo = {name: getattr(body, name) for name in ECHOED} | {name: fields.get(name) for name in ECHOED_AS_SENT}
    return echo | {
        "tools": tools,
        "tool_choice": {"type": "function"} | choice if isinstance(choice, dict) else choice,
        "text": {"format": shown, "verbosity": body.text.verbosity},
    }


class Responses(ContentBlockExchange):
    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        with own_field_names(fields, OWN_NAMES):
            asked = translate(service, fields)
            super().__init__(service, asked.chat, request_id, bool(asked.body.prompt_cache_options.prewarm))
        body, params = asked.body, self.requests[0].params
        self._numbers = itertools.count()
        self._items = OutputItems(asked.toolbox, SEALED_REASONING in body.include, self._logprob_entry)
        self._head = _echo(body, fields) | {
            # A client can choose its request's id, so a stored response gets one that nobody can guess.
            "id": f"resp_{uuid.uuid4().hex if body.store else request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "background": False,
            "service_tier": "default",
            "status": "in_progress",
            "output": [],
        }
        self._head |= dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        self._head_size = len(msgspec.json.encode(self._head))
        self._store, self._owner, self._salt = store_of(service), caller.get(), asked.history.cache_salt
        self._inputs = list(map(kept, asked.history.own)) if body.store else []

    def size_of(self, delta: Delta) -> int:
        return super().size_of(delta) + self._head_size * bool(delta.finish_reason or not self._opened)

    def _logprob_entry(self, scored: Scored) -> msgspec.Raw:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self.token_name(token), "logprob": floored(logprob), "bytes": list(piece(token))}

        piece = self.tokenizer.piece
        return written(entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*top) for top in scored.top]})

    def whole(self, last: Delta) -> Json:
        cut = last.finish_reason == "length" and self.generated > 0
        response = self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": None if cut else int(time.time()),
            "output": list(map(self._items.item, self.blocks)),
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cache_read, "cache_write_tokens": self.cache_written},
                "output_tokens": self.generated,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens()},
                "total_tokens": self.prompt_tokens + self.generated,
            },
        }
        return response | {"store": response["store"] and self._keep(response)}

    def _keep(self, response: Json) -> bool:
        items = (self._items.item(block, with_logprobs=False) for block in self.blocks)
        outputs = {item["id"]: kept(item) for item in items}
        previous, content = response["previous_response_id"] or None, msgspec.json.encode(response)
        if self._store.put(Record(response["id"], self._owner, self._salt, previous, self._inputs, outputs, content)):
            return True
        left_out("a response to store", f"its conversation alone is above the store's {self._store.limits}")
        return False

    def on_start(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._head}
        yield {"type": "response.in_progress", "response": self._head}

    def on_idle(self) -> Iterator[Json]:
        yield from self.first_events() or [{"type": "response.in_progress", "response": self._head}]

    def on_open(self, block: ContentBlock) -> Iterator[Json]:
        return self._items.opened(block)

    def on_text(self, block: ContentBlock, text: str, logprobs: list[Scored]) -> Iterator[Json]:
        return self._items.grown(block, text, logprobs)

    def on_close(self, block: ContentBlock) -> Iterator[Json]:
        return self._items.closed(block)

    def on_end(self, last: Delta) -> Iterator[Json]:
        response = self.whole(last)
        yield {"type": f"response.{response['status']}", "response": response}

    def on_error(self, error: Exception) -> Iterator[Json]:
        """The SDKs raise at the first event. Codex reads only the second."""
        details = error_body(error)["error"]
        message, code = details["message"], "invalid_prompt" if details["code"] == 400 else "server_error"
        yield details | {"type": "error", "code": details["type"], "error": details}
        failed = {"status": "failed", "store": False, "error": {"code": code, "message": message}}
        yield {"type": "response.failed", "response": self._head | failed}

    def numbered(self, payload: Json) -> Json:
        return payload | {"sequence_number": next(self._numbers)}

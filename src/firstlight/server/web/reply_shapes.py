"""What each route replies, for /openapi.json.

A dict stands for an object that has at least those fields, a list of one shape for an array, and a type for itself.
"""

from typing import Any, Literal

import msgspec

from firstlight.server.replies import Json

_HEAD = {"id": str, "object": str, "created": int, "model": str}
_INPUT_USAGE = {"prompt_tokens": int, "total_tokens": int}
_USAGE = _INPUT_USAGE | {
    "completion_tokens": int,
    "prompt_tokens_details": {"cached_tokens": int},
    "completion_tokens_details": {"reasoning_tokens": int},
}
_CHOICE = {
    "index": int,
    "finish_reason": Literal["stop", "length", "tool_calls", "repetition"],
    "stop_reason": int | str | None,
    "logprobs": Json | None,
    "token_ids": list[int] | None,
}
_MESSAGE = {"role": Literal["assistant"], "content": str | None, "reasoning": str | None, "tool_calls?": list[Json]}
_CHAT = _HEAD | {"choices": [_CHOICE | {"message": _MESSAGE}], "usage": _USAGE}
_MODEL = {"id": str, "object": str, "created": int, "root": str, "parent": str | None, "max_model_len": int}
_RESPONSE = {
    "id": str,
    "model": str,
    "status": Literal["completed", "incomplete"],
    "output": [{"id": str, "type": str, "content?": list[Json], "name?": str, "arguments?": str, "call_id?": str}],
    "usage": {"input_tokens": int, "output_tokens": int, "total_tokens": int},
}
_RANKED = {"index": int, "relevance_score": float, "document?": Json}
_RANKING = {"id": str, "model": str, "results": [_RANKED], "usage": _INPUT_USAGE}


def _listing(**entry: Any) -> Json:
    return _HEAD | {"data": [{"index": int} | entry], "usage": _INPUT_USAGE}


# By method and path. A field whose name ends in ? may be missing.
SHAPES: dict[str, Json] = {
    "POST /v1/completions": _HEAD | {"choices": [_CHOICE | {"text": str}], "usage": _USAGE},
    "POST /v1/chat/completions": _CHAT,
    "POST /v1/chat/completions/batch": _CHAT,
    "POST /v1/responses": _RESPONSE,
    "GET /v1/responses/{response_id}": _RESPONSE,
    "POST /v1/responses/input_tokens": {"input_tokens": int},
    "POST /v1/messages": {
        "id": str,
        "model": str,
        "content": [{"type": str, "text?": str, "thinking?": str, "id?": str, "name?": str, "input?": Json}],
        "stop_reason": str,
        "stop_sequence": str | None,
        "usage": {"input_tokens": int, "cache_read_input_tokens": int, "output_tokens": int},
    },
    "POST /v1/messages/count_tokens": {"input_tokens": int},
    "POST /v1/embeddings": _listing(embedding=list[float] | str),
    "POST /classify": _listing(label=str | None, probs=list[float], num_classes=int),
    **dict.fromkeys(["POST /score", "POST /v1/score"], _listing(score=float)),
    **dict.fromkeys(["POST /rerank", "POST /v1/rerank", "POST /v2/rerank"], _RANKING),
    "POST /tokenize": {"count": int, "max_model_len": int, "tokens": list[int], "token_strs": list[str | None] | None},
    "POST /detokenize": {"prompt": str},
    "GET /v1/models": {"object": str, "data": [_MODEL]},
    "GET /v1/models/{name}": _MODEL,
    "GET /load": {"server_load": int},
    "GET /version": {"version": str},
}


def schema_of(shape: Any) -> Json:
    if isinstance(shape, list):
        return {"type": "array", "items": schema_of(shape[0])}
    if not isinstance(shape, dict):
        return msgspec.json.schema(shape)
    properties = {name.removesuffix("?"): schema_of(own) for name, own in shape.items()}
    return {"type": "object", "properties": properties, "required": [name for name in shape if name in properties]}

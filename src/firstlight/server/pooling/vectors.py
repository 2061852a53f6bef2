"""The routes that make a vector of each input: /v1/embeddings, /pooling, /classify and Cohere's /v2/embed."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from firstlight.engine.delta import Delta
from firstlight.errors import RequestError
from firstlight.frontend.pooling.call import Conversation, Input, input_prompts, text_of
from firstlight.frontend.pooling.options import INPUT_TYPES, InputOptions
from firstlight.frontend.pooling.prompts import PromptMaker
from firstlight.frontend.pooling.results import Postprocessor
from firstlight.ir.floats import Array
from firstlight.server.parsing import convert
from firstlight.server.pooling.exchange import PoolingExchange
from firstlight.server.pooling.protocol import ClassifyBody, CohereEmbedBody, EmbeddingsBody, first_given
from firstlight.server.replies import Json, written
from firstlight.server.service import Service

DTYPES: dict[str, Any] = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}


def _packed(vectors: Array, dtype: str | None, endianness: str | None) -> Iterator[bytes]:
    """Each vector's bytes, which msgspec writes as base64."""
    rounded = np.ascontiguousarray(vectors, DTYPES[dtype or "float32"])
    words = rounded.view(f"u{rounded.itemsize}")
    return (row.tobytes() for row in words.astype(f"{'>' if endianness == 'big' else '<'}u{rounded.itemsize}"))


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _input(item: Any, where: str) -> Input:
    if _is_conversation(item):
        return Conversation(item)
    return item if isinstance(item, list) else text_of(item, where)


class _Vectors(PoolingExchange):
    def read(self, body: ClassifyBody, options: InputOptions) -> None:
        if (body.input is None) == (body.messages is None):
            raise RequestError("The request needs either input or messages.", "input")
        name, given = ("input", body.input) if body.messages is None else ("messages", body.messages)
        is_one = isinstance(given, str) or _is_conversation(given) or (given and isinstance(given[0], int))
        items: Any = [given] if is_one else given
        self.check_count(len(items), name)
        inputs = [
            Conversation(item) if name == "messages" else _input(item, f"input[{index}]")
            for index, item in enumerate(items)
        ]
        self.add(input_prompts(PromptMaker(self._service.intake, self.pooling, options, name), inputs), name)


class Embeddings(_Vectors):
    kind, key, prefix = "embedding", "embedding", "embd"

    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        body = self._body = convert(fields, EmbeddingsBody)
        input_type = body.task if body.task in INPUT_TYPES else None
        task = None if input_type else body.task
        super().__init__(service, body, task or (None if self.kind == "pooling" else "embed"), self.prefix, request_id)
        if self.kind == "embedding" and task not in (None, "embed"):
            raise RequestError(f"This route embeds. For the task {task}, use /pooling or /{task}.", "task")
        activates = first_given(body.use_activation, body.normalize, body.normalized, body.activation)
        self._postprocess = Postprocessor(self.pooling, first_given(body.dimensions, body.output_dimension), activates)
        prompt_name = first_given(body.prompt_name, body.input_type, input_type)
        self.read(body, dataclasses.replace(body.options(), prompt_name=prompt_name))

    def reply(self, deltas: list[Delta]) -> Json:
        body, vectors = self._body, self._postprocess(self.vectors(deltas))
        is_packed = (body.encoding_format or body.embedding_type) == "base64"
        rows = _packed(vectors, body.embed_dtype, body.endianness) if is_packed else (row.tolist() for row in vectors)
        return self.listing(
            [written({"index": index, "object": self.kind, self.key: row}) for index, row in enumerate(rows)]
        )


class Pooled(Embeddings):
    """The model's own task, whichever that is."""

    kind, key, prefix = "pooling", "data", "pool"


class Classification(_Vectors):
    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        body = convert(fields, ClassifyBody)
        super().__init__(service, body, "classify", "classify", request_id)
        self._postprocess = Postprocessor(self.pooling, None, first_given(body.use_activation, body.activation))
        self.read(body, body.options())

    def reply(self, deltas: list[Delta]) -> Json:
        labels, entries = dict(enumerate(self.pooling.labels)), []
        for index, row in enumerate(self._postprocess(self.vectors(deltas))):
            label = labels.get(int(row.argmax()))
            entries.append(written({"index": index, "label": label, "probs": row.tolist(), "num_classes": len(row)}))
        return self.listing(entries)


class CohereEmbeddings(PoolingExchange):
    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        body = self._body = convert(fields, CohereEmbedBody)
        super().__init__(service, body, "embed", "embd", request_id)
        if body.images or (body.texts is None) == (body.inputs is None):
            raise RequestError("The request needs either texts or inputs. This model takes no pictures.", "texts")
        name = "inputs" if body.texts is None else "texts"
        self.check_count(len(getattr(body, name)), name)
        texts = [text_of(item, f"{name}[{index}]") for index, item in enumerate(getattr(body, name))]
        self._postprocess = Postprocessor(self.pooling, body.output_dimension, body.use_activation)
        options = dataclasses.replace(body.options(), prompt_name=first_given(body.prompt_name, body.input_type))
        if body.max_tokens is not None:
            if body.truncate == "NONE":
                raise RequestError("max_tokens cuts texts, so truncate cannot be NONE.", "max_tokens")
            options = dataclasses.replace(options, truncate_prompt_tokens=min(body.max_tokens, service.intake.context))
        self.add(PromptMaker(service.intake, self.pooling, options, name).texts(texts), name)

    def reply(self, deltas: list[Delta]) -> Json:
        vectors = self._postprocess(self.vectors(deltas))
        bits = np.packbits(vectors >= 0, axis=1)
        rows = {
            "float": (row.tolist() for row in vectors),
            "base64": _packed(vectors, None, None),
            "ubinary": (row.tolist() for row in bits),
            "binary": ((row.astype(int) - 128).tolist() for row in bits),
        }
        kinds = dict.fromkeys(self._body.embedding_types or ["float"])
        return {
            "id": self.id,
            "response_type": "embeddings_by_type",
            "embeddings": {kind: [written(row) for row in rows[kind]] for kind in kinds},
            "texts": self._body.texts,
            "meta": {"api_version": {"version": "2"}, "billed_units": {"input_tokens": self.usage["total_tokens"]}},
        }

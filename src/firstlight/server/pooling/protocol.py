"""The bodies of pooling requests: vLLM's fields, and other APIs' names for them. A null field counts as unset."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from firstlight.errors import RequestError
from firstlight.frontend.pooling.options import InputOptions
from firstlight.server.verdicts import EVERYWHERE, Verdict, refused, without_bearing

Count = Annotated[int, msgspec.Meta(ge=0)]
Texts = str | dict[str, Any] | list[str | dict[str, Any]]
SIDES = {"START": "left", "END": "right"}
VERDICTS = (
    EVERYWHERE
    | refused("padding", "these models were trained to ignore it", "do_not_pad", False)
    | refused("late_chunking return_multivector", "each input is embedded alone, as one vector")
    | refused("relevant_spans return_embeddings", "a document gets a score alone")
    | refused("instruction instruct", "write it into the text, or set prompt_name")  # the routes for pairs take them
    | refused("embd_normalize", "use_activation switches normalizing on or off", 2)  # llama.cpp's; 2 is Euclidean
    | refused("raw_scores", "use_activation=false gives logits")
    | refused("lora_path", "name the adapter as the model")
    | refused("stream", "the reply comes whole")
    | without_bearing("max_chunks_per_doc")  # no document is split
)


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


class PoolingBody(msgspec.Struct, kw_only=True):
    verdicts: ClassVar[dict[str, Verdict]] = VERDICTS

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    truncate: bool | Literal["NONE", "START", "END"] | None = None  # Jina's and Cohere's
    truncation: bool | None = None  # Voyage's
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None  # Text Embeddings Inference's
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    activation: bool | None = None  # its name in older versions of vLLM
    prompt_name: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    priority: int | None = None

    def options(self) -> InputOptions:
        asks = self.truncation or self.truncate not in (None, False, "NONE")
        side = self.truncation_side or self.truncation_direction or SIDES.get(str(self.truncate))
        return InputOptions(
            truncate_prompt_tokens=first_given(self.truncate_prompt_tokens, -1 if asks else None),
            truncation_side=side and side.lower(),
            add_special_tokens=self.add_special_tokens,
            prompt_name=self.prompt_name,
            chat_template_kwargs=self.chat_template_kwargs or {},
        )


class ClassifyBody(PoolingBody, kw_only=True):
    input: str | list[Any] | None = None
    messages: list[Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def options(self) -> InputOptions:
        if self.add_generation_prompt and self.continue_final_message:
            message = "Cannot set both `continue_final_message` and `add_generation_prompt` to True."
            raise RequestError(message, "continue_final_message")
        return dataclasses.replace(
            super().options(),
            add_generation_prompt=bool(self.add_generation_prompt),
            continue_final_message=bool(self.continue_final_message),
        )


class EmbeddingsBody(ClassifyBody, kw_only=True):
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] | None = None
    endianness: Literal["native", "big", "little"] | None = None
    task: str | None = None  # vLLM's, or on /v1/embeddings also Jina's kind of input
    normalize: bool | None = None  # use_activation, in older versions of vLLM
    normalized: bool | None = None  # Jina's, as is the next
    embedding_type: Literal["float", "base64"] | None = None
    input_type: str | None = None  # Voyage's, as are the next two
    output_dimension: int | None = None
    output_dtype: Literal["float"] | None = None


class CohereEmbedBody(PoolingBody, kw_only=True):
    texts: list[str] | None = None
    inputs: list[dict[str, Any]] | None = None
    images: list[Any] | None = None
    input_type: str | None = None
    output_dimension: int | None = None
    embedding_types: list[Literal["float", "base64", "binary", "ubinary"]] | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


class PairsBody(PoolingBody, kw_only=True):
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    instruction: str | None = None
    instruct: str | None = None  # SGLang's name for it

    def options(self) -> InputOptions:
        instruction = {"instruction": text} if (text := self.instruction or self.instruct) else {}
        return dataclasses.replace(
            super().options(),
            max_tokens_per_query=self.max_tokens_per_query or 0,
            max_tokens_per_doc=self.max_tokens_per_doc or 0,
            chat_template_kwargs=instruction | (self.chat_template_kwargs or {}),
        )


class ScoreBody(PairsBody, kw_only=True):
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


class RerankBody(PairsBody, kw_only=True):
    query: str | dict[str, Any]
    documents: Texts
    top_n: Count | None = None
    top_k: Count | None = None  # Voyage's name for it
    return_documents: bool | None = None
    rank_fields: list[str] | None = None

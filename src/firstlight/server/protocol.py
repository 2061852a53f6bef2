"""The bodies of OpenAI's requests, with vLLM's additions. A null field counts as unset."""

import re
from typing import Any, TypeVar

import msgspec

from firstlight.config.sampling import SamplingParams
from firstlight.errors import RequestError

MAX_TEMPERATURE = 2
Body = TypeVar("Body", bound=msgspec.Struct)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(msgspec.Struct, kw_only=True):
    """The fields that SamplingParams has under the same name and meaning."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    skip_special_tokens: bool | None = None


class GenerationBody(SamplingFields, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    user: str | None = None

    def sampling(self, defaults: dict[str, Any], **settled: Any) -> SamplingParams:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        if (self.temperature or 0) > MAX_TEMPERATURE:
            raise RequestError(f"temperature must be from 0 to {MAX_TEMPERATURE}.", "temperature")
        given = {name: value for name in SamplingFields.__struct_fields__ if (value := getattr(self, name)) is not None}
        return SamplingParams(**defaults | given | settled)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    suffix: str | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def parse_body(content: bytes | bytearray, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(msgspec.json.decode(content), kind, strict=False)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)|field `(\w+)`", str(error))
        message = str(error).replace("`$.", "`").replace(" - at ", " at ")
        raise RequestError(f"{message:.500}.", field[1] or field[2] if field else None) from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from error

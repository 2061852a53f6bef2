"""The bodies of OpenAI's requests, with vLLM's additions. A null field counts as unset."""

from typing import Any

import msgspec

from firstlight.config import limits
from firstlight.config.sampling import SamplingParams
from firstlight.errors import RequestError
from firstlight.server.openai.constraints import ConstraintFields, ToolChoice

MAX_TEMPERATURE = 2


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(ConstraintFields, kw_only=True):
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
    best_of: int | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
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
        given = {name: value for name in SamplingFields.__annotations__ if (value := getattr(self, name)) is not None}
        params = SamplingParams(**defaults | given | settled)
        limits.check_limit(max(params.n, self.best_of or 0), limits.CHOICES, "choices", "n")
        for name, most in (("stop", limits.STOP_STRINGS), ("bad_words", limits.BAD_WORDS)):
            phrases = getattr(params, name)
            limits.check_limit(len(phrases), most, f"entries in {name}", name)
            limits.check_limit(max(map(len, phrases), default=0), limits.PHRASE_LENGTH, "characters in one entry", name)
        return params


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    store: bool | None = None
    metadata: dict[str, Any] | None = None

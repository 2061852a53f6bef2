"""The bodies of OpenAI's requests, with vLLM's additions. A null field counts as unset."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from firstlight.config import limits
from firstlight.config.sampling import RepetitionDetectionParams, SamplingParams
from firstlight.errors import RequestError
from firstlight.server.openai import dialects
from firstlight.server.openai.constraints import ConstraintFields, ToolChoice
from firstlight.server.verdicts import Verdict

MAX_TEMPERATURE = 2
# Beams are ranked by the model's own logprobs, which none of these would reach. By field, its neutral value.
NOT_FOR_BEAMS: dict[str, object] = {
    "repetition_penalty": 1,
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_tokens"), 0),
    "logit_bias": {},
    "bad_words": [],
    "logprob_token_ids": [],
    "prompt_logprobs": None,
    "repetition_detection": RepetitionDetectionParams(),
    "thinking_token_budget": -1,
}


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
    logprob_token_ids: list[int] | None = None
    repeat_last_n: int | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    thinking_token_budget: int | None = None
    stream_interval: int | None = None
    skip_reading_prefix_cache: bool | None = None


class GenerationBody(SamplingFields, kw_only=True):
    verdicts: ClassVar[dict[str, Verdict]] = dialects.VERDICTS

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
    max_completion_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    n_predict: int | None = None  # below 0 for the rest of the context; any other value has become max_tokens
    use_beam_search: bool | None = None
    length_penalty: Annotated[float, msgspec.Meta(ge=-limits.LENGTH_PENALTY, le=limits.LENGTH_PENALTY)] | None = None

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def sampling(self, defaults: dict[str, Any], **settled: Any) -> SamplingParams:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        if self.stream and self.prompt_logprobs:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        if (self.temperature or 0) > MAX_TEMPERATURE:
            raise RequestError(f"temperature must be from 0 to {MAX_TEMPERATURE}.", "temperature")
        if self.logprob_token_ids and settled.get("logprobs") is None:
            raise RequestError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
        given = {name: value for name in SamplingFields.__annotations__ if (value := getattr(self, name)) is not None}
        if self.asked_tokens is not None or self.n_predict:
            given["max_tokens"] = self.asked_tokens
        if self.use_beam_search:
            for name, neutral in NOT_FOR_BEAMS.items():
                if (given | settled).get(name) not in (None, neutral):
                    raise RequestError(f"{name} cannot be combined with use_beam_search.", name)
            settled["temperature"] = 1  # nothing is drawn, so several choices need no randomness
        params = SamplingParams(**defaults | given | settled)
        limits.check_limit(max(params.n, self.best_of or 0), limits.CHOICES, "choices", "n")
        for name, most in (("stop", limits.STOP_STRINGS), ("bad_words", limits.BAD_WORDS)):
            phrases = getattr(params, name)
            limits.check_limit(len(phrases), most, f"entries in {name}", name)
            limits.check_limit(max(map(len, phrases), default=0), limits.PHRASE_LENGTH, "characters in one entry", name)
        return params


class CompletionBody(GenerationBody, kw_only=True):
    verdicts: ClassVar[dict[str, Verdict]] = dialects.COMPLETION_VERDICTS
    respelled = staticmethod(dialects.respelled)

    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None


class ChatBody(GenerationBody, kw_only=True):
    respelled = staticmethod(dialects.respelled_chat)

    messages: list[dict[str, Any]]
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
    chat_template: str | None = None
    return_prompt_text: bool | None = None

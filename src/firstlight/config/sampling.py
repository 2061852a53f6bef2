"""How one request samples, with vLLM's names and defaults."""

import copy
import math
from dataclasses import InitVar, dataclass
from enum import IntEnum
from numbers import Integral, Real
from typing import Any

from firstlight.config import limits
from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError

GREEDY_BELOW = 1e-5
NO_WATERMARK = "watermarking is not supported: firstlight has no watermark."


def _as_list(value: Any, name: str, kind: type) -> list[Any]:
    values = [] if value is None else [value] if isinstance(value, str) else value
    items: list[Any] = list(values) if hasattr(values, "__iter__") else [None]
    if not all(issubclass(found, kind) for found in set(map(type, items))) or (kind is str and "" in items):
        raise RequestError(f"{name} must be a list of {'non-empty strings' if kind is str else 'token ids'}.", name)
    return items if kind is str else list(map(int, items))


class _Checked:
    def _within(
        self,
        name: str,
        low: float,
        high: float = math.inf,
        *,
        whole: bool = False,
        above: bool = False,
        optional: bool = False,
    ) -> None:
        """Checks a field's range, and makes it a plain int or float. With `above`, `low` itself is out."""
        value: Any = getattr(self, name)
        if value is None and optional:
            return
        is_number = isinstance(value, Integral if whole else Real)
        if not is_number or not (low < value if above else low <= value) or not value <= high:
            bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" if high < 1e30 else "")
            kind = "a whole number" if whole else "a number"
            raise RequestError(f"{name} must be {kind}, {bounds}, but it is {value!r:.40}.", name)
        setattr(self, name, int(value) if whole else float(value))


class RequestOutputKind(IntEnum):
    """What AsyncLLM yields: all of the output so far, only what is new, or nothing until the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class RepetitionDetectionParams:
    """Ends a choice whose last tokens are one pattern, `min_count` times over. A `max_pattern_size` of 0 is off."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        if not (
            all(isinstance(value, Integral) for value in vars(self).values())
            and 0 <= self.min_pattern_size <= self.max_pattern_size <= limits.PATTERN_TOKENS
            and (self.min_count >= 2 or not self.max_pattern_size)
        ):
            sizes = f"0 <= min_pattern_size <= max_pattern_size <= {limits.PATTERN_TOKENS}"
            message = f"repetition_detection needs whole numbers, with {sizes}, and a min_count of at least 2."
            raise RequestError(message, "repetition_detection")


@dataclass(kw_only=True)
class SamplingParams(_Checked):
    """Settings for generating from one prompt. A wrong value raises RequestError.

    `max_tokens=None` means the rest of the context. With `seed`, choice i repeats a single request with seed + i.
    `logprobs` and `prompt_logprobs` count the alternatives to report beside each token; they come from the model's
    own distribution, before temperature, penalties and `logit_bias`. -1 asks for the whole vocabulary, and
    `logprob_token_ids` for exactly those tokens.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: InitVar[StructuredOutputsParams | None] = None  # the older name of structured_outputs
    detokenize: bool = True
    skip_special_tokens: bool = True
    logprob_token_ids: list[int] | None = None
    repeat_last_n: int | None = None  # llama.cpp's: the three penalties see only this many of the last tokens
    repetition_detection: RepetitionDetectionParams | None = None
    thinking_token_budget: int | None = None  # after this many tokens of reasoning, its end marker is forced
    trace_decode_token_ids: list[int] | None = None  # the output, given in advance, so as to score it
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    stream_interval: int | None = None  # tokens in each piece of a stream, but for the first and the last
    skip_reading_prefix_cache: bool | None = None
    # These change nothing: no space is ever added between special tokens, and there are no plug-ins.
    spaces_between_special_tokens: bool = True
    extra_args: dict[str, Any] | None = None
    flat_logprobs: bool = False
    skip_clone: bool = False
    output_text_buffer_length: int = 0
    routed_experts_prompt_start: int = 0
    # These are refused if they ask for anything.
    watermarking: bool | None = None
    prompt_logprob_token_ids: Any = None
    prompt_logprob_start: int | None = None

    def __post_init__(self, guided_decoding: StructuredOutputsParams | None) -> None:
        self.structured_outputs = self.structured_outputs or guided_decoding
        if self.output_kind in list(RequestOutputKind):  # a plain number, once it has been saved as JSON
            self.output_kind = RequestOutputKind(self.output_kind)
        for name, kind in (
            ("structured_outputs", StructuredOutputsParams),
            ("repetition_detection", RepetitionDetectionParams),
            ("output_kind", RequestOutputKind),
        ):
            if not isinstance(getattr(self, name), (kind, type(None))):
                raise RequestError(f"{name} must be a {kind.__name__}.", name)
        self._check_numbers()
        self._check_lists()
        if self.n > 1 and self.temperature < GREEDY_BELOW:
            raise RequestError(f"n is {self.n}, but at temperature 0 every choice would be the same.", "n")
        if self.stop and not self.detokenize:
            raise RequestError("Stop strings need detokenize=True.", "stop")
        if self.trace_decode_token_ids and self.structured_outputs:
            raise RequestError("trace_decode_token_ids leaves nothing to constrain.", "trace_decode_token_ids")
        if self.watermarking:
            raise RequestError(NO_WATERMARK, "watermarking")
        for name in ("prompt_logprob_token_ids", "prompt_logprob_start"):
            if getattr(self, name) is not None:
                raise RequestError(f"{name} is not supported: use prompt_logprobs, or logprob_token_ids.", name)

    def _check_numbers(self) -> None:
        self._within("n", 1, whole=True)
        self._within("temperature", 0, 1e30)
        self._within("top_p", 0, 1, above=True)
        self._within("top_k", -1, whole=True)
        self._within("min_p", 0, 1)
        self._within("presence_penalty", -2, 2)
        self._within("frequency_penalty", -2, 2)
        self._within("repetition_penalty", 1e-6, 10**6)
        self._within("seed", -(2**63), 2**64, whole=True, optional=True)
        self._within("max_tokens", 1 if self.prompt_logprobs is None else 0, whole=True, optional=True)
        self._within("min_tokens", 0, math.inf if self.max_tokens is None else self.max_tokens, whole=True)
        self._within("stream_interval", 1, whole=True, optional=True)
        for name in ("logprobs", "prompt_logprobs", "repeat_last_n", "thinking_token_budget"):
            self._within(name, -1, whole=True, optional=True)
        for name in ("seed", "repeat_last_n", "thinking_token_budget"):
            if getattr(self, name) == -1:  # how vLLM and llama.cpp spell unset
                setattr(self, name, None)

    def _check_lists(self) -> None:
        self.stop = _as_list(self.stop, "stop", str)
        self.bad_words = _as_list(self.bad_words, "bad_words", str)
        self.stop_token_ids = _as_list(self.stop_token_ids, "stop_token_ids", Integral)
        for name in ("allowed_token_ids", "logprob_token_ids", "trace_decode_token_ids"):
            if getattr(self, name) is not None:
                setattr(self, name, _as_list(getattr(self, name), name, Integral))
        if self.allowed_token_ids == []:
            raise RequestError("allowed_token_ids must not be empty.", "allowed_token_ids")
        limits.check_limit(
            len(self.logprob_token_ids or ()), limits.LISTED_TOKENS, "logprob_token_ids", "logprob_token_ids"
        )
        if self.logit_bias is not None:
            self.logit_bias = self._checked_bias(self.logit_bias)

    @classmethod
    def from_optional(cls, **settings: Any) -> "SamplingParams":
        """None stands for a setting's default, except in `max_tokens`."""
        return cls(**{name: value for name, value in settings.items() if value is not None or name == "max_tokens"})

    def clone(self) -> "SamplingParams":
        """A deep copy."""
        return copy.deepcopy(self)

    @staticmethod
    def _checked_bias(bias: dict[int, float]) -> dict[int, float]:
        keys = bias if isinstance(bias, dict) else ()
        if words := [key for key in keys if isinstance(key, str) and not key.strip().removeprefix("-").isdecimal()]:
            raise RequestError(f"The keys of logit_bias must be token ids, unlike {words[:5]!r:.200}.", "logit_bias")
        try:
            checked = {int(token): float(value) for token, value in bias.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise RequestError("logit_bias must map token ids to numbers.", "logit_bias") from error
        if not all(abs(value) <= 100 for value in checked.values()):
            raise RequestError("The values of logit_bias must be from -100 to 100.", "logit_bias")
        return checked


@dataclass
class BeamSearchParams(_Checked):
    """Settings for a beam search, which draws nothing, so `temperature` has no effect.

    Beams are ranked by their logprob, divided by their length to the power of `length_penalty`.
    """

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    watermarking: bool | None = None
    allowed_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        self._within("beam_width", 1, whole=True)
        self._within("max_tokens", 1, whole=True)
        self._within("length_penalty", -limits.LENGTH_PENALTY, limits.LENGTH_PENALTY)
        if self.watermarking:
            raise RequestError(NO_WATERMARK, "watermarking")

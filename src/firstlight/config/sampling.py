"""How one request samples, with vLLM's names and defaults."""

import copy
import math
from dataclasses import InitVar, dataclass
from numbers import Integral, Real
from typing import Any

from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError

GREEDY_BELOW = 1e-5


def _as_list(value: Any, name: str, kind: type) -> list[Any]:
    values = [] if value is None else [value] if isinstance(value, str) else value
    items: list[Any] = list(values) if hasattr(values, "__iter__") else [None]
    if not all(issubclass(found, kind) for found in set(map(type, items))) or (kind is str and "" in items):
        raise RequestError(f"{name} must be a list of {'non-empty strings' if kind is str else 'token ids'}.", name)
    return items if kind is str else list(map(int, items))


@dataclass(kw_only=True)
class SamplingParams:
    """Settings for generating from one prompt. A wrong value raises RequestError.

    `max_tokens=None` means the rest of the context. With `seed`, choice i repeats a single request with seed + i.
    `logprobs` and `prompt_logprobs` count the alternatives to report beside each token; they come from the model's
    own distribution, before temperature, penalties and `logit_bias`.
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

    def __post_init__(self, guided_decoding: StructuredOutputsParams | None) -> None:
        self.structured_outputs = self.structured_outputs or guided_decoding
        if not isinstance(self.structured_outputs, (StructuredOutputsParams, type(None))):
            raise RequestError("structured_outputs must be a StructuredOutputsParams.", "structured_outputs")
        self._within("n", 1, whole=True)
        self._within("temperature", 0, 1e30)
        self._within("top_p", 0, 1, above=True)
        self._within("top_k", -1, whole=True)
        self._within("min_p", 0, 1)
        self._within("presence_penalty", -2, 2)
        self._within("frequency_penalty", -2, 2)
        self._within("repetition_penalty", 1e-6, 1e6)
        self._within("seed", -(2**63), 2**64, whole=True, optional=True)
        self._within("max_tokens", 1 if self.prompt_logprobs is None else 0, whole=True, optional=True)
        self._within("min_tokens", 0, math.inf if self.max_tokens is None else self.max_tokens, whole=True)
        self._within("logprobs", 0, whole=True, optional=True)
        self._within("prompt_logprobs", 0, whole=True, optional=True)
        self.stop = _as_list(self.stop, "stop", str)
        self.bad_words = _as_list(self.bad_words, "bad_words", str)
        self.stop_token_ids = _as_list(self.stop_token_ids, "stop_token_ids", Integral)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _as_list(self.allowed_token_ids, "allowed_token_ids", Integral)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids must not be empty.", "allowed_token_ids")
        if self.logit_bias is not None:
            self.logit_bias = self._checked_bias(self.logit_bias)
        if self.n > 1 and self.temperature < GREEDY_BELOW:
            raise RequestError(f"n is {self.n}, but at temperature 0 every choice would be the same.", "n")
        if self.stop and not self.detokenize:
            raise RequestError("Stop strings need detokenize=True.", "stop")

    def clone(self) -> "SamplingParams":
        """A deep copy."""
        return copy.deepcopy(self)

    @staticmethod
    def _checked_bias(bias: dict[int, float]) -> dict[int, float]:
        try:
            checked = {int(token): float(value) for token, value in bias.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise RequestError("logit_bias must map token ids to numbers.", "logit_bias") from error
        if not all(abs(value) <= 100 for value in checked.values()):
            raise RequestError("The values of logit_bias must be from -100 to 100.", "logit_bias")
        return checked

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
        value: Any = getattr(self, name)
        if value is None and optional:
            return
        is_number = isinstance(value, Integral if whole else Real)
        if not is_number or not (low < value if above else low <= value) or not value <= high:
            bounds = f"{'above' if above else 'at least'} {low:g}" + (f" and at most {high:g}" if high < 1e30 else "")
            kind = "a whole number" if whole else "a number"
            raise RequestError(f"{name} must be {kind}, {bounds}, but it is {value!r:.40}.", name)
        setattr(self, name, int(value) if whole else float(value))

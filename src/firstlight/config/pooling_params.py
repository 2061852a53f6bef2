"""What a caller may ask of a model that pools."""

import copy
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from firstlight.errors import RequestError


@dataclass
class PoolingParams:
    """vLLM's class of the same name.

    `use_activation=False` gives a classifier's logits, or an embedding that is not normalized. None follows the model.
    `dimensions` keeps that many of an embedding's first numbers, before it is normalized.
    `prompt_name` picks one of the prompts in the model's sentence-transformers files, such as "query".
    `extra_kwargs` takes `max_tokens_per_query`, `max_tokens_per_doc` and `chat_template_kwargs`, for `LLM.score`.
    `normalize`, `activation` and `truncate_prompt_tokens` are from older versions of vLLM.
    """

    use_activation: bool | None = None
    dimensions: int | None = None
    task: str | None = None
    prompt_name: str | None = None
    extra_kwargs: dict[str, Any] | None = None
    truncate_prompt_tokens: int | None = None
    normalize: bool | None = None
    activation: bool | None = None

    def __post_init__(self) -> None:
        if self.dimensions is not None and (not isinstance(self.dimensions, Integral) or self.dimensions < 1):
            raise RequestError(f"dimensions must be a whole number from 1, not {self.dimensions!r:.40}.", "dimensions")

    def clone(self) -> "PoolingParams":
        return copy.deepcopy(self)

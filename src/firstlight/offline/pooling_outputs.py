"""What LLM returns for a model that pools, with vLLM's field names."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from firstlight.ir.floats import Array

Output = TypeVar("Output")


@dataclass(eq=False)
class PoolingOutput:
    """`data` is a NumPy array of float32, where vLLM has a tensor."""

    data: Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and np.array_equal(self.data, other.data)


@dataclass(repr=False)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclass
class ClassificationOutput:
    """`probs` has a number for each of the model's labels."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[Output]):
    """The answer to one input, or to one pair."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `LLM.embed` returns for an input."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `LLM.classify` returns for an input."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `LLM.score` returns for a pair. With an embedding model, the tokens are those of both texts."""

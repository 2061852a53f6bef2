"""The engine's raw vectors, made into what the caller asked for."""

from dataclasses import dataclass

import numpy as np

from firstlight.config.pooling import Pooling
from firstlight.console import OnceLog
from firstlight.errors import EngineError, RequestError
from firstlight.ir.floats import Array

_once = OnceLog()


def unit(vectors: Array) -> Array:
    scaled: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled


@dataclass(frozen=True)
class Postprocessor:
    """Cuts and normalizes embeddings, or applies a classifier's activation.

    `use_activation` overrides whether an embedding is normalized, and can switch a classifier's activation off.
    """

    pooling: Pooling
    dimensions: int | None = None
    use_activation: bool | None = None

    def __post_init__(self) -> None:
        pooling, count = self.pooling, self.dimensions
        if count is None or (count == pooling.width and pooling.task == "embed"):
            return
        if pooling.task != "embed":
            raise RequestError(f"dimensions is for embeddings, and this model is {pooling.title}.", "dimensions")
        if not 0 < count <= pooling.width:
            message = f"dimensions is {count}. It must be from 1 to this model's {pooling.width}."
            raise RequestError(message, "dimensions")
        if pooling.dimensions and count not in pooling.dimensions:
            trained = ", ".join(map(str, pooling.dimensions))
            raise RequestError(f"dimensions is {count}, but this model was trained for {trained}.", "dimensions")
        if pooling.dimensions is None and count != pooling.default_dimensions:
            _once.warn(
                "A request set dimensions, so its vectors are cut. This model does not declare Matryoshka training, "
                "and without that a cut vector retrieves worse."
            )

    def __call__(self, vectors: Array) -> Array:
        """The last axis is the vector's."""
        if not np.isfinite(vectors).all():
            raise EngineError("The model's output for an input is not finite. Its weights may be damaged.")
        if self.pooling.task == "embed":
            normalizes = self.pooling.normalizes if self.use_activation is None else self.use_activation
            kept = vectors[..., : self.dimensions or self.pooling.default_dimensions]
            return unit(kept) if normalizes else kept
        if self.use_activation is False or self.pooling.activation == "identity":
            return vectors
        # In float64, so that high scores do not all round to 1 and lose their order.
        logits = vectors.astype(np.float64)
        is_softmax = self.pooling.activation == "softmax"
        total = np.logaddexp.reduce(logits, axis=-1, keepdims=True) if is_softmax else np.logaddexp(0, logits)
        probabilities: Array = np.exp(logits - total)
        return probabilities

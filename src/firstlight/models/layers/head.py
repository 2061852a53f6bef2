"""The small layers that act on a text's pooled vector. They run in NumPy, one vector at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from firstlight.ir.activations import IDENTITY
from firstlight.ir.floats import Array
from firstlight.ir.ops.norm import rms_norm
from firstlight.ir.weights import Matrix, Vector
from firstlight.models.layers.builder import Module

Apply = Callable[[Array], Array]


def relu(x: Array) -> Array:
    return np.maximum(x, 0)


class HeadLayer(Protocol):
    def load(self) -> Apply:
        """Reads its weights, and returns the function that applies them."""


@dataclass(frozen=True)
class Dense:
    matrix: Matrix
    bias: Vector | None = None
    activation: Apply = IDENTITY

    def load(self) -> Apply:
        weights, bias = self.matrix.dequantize(), self.bias.read() if self.bias else 0
        # Not BLAS, whose sums depend on its threads.
        return lambda x: self.activation(np.einsum("oi,i->o", weights, x) + bias)


@dataclass(frozen=True)
class LayerNorm:
    weight: Vector
    bias: Vector
    eps: float

    def load(self) -> Apply:
        weight, bias = self.weight.read(), self.bias.read()
        return lambda x: rms_norm(x - x.mean(), None, self.eps) * weight + bias


@dataclass(frozen=True)
class Head:
    mode: str  # the pooling that comes before the layers
    layers: list[HeadLayer]


def dense(module: Module, inputs: int, outputs: int, bias: bool = True, activation: Apply = IDENTITY) -> Dense:
    matrix = module.builder.weights.linear(module.path, outputs, inputs)
    return Dense(matrix, module.bias.vector(outputs) if bias else None, activation)

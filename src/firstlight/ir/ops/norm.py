"""RMS norm and layer norm."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from firstlight.ir.batch import Batch
from firstlight.ir.evaluation import Evaluation
from firstlight.ir.examples import random_vector
from firstlight.ir.floats import Array
from firstlight.ir.ops.base import Op, Shape
from firstlight.ir.values import Value
from firstlight.ir.weights import Vector


def rms_norm(x: Array, weight: Vector | None, eps: float) -> Array:
    normed: Array = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)
    return normed * weight.read() if weight else normed


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """Norms each `size` columns of a float32 value by themselves: the whole row, or a head.

    With a bias it is a layer norm, which takes the mean out first.
    """

    name = "norm"
    rowwise = True
    casts = True
    shapes = ({}, {"bias": True}, {"size": 24, "heads": 3, "weight": False, "float32": True})
    x: Value
    size: int
    eps: float
    weight: Vector | None
    bias: Vector | None
    out: Value

    @property
    def slot(self) -> str:
        return "layer_norm" if self.bias else self.name

    def reference(self, run: Evaluation) -> Array:
        x = run[self.x].reshape(-1, self.size)
        if self.bias:
            normed = rms_norm(x - x.mean(-1, keepdims=True), self.weight, self.eps) + self.bias.read()
        else:
            normed = rms_norm(x, self.weight, self.eps)
        return np.reshape(normed, (-1, self.x.width))

    @property
    def shape(self) -> Shape:
        sizes = {"size": self.size, "heads": min(3, self.x.width // self.size)}
        return sizes | {"weight": bool(self.weight), "bias": bool(self.bias), "float32": self.out.float32}

    @classmethod
    def example(
        cls,
        random: Generator,
        size: int = 200,
        heads: int = 1,
        weight: bool = True,
        bias: bool = False,
        float32: bool = False,
    ) -> list[Op]:
        scales, shifts = (random_vector(random, size) if wanted else None for wanted in (weight, bias))
        return [cls(Value(size * heads), size, 0.01, scales, shifts, Value(size * heads, float32))]

    def adapt(self, batch: Batch, random: Generator) -> None:
        batch.inputs["x"] += 0.5  # so that the mean matters

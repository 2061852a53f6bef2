"""A mixture of experts: choosing them, and running the chosen ones."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from firstlight.ir.activations import Activation, softmax
from firstlight.ir.batch import Batch
from firstlight.ir.evaluation import Evaluation
from firstlight.ir.examples import random_matrix, random_vector
from firstlight.ir.floats import Array
from firstlight.ir.ops.base import Op, Scratch, Shape
from firstlight.ir.ops.linear import (
    LAYOUTS,
    STAGING_SPARE,
    layout_of,
    product_scratch,
    product_slot,
    project,
    random_projection,
    staging_bytes,
)
from firstlight.ir.ops.rows import Slice
from firstlight.ir.values import Value
from firstlight.ir.weights import Matrix, Projection, Projections, Vector


@dataclass(frozen=True, eq=False)
class Route(Op):
    """Each row's experts with the highest logits. `out` holds their weights, and then their numbers.

    A weight is the softmax over all experts, or with `normalize` over the chosen ones, times the expert's scale.
    """

    name = "route"
    rowwise = True
    shapes = ({}, {"normalize": False, "scales": True})
    logits: Value
    normalize: bool
    scales: Vector | None
    out: Value

    @property
    def chosen(self) -> int:
        return self.out.width // 2

    def reference(self, run: Evaluation) -> Array:
        experts = np.argsort(-run[self.logits], axis=1, kind="stable")[:, : self.chosen]
        weights = np.take_along_axis(softmax(run[self.logits]), experts, axis=1)
        weights /= weights.sum(1, keepdims=True) if self.normalize else 1
        weights *= self.scales.read()[experts] if self.scales else 1
        return np.concatenate([weights, experts], axis=1, dtype=np.float32)

    @property
    def shape(self) -> Shape:
        sizes = {"experts": self.logits.width, "chosen": self.chosen}
        return sizes | {"normalize": self.normalize, "scales": bool(self.scales)}

    @classmethod
    def example(
        cls, random: Generator, experts: int = 20, chosen: int = 3, normalize: bool = True, scales: bool = False
    ) -> list[Op]:
        routes, weights = Value(2 * chosen), Value(chosen)
        route = cls(Value(experts), normalize, random_vector(random, experts) if scales else None, routes)
        # The weights are compared apart: beside the experts' numbers, an error in them would look small.
        return [route, Slice(routes, 0, weights), Slice(routes, chosen, Value(chosen))]

    def adapt(self, batch: Batch, random: Generator) -> None:
        batch.inputs["logits"] = random.standard_normal(batch.inputs["logits"].shape, np.float32)  # with no ties


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """The weighted sum of down(activation(gate x, up x)) over each row's routes, plus the residual.

    x is in the compute type, and `out` is float32.
    """

    name = "experts"
    rowwise = True
    in_place = ("residual",)
    shapes = (
        *(layout | {"zeros": True, "residual": True} for layout in LAYOUTS),
        {"activation": "clamped_swiglu", "bias": True},
        {"bias": True, "up": LAYOUTS[-1], "down": LAYOUTS[-2]},
    )
    x: Value
    routes: Value
    ups: Projections  # gated
    downs: Projections
    activation: Activation
    out: Value
    residual: Value | None = None

    @property
    def slot(self) -> str:
        gate, up, down = self._matrices
        is_alike = gate.layout == up.layout and gate.encoding is down.encoding
        return product_slot(self.name, gate.encoding) if is_alike else f"{self.name}_mixed"

    @property
    def _matrices(self) -> tuple[Matrix, ...]:
        return self.ups.first.matrices + self.downs.first.matrices

    @property
    def chosen(self) -> int:
        return self.routes.width // 2

    def reference(self, run: Evaluation) -> Array:
        x, (weights, experts) = run[self.x], np.split(run[self.routes], 2, axis=1)
        out = run[self.residual] if self.residual else np.zeros_like(x)
        for expert, (up, down) in enumerate(zip(self.ups, self.downs, strict=True)):
            weight = (weights * (experts == expert)).sum(1, keepdims=True)
            out = out + weight * project(project(x, up, self.activation), down, Activation())
        return out

    def scratch(self, rows: int) -> Scratch:
        """Each row's copy, inner values and result, for each of its experts."""
        width, inner = self.x.width, self.ups.first.outputs
        halves = 8 * (inner + 16) * (len(self.ups.first.halves) - 1)
        pairs = (rows * self.chosen + STAGING_SPARE) * (
            6 * width + 2 * inner + 640 + halves + max(map(staging_bytes, self._matrices))
        )
        return Scratch(pairs + 8 * self.ups.count + 8, product_scratch(max(width, inner)))

    @property
    def shape(self) -> Shape:
        """The products are those of Linear, so only the sizes' ragged ends are kept."""
        gate, up, down = map(layout_of, self._matrices)
        return gate | {
            "up": None if up == gate else up,
            "down": None if down == gate else down,
            "width": 128 + self.x.width % 128,
            "inner": 128 + self.ups.first.outputs % 128,
            "chosen": min(3, self.chosen),
            "activation": self.activation.name,
            "bias": bool(self.ups.first.biases),
            "residual": bool(self.residual),
        }

    @classmethod
    def example(
        cls,
        random: Generator,
        width: int = 144,
        inner: int = 48,
        experts: int = 4,
        chosen: int = 2,
        *,
        encoding: str | Shape = "float",
        group: int = 0,
        zeros: bool = False,
        up: Shape | None = None,
        down: Shape | None = None,
        activation: str = "silu",
        bias: bool = False,
        residual: bool = False,
    ) -> list[Op]:
        """`up` and `down` are the layouts of those matrices, where they are not the gate's."""
        gate: Shape = {"encoding": encoding, "group": group, "zeros": zeros}

        def each(outputs: int, inputs: int, *layouts: Shape) -> Projections:
            def one() -> Projection:
                matrices = [random_matrix(random, outputs, inputs, **layout) for layout in layouts]
                return random_projection(random, matrices, bias, gated=len(layouts) == 2)

            return Projections.of([one() for _ in range(experts)])

        x, routes, added = Value(width, False), Value(2 * chosen), Value(width) if residual else None
        weights = each(inner, width, gate, up or gate), each(width, inner, down or gate)
        return [cls(x, routes, *weights, Activation.named(activation), Value(width), added)]

    def adapt(self, batch: Batch, random: Generator) -> None:
        rows = len(batch.tokens)
        experts = random.random((rows, self.ups.count)).argsort(1)[:, : self.chosen]
        batch.inputs["routes"] = np.concatenate([random.uniform(0.2, 0.6, experts.shape), experts], 1, dtype=np.float32)
        if self.residual:
            batch.inputs["residual"] /= 16

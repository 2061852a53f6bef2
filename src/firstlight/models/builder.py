"""Collects a model's ops. It looks weights up by module name, takes this rank's slices and adds the collectives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from firstlight.checkpoint.formats.base import unsupported
from firstlight.checkpoint.weights import Weights
from firstlight.errors import Cause, StartError
from firstlight.ir import ops
from firstlight.ir.ops import Activation, Buffer
from firstlight.ir.weights import Matrix, Vector
from firstlight.models.sharding import Shard
from firstlight.models.spec import Mixture


@dataclass(frozen=True)
class Projection:
    module: str
    width: int
    own: range | None = None  # the outputs that this rank computes; None for all
    bias: bool = False


class Builder:
    """With `rounds_to_fp8`, projections are quantized as they load."""

    def __init__(self, weights: Weights, shard: Shard, rounds_to_fp8: bool = False) -> None:
        self.weights, self.shard, self._rounds_to_fp8 = weights, shard, rounds_to_fp8
        self.program = ops.Program()
        self.widened: list[str] = []  # quantized modules that had to become floats
        self._buffers: dict[tuple[str, int, bool, bool], Buffer] = {}

    def emit(self, op: ops.Op) -> None:
        self.program.ops.append(op)

    def buffer(self, name: str, width: int, wide: bool = False, selected: bool = False) -> Buffer:
        """Buffers of one name and shape are one piece of memory, so each layer reuses the last one's."""
        return self._buffers.setdefault((name, width, wide, selected), Buffer(width, wide, selected))

    def input(self, name: str, width: int, wide: bool = True) -> Buffer:
        return self.program.inputs.setdefault(name, Buffer(width, wide))

    def select(self, x: Buffer, span: int = 1) -> Buffer:
        out = self.buffer("selected", x.width * span, x.wide, selected=True)
        self.emit(ops.Select(x, out))
        return out

    def embed(self, table: Matrix, first_token: int, out: Buffer) -> None:
        self.emit(ops.Embed(table, out, first_token))
        if self.shard.tensor_size > 1:
            self.emit(ops.Reduce(out, out, accumulate=False))

    def norm(self, x: Buffer, module: str, eps: float, bias: bool = False) -> Buffer:
        out = self.buffer("normed", x.width, selected=x.selected)
        shift = self.weights.vector(f"{module}.bias", x.width) if bias else None
        self.emit(ops.Norm(x, self.weights.vector(f"{module}.weight", x.width), eps, out, shift))
        return out

    def project(
        self, x: Buffer, *projections: Projection, activation: Activation = Activation.NONE, name: str = "projected"
    ) -> Buffer:
        """The projections' outputs side by side, after the activation."""
        matrices = [self._rows(item, x.width) for item in projections]
        if len({matrix.layout for matrix in matrices}) > 1:
            self.widened += [item.module for item, matrix in zip(projections, matrices, strict=True) if matrix.group]
            matrices = [matrix.as_float() for matrix in matrices]
        biases = [
            self.weights.vector(f"{item.module}.bias", item.width).part(item.own) for item in projections if item.bias
        ]
        width = matrices[0].outputs if activation is Activation.GATE else sum(matrix.outputs for matrix in matrices)
        x = self._in_order(x, matrices[0])
        out = self.buffer(f"{name} from {x.width}", width, wide=not activation, selected=x.selected)
        self.emit(ops.Linear(x, tuple(matrices), out, tuple(biases), activation))
        return out

    def add_projection(self, x: Buffer, projection: Projection, residual: Buffer) -> None:
        """Add a projection to the residual. Here its width and own range are of inputs, which `x` holds."""
        matrix, has_bias = self._columns(projection, residual.width), projection.bias and self.shard.tensor_rank == 0
        biases = (self.weights.vector(f"{projection.module}.bias", residual.width),) if has_bias else ()
        x = self._in_order(x, matrix)
        self._add_to(residual, lambda out, accumulate: ops.Linear(x, (matrix,), out, biases, accumulate=accumulate))

    def add_experts(self, x: Buffer, module: str, mixture: Mixture, residual: Buffer) -> None:
        """Every rank holds a slice of every expert, so the work is even whichever are chosen."""
        router = self.weights.linear(f"{module}.gate", mixture.experts, x.width).as_float()
        logits = self.buffer("routing", mixture.experts, wide=True, selected=x.selected)
        self.emit(ops.Linear(x, (router,), logits))
        own, numbers = self.shard.part(mixture.intermediate), range(mixture.experts)
        gates, ups, downs = (
            tuple(
                take(Projection(f"{module}.experts.{number}.{name}_proj", mixture.intermediate, own), x.width)
                for number in numbers
            )
            for name, take in (("gate", self._rows), ("up", self._rows), ("down", self._columns))
        )
        layouts = [{matrix.layout for matrix in matrices} for matrices in (gates + ups, downs)]
        if any(len(found) > 1 for found in layouts) or gates[0].encoding != downs[0].encoding or gates[0].order:
            raise unsupported(f"experts that are not all quantized alike, or have desc_act, in {module}")
        choice = mixture.chosen, mixture.normalize
        self._add_to(
            residual, lambda out, accumulate: ops.Experts(x, logits, gates, ups, downs, out, *choice, accumulate)
        )

    def sample(self, x: Buffer, head: Matrix, vocabulary: int) -> None:
        """`head` holds this rank's share of the vocabulary."""
        logits = Buffer(head.outputs, wide=True, selected=True)
        self.emit(ops.Linear(self._in_order(x, head), (head,), logits))
        if self.shard.tensor_size > 1:
            widths = tuple(len(self.shard.part(vocabulary, rank)) for rank in range(self.shard.tensor_size))
            whole = Buffer(vocabulary, wide=True, selected=True)
            self.emit(ops.Gather(logits, whole if self.shard.samples else None, widths))
            logits = whole
        if self.shard.samples:
            self.emit(ops.Sample(logits))

    def _rows(self, projection: Projection, inputs: int) -> Matrix:
        matrix = self.weights.linear(projection.module, projection.width, inputs).rows(projection.own)
        return matrix.as_fp8() if self._rounds_to_fp8 else matrix

    def _columns(self, projection: Projection, outputs: int) -> Matrix:
        matrix = self.weights.linear(projection.module, outputs, projection.width)
        if matrix.order and self.shard.tensor_size > 1:
            message = "This checkpoint scatters each group's weights (desc_act), so its layers cannot be split."
            raise StartError(
                Cause.TENSOR_PARALLEL_INDIVISIBLE, message, "split by layers, with --pipeline-parallel-size"
            )
        matrix = matrix.columns(projection.own)
        return matrix.as_fp8() if self._rounds_to_fp8 else matrix

    def _in_order(self, x: Buffer, matrix: Matrix) -> Buffer:
        if not matrix.order:
            return x
        out = self.buffer("reordered", x.width, selected=x.selected)
        self.emit(
            ops.Reorder(x, Vector(x.width, lambda: np.frombuffer(matrix.order, np.int32).astype(np.float32)), out)
        )
        return out

    def _add_to(self, residual: Buffer, write: Callable[[Buffer, bool], ops.Op]) -> None:
        """`write(out, accumulate)` gives this rank's part of the sum."""
        if self.shard.tensor_size == 1:
            self.emit(write(residual, True))
            return
        partial = self.buffer("partial", residual.width, wide=True, selected=residual.selected)
        self.emit(write(partial, False))
        self.emit(ops.Reduce(partial, residual, accumulate=True))

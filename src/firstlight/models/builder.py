"""Collects a model's ops. It looks weights up by module name, takes this rank's slices and adds the collectives."""

from dataclasses import dataclass

from firstlight.checkpoint.weights import Weights
from firstlight.kernels import ops
from firstlight.kernels.ops import Buffer
from firstlight.kernels.weights import Matrix, Vector
from firstlight.models.sharding import Shard


@dataclass(frozen=True)
class Projection:
    module: str
    width: int
    own: range | None = None  # the outputs that this rank computes; None for all
    bias: bool = False


class Builder:
    def __init__(self, weights: Weights, shard: Shard) -> None:
        self.weights, self.shard = weights, shard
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

    def select(self, x: Buffer) -> Buffer:
        out = Buffer(x.width, x.wide, selected=True)
        self.emit(ops.Select(x, out))
        return out

    def embed(self, table: Matrix, first_token: int, out: Buffer) -> None:
        self.emit(ops.Embed(table, out, first_token))
        if self.shard.tensor_size > 1:
            self.emit(ops.Reduce(out, out, accumulate=False))

    def norm(self, x: Buffer, module: str, eps: float) -> Buffer:
        out = self.buffer("normed", x.width, selected=x.selected)
        self.emit(ops.Norm(x, self.weights.vector(f"{module}.weight", x.width), eps, out))
        return out

    def project(self, x: Buffer, *projections: Projection, gated: bool = False) -> Buffer:
        """The projections' outputs side by side; or, if gated, silu(first) * second."""
        matrices, biases = self._fuse(x, projections)
        width = matrices[0].outputs if gated else sum(matrix.outputs for matrix in matrices)
        out = self.buffer("projected", width, wide=not gated, selected=x.selected)
        self.emit(ops.Linear(x, matrices, out, biases, gated))
        return out

    def add_projection(self, x: Buffer, projection: Projection, residual: Buffer) -> None:
        """Add a projection to the residual. Here its width and own range are of inputs, which `x` holds."""
        matrix = self.weights.linear(projection.module, residual.width, projection.width).columns(projection.own)
        has_bias = projection.bias and self.shard.tensor_rank == 0
        biases = (self.weights.vector(f"{projection.module}.bias", residual.width),) if has_bias else ()
        if self.shard.tensor_size == 1:
            self.emit(ops.Linear(x, (matrix,), residual, biases, accumulate=True))
            return
        partial = self.buffer("partial", residual.width, wide=True, selected=residual.selected)
        self.emit(ops.Linear(x, (matrix,), partial, biases))
        self.emit(ops.Reduce(partial, residual, accumulate=True))

    def sample(self, x: Buffer, head: Matrix, vocabulary: int) -> None:
        """`head` holds this rank's share of the vocabulary."""
        logits = Buffer(head.outputs, wide=True, selected=True)
        self.emit(ops.Linear(x, (head,), logits))
        if self.shard.tensor_size > 1:
            widths = tuple(len(self.shard.part(vocabulary, rank)) for rank in range(self.shard.tensor_size))
            whole = Buffer(vocabulary, wide=True, selected=True)
            self.emit(ops.Gather(logits, whole if self.shard.samples else None, widths))
            logits = whole
        if self.shard.samples:
            self.emit(ops.Sample(logits))

    def _fuse(self, x: Buffer, projections: tuple[Projection, ...]) -> tuple[tuple[Matrix, ...], tuple[Vector, ...]]:
        matrices = [self.weights.linear(item.module, item.width, x.width).rows(item.own) for item in projections]
        if len({(matrix.encoding, matrix.group) for matrix in matrices}) > 1:
            self.widened += [item.module for item, matrix in zip(projections, matrices, strict=True) if matrix.group]
            matrices = [matrix.as_float() for matrix in matrices]
        biases = [
            self.weights.vector(f"{item.module}.bias", item.width).part(item.own) for item in projections if item.bias
        ]
        return tuple(matrices), tuple(biases)

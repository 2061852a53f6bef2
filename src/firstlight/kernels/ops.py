"""The op interface: models describe a step as a Program, and back ends run it.

reference.py defines what each op computes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import ClassVar, TypeVar

from firstlight.kernels.weights import Encoding, Matrix, Vector

BLOCK_TOKENS = 16
MAX_HEAD_DIM = 512
Part = TypeVar("Part")


@dataclass(frozen=True, eq=False)
class Buffer:
    """Rows of activations, one for each token of the step or for each selected token."""

    width: int
    wide: bool = False  # float32, or else the compute type
    selected: bool = False


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int


@dataclass(frozen=True, eq=False)
class Op:
    name: ClassVar[str]
    has_kernel: ClassVar[bool] = True

    @property
    def slot(self) -> str:
        """The name under which a kernel is chosen for this op."""
        return self.name

    def parts(self, kind: type[Part]) -> Iterator[Part]:
        """The buffers, matrices or vectors that the op holds."""
        for item in fields(self):
            value = getattr(self, item.name)
            yield from (part for part in (value if isinstance(value, tuple) else (value,)) if isinstance(part, kind))


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """The table's rows start at `first_token`. Any other token gives zeros."""

    name = "embed"
    table: Matrix
    out: Buffer  # wide
    first_token: int = 0


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """RMS norm."""

    name = "norm"
    x: Buffer  # wide
    weight: Vector
    eps: float
    out: Buffer


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """x times the matrices, whose outputs lie side by side. They share one encoding and group.

    If `gated`, there are two and the result is silu(first) * second, in the compute type; otherwise `out` is wide.
    """

    name = "linear"
    x: Buffer
    matrices: tuple[Matrix, ...]
    out: Buffer
    biases: tuple[Vector, ...] = ()
    gated: bool = False
    accumulate: bool = False

    @property
    def slot(self) -> str:
        encoding = self.matrices[0].encoding
        return self.name if encoding is Encoding.FLOAT else f"{self.name}_{encoding.value}"


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Norms and rotates queries and keys. Queries go to their buffer; keys and values go to the cache."""

    name = "rope"
    qkv: Buffer  # wide
    rotary: Buffer  # wide: each token's cosines, then its sines
    queries: Buffer
    heads: Heads
    layer: int
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    eps: float = 0


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Causal attention over the cache, limited to the last `window` tokens unless that is 0."""

    name = "attention"
    queries: Buffer
    out: Buffer
    heads: Heads
    layer: int
    window: int = 0


@dataclass(frozen=True, eq=False)
class Select(Op):
    """Copies the rows that the batch selects."""

    name = "select"
    x: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class Sample(Op):
    """Draws or scores a token for each selected row, as the batch's `sampling` says. It may overwrite `logits`."""

    name = "sample"
    logits: Buffer  # wide


@dataclass(frozen=True, eq=False)
class Collective(Op):
    """An exchange of wide buffers between ranks."""

    name = "collective"
    has_kernel = False


@dataclass(frozen=True, eq=False)
class Reduce(Collective):
    """The sum of x over the ranks of this stage."""

    x: Buffer
    out: Buffer
    accumulate: bool


@dataclass(frozen=True, eq=False)
class Gather(Collective):
    """Each rank's x, side by side, on the one rank that has an `out`."""

    x: Buffer
    out: Buffer | None
    widths: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Send(Collective):
    """To the same rank of the next stage."""

    x: Buffer


@dataclass(frozen=True, eq=False)
class Receive(Collective):
    out: Buffer


@dataclass
class Program:
    """One step of a model. The batch fills `inputs`, and the result holds `outputs`, by name."""

    ops: list[Op] = field(default_factory=list)
    inputs: dict[str, Buffer] = field(default_factory=dict)
    outputs: dict[str, Buffer] = field(default_factory=dict)

    def parts(self, kind: type[Part]) -> list[Part]:
        return list(dict.fromkeys(part for op in self.ops for part in op.parts(kind)))

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.inputs.values(), *self.parts(Buffer), *self.outputs.values()]))

    @property
    def slots(self) -> list[str]:
        return list(dict.fromkeys(op.slot for op in self.ops if op.has_kernel))

    @property
    def cache_layers(self) -> dict[int, Heads]:
        return {op.layer: op.heads for op in self.ops if isinstance(op, Rope)}

    def weight_bytes(self, float_bytes: int) -> int:
        vectors = sum(vector.length * 4 for vector in self.parts(Vector))
        return vectors + sum(matrix.size(float_bytes) for matrix in self.parts(Matrix))

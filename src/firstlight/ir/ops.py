"""The op interface: models describe a step as a Program, and back ends run it.

reference.py defines what each op computes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import ClassVar, TypeVar

from firstlight.ir.weights import Encoding, Matrix, Vector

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
    """RMS norm; or, with a bias, layer norm."""

    name = "norm"
    x: Buffer  # wide
    weight: Vector
    eps: float
    out: Buffer
    bias: Vector | None = None

    @property
    def slot(self) -> str:
        return self.name if self.bias is None else "layer_norm"


class Activation(IntEnum):
    NONE = 0
    GATE = 1  # of two matrices: silu(first) * second
    GELU = 2
    GELU_TANH = 3


def _slot(name: str, matrix: Matrix) -> str:
    return name if matrix.encoding is Encoding.FLOAT else f"{name}_{matrix.encoding.value}"


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """x times the matrices, whose outputs lie side by side. They share one layout.

    After an activation `out` is in the compute type; otherwise it is wide.
    """

    name = "linear"
    x: Buffer
    matrices: tuple[Matrix, ...]
    out: Buffer
    biases: tuple[Vector, ...] = ()
    activation: Activation = Activation.NONE
    accumulate: bool = False

    @property
    def gated(self) -> bool:
        return self.activation is Activation.GATE

    @property
    def slot(self) -> str:
        return _slot(self.name, self.matrices[0])


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """For each row, the `chosen` experts with the highest logits: down(silu(gate x) * up x), summed by their softmax.

    With `normalize` the softmax is over the chosen experts alone. Every matrix has one encoding.
    """

    name = "experts"
    x: Buffer
    logits: Buffer  # wide
    gates: tuple[Matrix, ...]
    ups: tuple[Matrix, ...]
    downs: tuple[Matrix, ...]
    out: Buffer  # wide
    chosen: int
    normalize: bool
    accumulate: bool = False

    @property
    def slot(self) -> str:
        return _slot(self.name, self.gates[0])

    @property
    def scratch_per_row(self) -> int:
        """Bytes."""
        return self.chosen * (6 * self.x.width + 2 * self.gates[0].outputs)


@dataclass(frozen=True, eq=False)
class Reorder(Op):
    """out[:, j] = x[:, order[j]]"""

    name = "reorder"
    x: Buffer
    order: Vector
    out: Buffer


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
    """Attention over the cache. If causal, it is limited to the last `window` tokens unless that is 0."""

    name = "attention"
    queries: Buffer
    out: Buffer
    heads: Heads
    layer: int
    window: int = 0
    causal: bool = True

    @property
    def slot(self) -> str:
        return self.name if self.causal else "attention_full"


@dataclass(frozen=True, eq=False)
class Select(Op):
    """Copies the rows that the batch selects. A wider `out` takes the rows that follow each too, side by side."""

    name = "select"
    x: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class Sample(Op):
    """Draws or scores a token for each selected row, as the batch's `sampling` says. It may overwrite `logits`."""

    name = "sample"
    logits: Buffer  # wide


@dataclass(frozen=True, eq=False)
class Inject(Op):
    """Adds the batch's input of this name, which has a row for each token, in the steps that have it."""

    name = "inject"
    has_kernel = False
    source: str
    out: Buffer  # wide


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

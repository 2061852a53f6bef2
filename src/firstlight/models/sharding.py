"""One rank's share of a model: which layers, heads, and rows or columns of each matrix."""

from dataclasses import dataclass

from firstlight.errors import Cause, StartError
from firstlight.ir.ops import Heads
from firstlight.ir.weights import GROUP_UNIT
from firstlight.models.spec import Spec

MOST_SUGGESTED = 64


def _share(total: int, index: int, count: int, unit: int = 1) -> range:
    units = -(-total // unit)
    return range(units * index // count * unit, min(total, units * (index + 1) // count * unit))


@dataclass(frozen=True)
class Shard:
    tensor_rank: int = 0
    tensor_size: int = 1
    stage: int = 0
    stages: int = 1

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def samples(self) -> bool:
        return self.is_last_stage and self.tensor_rank == 0

    def layers(self, count: int) -> range:
        return _share(count, self.stage, self.stages)

    def part(self, width: int, rank: int | None = None) -> range:
        """A rank's share of a dimension that may be cut anywhere. The shares need not be equal."""
        return _share(width, self.tensor_rank if rank is None else rank, self.tensor_size, GROUP_UNIT)

    def heads(self, heads: Heads) -> tuple[Heads, range, range]:
        """This rank's heads, and its outputs of the query and of the key projection. Scarce key heads are repeated."""
        own = Heads(heads.queries // self.tensor_size, max(1, heads.keys // self.tensor_size), heads.dim)
        query, key = self.tensor_rank * own.queries, self.tensor_rank * heads.keys // self.tensor_size
        queries = range(query * heads.dim, (query + own.queries) * heads.dim)
        return own, queries, range(key * heads.dim, (key + own.keys) * heads.dim)


def _splits(spec: Spec, size: int) -> bool:
    heads = spec.heads
    even_heads = heads.queries % size == 0 and (heads.keys % size == 0 or size % heads.keys == 0)
    aligned = heads.queries // size * heads.dim % GROUP_UNIT == 0
    narrowest = min(spec.intermediate, spec.vocabulary, (spec.mixture or spec).intermediate)
    return size == 1 or (even_heads and aligned and narrowest >= size * GROUP_UNIT)


def all_shards(spec: Spec, tensor_size: int, stages: int) -> list[Shard]:
    """Every rank's shard, stage by stage."""
    if not _splits(spec, tensor_size):
        sizes = ", ".join(str(size) for size in range(1, MOST_SUGGESTED + 1) if _splits(spec, size))
        raise StartError(
            Cause.TENSOR_PARALLEL_INDIVISIBLE,
            f"--tensor-parallel-size {tensor_size} cannot split this model's {spec.heads.queries} attention heads "
            f"and {spec.heads.keys} KV heads.",
            f"use one of these sizes: {sizes}",
            f"or split by layers, with --pipeline-parallel-size {min(tensor_size * stages, spec.layers)}",
        )
    if stages > spec.layers:
        message = f"--pipeline-parallel-size {stages} is more than this model's {spec.layers} layers."
        raise StartError(Cause.TENSOR_PARALLEL_INDIVISIBLE, message, f"use a size from 1 to {spec.layers}")
    return [Shard(rank, tensor_size, stage, stages) for stage in range(stages) for rank in range(tensor_size)]

"""A checkpoint, checked and described as a program, with no weight read yet."""

from dataclasses import dataclass, field
from pathlib import Path

from firstlight.backends.backend import Capacity
from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import Json
from firstlight.checkpoint.formats import find_format
from firstlight.checkpoint.store import TensorStore
from firstlight.checkpoint.tensors import read_headers
from firstlight.checkpoint.weights import DeclaredWeights, StoredWeights
from firstlight.ir.ops import BLOCK_TOKENS, Inject, Program
from firstlight.ir.weights import Matrix
from firstlight.models import vision
from firstlight.models.builder import Builder
from firstlight.models.decoder import build_decoder
from firstlight.models.sharding import Shard
from firstlight.models.spec import read_spec
from firstlight.models.vision_spec import Vision, with_processor

_TYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class Source:
    """Where a model comes from. It is plain data, so another process can describe the same model from it."""

    folder: Path
    config: Config
    quantization: str | None = None  # the value of --quantization
    has_weights: bool = True
    takes_pictures: bool = True  # if it can
    processor: Json = field(default_factory=dict)  # the value of --mm-processor-kwargs


@dataclass(frozen=True)
class Tower:
    vision: Vision
    program: Program
    positions: Matrix

    def capacity(self, context: int) -> Capacity:
        tokens = self.vision.most_tokens(context)
        patches = tokens * self.vision.merge**2
        return Capacity(patches, tokens, -(-patches // BLOCK_TOKENS))


class Model:
    """Building it checks every tensor's name, type and shape."""

    def __init__(self, source: Source) -> None:
        self.spec = read_spec(source.config)
        quantization = find_format(source.folder, source.config.values, source.quantization)
        self._rounds_to_fp8 = bool(source.quantization) and quantization is None
        store = TensorStore(read_headers(source.folder) if source.has_weights else {})
        stored = StoredWeights(store, quantization)
        self._weights = stored if source.has_weights else DeclaredWeights(quantization)
        self.tower = self._build_tower(source)
        whole = self._build(Shard())
        store.check_all_explained()
        self.program, self.widened = whole.program, whole.widened
        self._programs = {Shard(): self.program}
        self.format_title = quantization.title if quantization else "FP8 while loading" if self._rounds_to_fp8 else None
        # Of the matrices that are not quantized.
        self.float_types = {_TYPE_NAMES[name] for name in stored.float_types} or {source.config.dtype or "bfloat16"}

    def program_of(self, shard: Shard) -> Program:
        if shard not in self._programs:
            self._programs[shard] = self._build(shard).program
        return self._programs[shard]

    def tower_of(self, shard: Shard) -> Tower | None:
        """Each rank that adds a picture's features holds the whole tower."""
        return self.tower if any(isinstance(op, Inject) for op in self.program_of(shard).ops) else None

    def programs_of(self, shard: Shard) -> list[Program]:
        tower = self.tower_of(shard)
        return [self.program_of(shard), *([tower.program] if tower else [])]

    def _build_tower(self, source: Source) -> Tower | None:
        if self.spec.vision is None:
            return None
        if not source.takes_pictures:
            self._weights.dismiss(f"{vision.PREFIX}.")
            return None
        builder, shape = (
            Builder(self._weights, Shard()),
            with_processor(self.spec.vision, source.folder, source.processor),
        )
        return Tower(shape, builder.program, vision.build_tower(builder, shape, self.spec.hidden))

    def _build(self, shard: Shard) -> Builder:
        builder = Builder(self._weights, shard, self._rounds_to_fp8)
        build_decoder(builder, self.spec, len(self.tower.program.outputs) if self.tower else 0)
        return builder

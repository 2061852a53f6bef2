"""A checkpoint, checked and described as a program, with no weight read yet."""

from dataclasses import dataclass
from pathlib import Path

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.formats import find_format
from firstlight.checkpoint.store import TensorStore
from firstlight.checkpoint.tensors import read_headers
from firstlight.checkpoint.weights import DeclaredWeights, StoredWeights
from firstlight.kernels.ops import Program
from firstlight.models.builder import Builder
from firstlight.models.decoder import build_decoder
from firstlight.models.sharding import Shard
from firstlight.models.spec import read_spec

_TYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class Source:
    """Where a model comes from. It is plain data, so another process can describe the same model from it."""

    folder: Path
    config: Config
    quantization: str | None = None  # the value of --quantization
    has_weights: bool = True


class Model:
    """Building it checks every tensor's name, type and shape."""

    def __init__(self, source: Source) -> None:
        self.spec = read_spec(source.config)
        quantization = find_format(source.folder, source.config.values, source.quantization)
        store = TensorStore(read_headers(source.folder) if source.has_weights else {})
        stored = StoredWeights(store, quantization)
        self._weights = stored if source.has_weights else DeclaredWeights(quantization)
        whole = self._build(Shard())
        store.check_all_explained()
        self.program, self.widened = whole.program, whole.widened
        self.format_title = quantization.title if quantization else None
        # Of the matrices that are not quantized.
        self.float_types = {_TYPE_NAMES[name] for name in stored.float_types} or {source.config.dtype or "bfloat16"}

    def program_of(self, shard: Shard) -> Program:
        return self.program if shard == Shard() else self._build(shard).program

    def _build(self, shard: Shard) -> Builder:
        builder = Builder(self._weights, shard)
        build_decoder(builder, self.spec)
        return builder

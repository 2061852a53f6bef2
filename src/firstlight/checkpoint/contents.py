"""A checkpoint's weights and small files, whether it is a folder or a GGUF file."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import Json, corrupt, read_json, read_text
from firstlight.checkpoint.formats import find_format
from firstlight.checkpoint.gguf import vocabulary
from firstlight.checkpoint.gguf.architectures import architecture_of
from firstlight.checkpoint.gguf.header import read_whole
from firstlight.checkpoint.gguf.projector import processor_settings
from firstlight.checkpoint.gguf.weights import GgufWeights
from firstlight.checkpoint.naming import with_usual_names
from firstlight.checkpoint.pooler import Pooler
from firstlight.checkpoint.ranked_tokens import read_tekken, read_tiktoken
from firstlight.checkpoint.store import TensorStore
from firstlight.checkpoint.tensors import read_headers
from firstlight.checkpoint.weights import DeclaredWeights, StoredWeights, Weights
from firstlight.checkpoint.wordpiece import VOCABULARY, read_wordpiece, wordpiece_file
from firstlight.errors import Cause, StartError

TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "tiktoken.model")  # the first that is there is read


@dataclass(frozen=True)
class Checkpoint:
    """It is plain data, so another process can read the same model from it."""

    path: Path  # a folder, or a GGUF file
    config: Config
    has_weights: bool = True
    projector: Path | None = None  # the mmproj file
    pooler: Pooler | None = field(default=None, kw_only=True)  # none for a model that generates

    def weights(self, quantization: str | None) -> Weights:
        """`quantization` is the value of --quantization."""
        if not self.path.is_file():
            found = find_format(self.path, self.config.values, quantization)
            if not self.has_weights:
                return DeclaredWeights(found)
            tensors = with_usual_names(read_headers(self.path), self.config, self.pooler is not None)
            return StoredWeights(TensorStore(tensors), found)
        if quantization not in (None, "gguf"):
            message = f"--quantization is {quantization}, but the checkpoint is a GGUF file."
            raise StartError(Cause.QUANTIZATION_UNSUPPORTED, message, "drop --quantization: the checkpoint decides")
        header, tower = read_whole(self.path), read_whole(self.projector) if self.projector else None
        return GgufWeights(architecture_of(header), self.config, header, tower)

    def module_weights(self, folder: str) -> Weights:
        """Those of a layer that sentence-transformers keeps apart."""
        if not self.has_weights:
            return DeclaredWeights(None)
        if not (self.path / folder).is_dir():
            raise corrupt(self.path / folder, "is missing")
        return StoredWeights(TensorStore(read_headers(self.path / folder)), None)

    def generation_settings(self) -> Json:
        if self.path.is_file():
            return vocabulary.generation_settings(read_whole(self.path))
        return read_json(self.path / "generation_config.json", optional=True)

    def processor_settings(self) -> Config:
        if self.projector:
            return Config(processor_settings(read_whole(self.projector)), self.projector.name)
        newer = Config(read_json(self.path / "processor_config.json", optional=True)).section("image_processor")
        return newer if newer.values else Config(read_json(self.path / "preprocessor_config.json", optional=True))


def tokenizer_file(path: Path) -> Path | None:
    """The file from which `read_tokenizer` takes the vocabulary."""
    if path.is_file():
        return path
    return next(filter(os.path.lexists, (path / name for name in TOKENIZER_FILES)), None) or wordpiece_file(path)


def read_tokenizer(path: Path) -> tuple[str, Json]:
    """The text of tokenizer.json, and the settings that go with it."""
    if not (file := tokenizer_file(path)):
        raise StartError(
            Cause.CHECKPOINT_CORRUPT,
            f"{path} holds no tokenizer.json, tekken.json or tiktoken.model.",
            "download the model's tokenizer files into that folder, or pass --tokenizer with the base model",
            "if it has only tokenizer.model, load the tokenizer in transformers and save it again",
        )
    if file == path:
        whole, settings = vocabulary.read_vocabulary(read_whole(path))
    else:
        older, newer = (
            read_json(path / f"{name}.json", optional=True) for name in ("special_tokens_map", "tokenizer_config")
        )
        settings = older | {key: value for key, value in newer.items() if value or key not in older}
        if file.name == "tokenizer.json":
            return read_text(file), settings
        readers = {"tekken.json": read_tekken, "tiktoken.model": read_tiktoken, VOCABULARY: read_wordpiece}
        whole, settings = readers[file.name](file, settings)
    return json.dumps(whole, ensure_ascii=False, separators=(",", ":")), settings
